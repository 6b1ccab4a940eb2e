"""What the model reads. No I/O."""
