"""What travels on the wire: request dialects, event streams and errors."""
