"""Content that a model cannot read. It is refused if the user has just attached it, and else is a notice."""

from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Raw

from gateway.protocol.errors import ApiError
from gateway.protocol.message import Part, parse_message, with_content

# An upload is a file that is given by its id at a provider, or by a URL.
Medium = Literal["image", "audio", "video", "pdf", "file", "upload"]
PERCEIVED: frozenset[Medium] = frozenset(("image", "audio", "video"))
FILES: frozenset[Medium] = frozenset(("pdf", "file", "upload"))

_NONE: frozenset[Medium] = frozenset()
_MEDIA: dict[str, Medium] = {
    "image_url": "image",
    "input_image": "image",
    "input_audio": "audio",
    "audio_url": "audio",
    "video_url": "video",
}
_NOUNS: dict[Medium, str] = {
    "image": "an image",
    "audio": "an audio clip",
    "video": "a video",
    "pdf": "a PDF",
    "file": "a file",
    "upload": "a file that is given by its id or URL",
}
PDF_URL = "data:application/pdf;base64,"
# OpenAI takes no file without a name.
UNNAMED_PDF = "document.pdf"
_MAX_NAME_CHARS = 100


class _Refusal(ApiError):
    def __init__(self, medium: Medium, message: str, place: str) -> None:
        super().__init__(400, message, code="unsupported_parameter", param=place)
        self._medium = medium

    def _anthropic_message(self) -> str:
        # At these words Claude Code takes the attachment out. Else it adds every later question to that
        # same message, and all are refused.
        noun = {"image": "image", "pdf": "PDF"}.get(self._medium)
        return f"Could not process {noun}: {self.message}" if noun else self.message


def medium_of(part: Part) -> Medium | None:
    if part["type"] not in ("file", "input_file"):
        return _MEDIA.get(part["type"])
    data = _file(part).get("file_data")
    return "upload" if not isinstance(data, str) else "pdf" if data.startswith(PDF_URL) else "file"


def media_in(parts: Sequence[Part]) -> frozenset[Medium]:
    # Messages are remembered by the thousand, so those with only text share one set.
    return frozenset(filter(None, map(medium_of, parts))) if parts else _NONE


def name_of(part: Part) -> str | None:
    name = _file(part).get("filename")
    return name if isinstance(name, str) and name != UNNAMED_PDF else None


def notice(medium: Medium, name: str | None = None) -> str:
    named = f' ("{name[:_MAX_NAME_CHARS]}")' if name else ""
    return f"[Left out here: {_NOUNS[medium]}{named}, which you cannot read. Do not guess at its content.]"


def hosted_item_notice(kind: str) -> str:
    return f"[Left out here: an item of type `{kind}`, which only the service that wrote it can read.]"


def refusal(medium: Medium, place: str) -> ApiError:
    advice = "Send its text or an image itself" if medium == "upload" else "Send text in its place"
    message = f"`{place}` is {_NOUNS[medium]}, which this model cannot read. {advice}, or take it out."
    return _Refusal(medium, message, place)


def with_notices(
    messages: Sequence[Raw], carriers: Sequence[int], unreadable: Collection[Medium], added: int
) -> tuple[list[Raw], int]:
    """A chat request's messages, and the number of notices. `carriers` are those that need some.

    The gateway has put `added` messages before the client's.
    """
    readable, count = list(messages), 0
    for index in carriers:
        message = parse_message(messages[index])
        kept: list[Part] = []
        notices: list[Part] = []
        for position, part in enumerate(message.parts):
            if (medium := medium_of(part)) is None or medium not in unreadable:
                kept.append(part)
            elif index == len(messages) - 1 and message.kind == "user":
                raise refusal(medium, f"messages[{index - added}].content[{position}]")
            else:
                notices.append({"type": "text", "text": notice(medium, name_of(part))})
        if notices:
            # They go last, so that a miss's character still counts in the client's own text.
            readable[index], count = with_content(messages[index], kept + notices), count + len(notices)
    return readable, count


def _file(part: Part) -> Part:
    file = part.get("file")
    return file if isinstance(file, dict) else part
