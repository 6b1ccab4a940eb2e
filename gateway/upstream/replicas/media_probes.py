"""Find the media that a model cannot read, by having a replica tokenize one of each."""

import re

from gateway.protocol.unreadable import FILES, Medium
from gateway.upstream.replicas.rendering import NotRendered, Renderer

# 64 by 64 black pixels. An engine refuses a medium before it reads the data, so a clip needs none.
_PNG = "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAD0lEQVR4nGNgGAWjgHwAAAJAAAFZNqEDAAAAAElFTkSuQmCC"
_URLS: dict[Medium, str] = {
    "image": f"data:image/png;base64,{_PNG}",
    "audio": "data:audio/wav;base64,",
    "video": "data:video/mp4;base64,",
}
# vLLM's words for a text-only model and for a medium that a model lacks, and the CPU engine's.
_CANNOT_READ = re.compile(r"not a multimodal model|At most 0 |content of type `")


async def probe_unreadable(renderer: Renderer) -> frozenset[Medium]:
    """Any other refusal may be about the sample, and leaves the medium to the engine. vLLM reads no file."""
    unreadable = set(FILES)
    for medium, url in _URLS.items():
        part = {"type": f"{medium}_url", f"{medium}_url": {"url": url}}
        try:
            await renderer.ids([{"role": "user", "content": [part]}])
        except NotRendered as refusal:
            if _CANNOT_READ.search(refusal.text):
                unreadable.add(medium)
    return frozenset(unreadable)
