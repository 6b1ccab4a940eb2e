"""The tools of a Messages or Responses request, as chat functions."""

from typing import NamedTuple

from msgspec import Raw

from gateway.protocol.chat import Json


class Tool(NamedTuple):
    # As chat has it.
    definition: Json
    # Where the client defined it, and how.
    place: str
    written: Raw

    @property
    def name(self) -> str:
        """The one that the model sees."""
        name: str = self.definition["function"]["name"]
        return name
