"""What is remembered between calls: conversations, learned repairs, cuts and stored responses."""
