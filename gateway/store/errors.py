"""What the store says when it cannot be used."""


class StoreError(Exception):
    pass


def reason(error: Exception) -> str:
    """The first line of the driver's own words. Later lines can quote a row."""
    cause = getattr(error, "orig", None) or error
    return str(cause).strip().partition("\n")[0] or type(cause).__name__
