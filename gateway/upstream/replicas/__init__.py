"""Self-hosted engines: their discovery, their health, and what is learned from them."""
