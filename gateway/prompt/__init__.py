"""What the model reads: caps, the window and its summary. No I/O."""
