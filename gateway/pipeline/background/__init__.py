"""The gateway's own calls: written summaries and warmed cuts."""
