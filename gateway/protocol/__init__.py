"""What travels on the wire: requests, replies, event streams and errors. No I/O."""
