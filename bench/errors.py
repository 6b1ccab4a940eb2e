class BenchError(Exception):
    """A run cannot give honest figures. The message is written for the operator."""
