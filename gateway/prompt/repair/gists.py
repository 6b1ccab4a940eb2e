"""Hashes that find a question again when its times and ids, or what was attached to it, have changed."""

from msgspec import Raw
from xxhash import xxh3_64_digest

from gateway.prompt.repair.pointers import attachments
from gateway.prompt.repair.scan import Scan, without
from gateway.prompt.repair.splice import Joined
from gateway.prompt.repair.values import HIDDEN, Kind


def gists_of(question: Raw, scan: Scan) -> tuple[bytes, ...]:
    opaque = [value for value in scan.values if value.reading.kind in (Kind.TIME, Kind.ID)]
    text = without(Joined([question]).text, opaque)
    texts = [text]
    for start, end in attachments(text):
        attached = text[start:end]
        # A line of words is more likely the user's.
        if HIDDEN in attached or "</" in attached or any(map(str.isdigit, attached)):
            texts.append(text[:start] + text[end:])
    return tuple(dict.fromkeys(xxh3_64_digest(each.strip().encode()) for each in texts if each.strip()))
