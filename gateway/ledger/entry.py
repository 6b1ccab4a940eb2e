"""The account of one call. It holds no message text."""

import logging
from dataclasses import dataclass, fields

log = logging.getLogger("gateway.calls")


@dataclass(slots=True)
class Entry:
    # `ok`, `stopped` (the client left, or the gateway shut down), or the error's code or status.
    outcome: str = "stopped"
    conversation: str | None = None
    replica: str | None = None
    # The engine's own counts, where it gave them.
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    elapsed_ms: int = 0
    edits: str | None = None
    observed: str | None = None

    def __str__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        return " ".join(f'{n}="{v}"' if "=" in str(v) else f"{n}={v}" for n, v in values if v is not None)


def write(entry: Entry) -> None:
    log.info("%s", entry)
