class ServingError(Exception):
    """Engines cannot be started or measured as asked. The message is written for the operator."""
