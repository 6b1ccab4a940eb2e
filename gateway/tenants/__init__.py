"""Who is calling, what they may use, and how much."""
