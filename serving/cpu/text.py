"""Finding a marker in text that arrives in pieces."""

from collections.abc import Iterable


class TextUntil:
    """Passes text on up to the first marker, holding back an end that may be the start of one."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(markers)
        self.found: str | None = None
        # Everything not passed on: a possible start of a marker, or the marker found and all after it.
        self.held = ""

    def feed(self, text: str) -> str:
        self.held += text
        if self.found is not None:
            return ""
        if hits := [(at, marker) for marker in self._markers if (at := self.held.find(marker)) >= 0]:
            end, self.found = min(hits)
        else:
            end = next(at for at in range(len(self.held) + 1) if self._may_start_marker(self.held[at:]))
        passed, self.held = self.held[:end], self.held[end:]
        return passed

    def _may_start_marker(self, tail: str) -> bool:
        return not tail or any(marker.startswith(tail) for marker in self._markers)
