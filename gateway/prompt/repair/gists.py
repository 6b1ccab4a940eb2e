"""Hashes that find a question again when its times and ids, or what was attached to it, have changed."""

from msgspec import Raw
from xxhash import xxh3_64_digest

from gateway.prompt.repair.pointers import attachments
from gateway.prompt.repair.scan import Scan, without
from gateway.prompt.repair.splice import Joined
from gateway.prompt.repair.values import HIDDEN


def gists_of(question: Raw, scan: Scan) -> tuple[bytes, ...]:
    opaque = [value for value in scan.values if value.reading.is_opaque]
    text = without(Joined([question]).text, opaque)
    spans = [(0, 0), *(span for span in attachments(text) if _is_generated(text[slice(*span)]))]
    rests = ((text[:start] + text[end:]).strip() for start, end in spans)
    return tuple(dict.fromkeys(xxh3_64_digest(rest.encode()) for rest in rests if rest))


def _is_generated(attachment: str) -> bool:
    """A line of words alone is more likely the user's."""
    return HIDDEN in attachment or "</" in attachment or any(map(str.isdigit, attachment))
