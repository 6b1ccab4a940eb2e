"""The fake engine's chat template and tokenizer: ChatML with tools, over a real vocabulary."""

import json
from functools import cache, lru_cache

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATION_PROMPT = "<|im_start|>assistant\n"


@cache
def tokenizer():
    return Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


@lru_cache(maxsize=4096)
def encode(text):
    return tokenizer().encode(text, add_special_tokens=False).ids


def text_of(message):
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] if part["type"] == "text" else f"<{part['type']}>" for part in content)


def _call_markup(call):
    function = call["function"]
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:
        arguments = {}
    body = json.dumps({"name": function["name"], "arguments": arguments}, ensure_ascii=False)
    return f"\n<tool_call>\n{body}\n</tool_call>"


def _turn(message):
    role, text = message["role"], text_of(message)
    if role == "tool":
        role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
    calls = "".join(_call_markup(call) for call in message.get("tool_calls") or [])
    return f"<|im_start|>{role}\n{text}{calls}<|im_end|>\n"


def render(messages, tools=None):
    """A prompt's token ids. Each turn opens with a special token, so turns encode one by one."""
    if tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        system = [message for message in messages[:1] if message["role"] == "system"]
        text = "\n\n".join([*map(text_of, system), f"Call these as needed.\n<tools>\n{listing}\n</tools>"])
        messages = [{"role": "system", "content": text}, *messages[len(system) :]]
    ids = []
    for turn in [*map(_turn, messages), GENERATION_PROMPT]:
        ids += encode(turn)
    return ids
