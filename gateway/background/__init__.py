"""What the gateway does between calls: written summaries and warmed cuts."""
