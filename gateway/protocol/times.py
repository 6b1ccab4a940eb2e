"""Times as messages and reports give them."""

from datetime import UTC, datetime


def utc_time(at_s: float) -> str:
    return datetime.fromtimestamp(at_s, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
