"""Build chat messages, and judge the prompts that engines get."""

import base64
import json
import random
import struct
import zlib

from tests.fakes.template import text_of

_WORDS = ["the", "a", "of", "cache", "prompt", "turn", "round", "file", "test", "line", "value", "error"]


def prose(chars, seed=0):
    """Seeded text of exactly this length."""
    rng = random.Random(seed)
    return " ".join(rng.choices(_WORDS, k=chars // 2 + 1))[: chars - 1] + "."


def system(text):
    return {"role": "system", "content": text}


def user(content):
    return {"role": "user", "content": content}


def assistant(text):
    return {"role": "assistant", "content": text}


def tool_round(*results, tag="call"):
    """An assistant message with one call for each result, and the results."""
    calls = [
        {
            "id": f"{tag}_{n}",
            "type": "function",
            "function": {"name": "read", "arguments": json.dumps({"at": tag})},
        }
        for n in range(len(results))
    ]
    answers = [
        {"role": "tool", "tool_call_id": c["id"], "content": r} for c, r in zip(calls, results, strict=True)
    ]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *answers]


def requests_in(messages):
    """The calls that a client made on the way to this transcript."""
    return [messages[:end] for end, message in enumerate(messages) if message["role"] == "assistant"]


def extends(longer, shorter):
    return longer[: len(shorter)] == shorter


def holds(prompt, message):
    return any(sent["role"] == message["role"] and text_of(message) in text_of(sent) for sent in prompt)


def is_well_formed(prompt):
    """It starts on a user message, and each tool call has its results, in the same round."""
    spoken = [message for message in prompt if message["role"] not in ("system", "developer")]
    unanswered = []
    for message in spoken:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return False
            unanswered.remove(message["tool_call_id"])
        elif message["role"] == "assistant":
            if unanswered:
                return False
            unanswered = [call["id"] for call in message.get("tool_calls") or []]
    return spoken[0]["role"] == "user" and not unanswered


def image(width, height):
    """A content part with a black PNG."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    png += chunk(b"IDAT", zlib.compress(bytes((width + 1) * height))) + chunk(b"IEND", b"")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"},
    }
