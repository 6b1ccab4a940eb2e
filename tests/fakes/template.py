"""The fake engine's tokenizer and chat templates: ChatML with tools, and the habits of real templates."""

import json
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATION_PROMPT = "<|im_start|>assistant\n"
_END = "<|im_end|>\n"
_INSTRUCTIONS = ("system", "developer")


class TemplateError(Exception):
    pass


@dataclass(frozen=True)
class Habits:
    # What becomes of a system or developer message after the first: kept, hoisted, dropped or rejected.
    later_system: str = "kept"
    # Where the template does not name the role, one developer message makes vLLM hoist them all.
    names_developer: bool = True
    rejects_two_users: bool = False
    # Which assistant messages after the last user message get a think block: none, reasoned or all.
    thinks: str = "none"
    moves_head: bool = False
    # Which prompts get the date: none, all, those with tools, or those without a system message.
    dated: str = "none"
    renders_tools: bool = True


KINDS = {
    "chatml": Habits(),
    "no_developer": Habits(names_developer=False),  # Qwen2.5
    "hoists": Habits("hoisted"),  # DeepSeek V3.1
    "drops": Habits("dropped"),  # SmolLM3
    "rejects": Habits("rejected", rejects_two_users=True),  # Gemma 3
    "strips_reasoning": Habits(thinks="reasoned"),  # Qwen3
    "rewrites_tool_loop": Habits("rejected", thinks="all"),  # Qwen3.5
    "moves_tools": Habits("rejected", rejects_two_users=True, moves_head=True),  # Mistral Nemo
    "dated": Habits(dated="all"),  # Llama 3.2
    "dated_tools": Habits(dated="tools"),  # LFM2.5-VL
    "dated_default": Habits(dated="no_system"),  # Mistral Medium 3.5
    "no_tools": Habits(names_developer=False, renders_tools=False),  # SmolLM2
}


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


def _turn(message, thinks="none", before=""):
    role, text = message["role"], text_of(message)
    reasoning = message.get("reasoning") or message.get("reasoning_content") or ""
    if role == "tool":
        role, text = "user", f"<tool_response>\n{text}\n</tool_response>"
    elif role == "assistant" and (thinks == "all" or (thinks == "reasoned" and reasoning)):
        text = f"<think>\n{reasoning}\n</think>\n\n{text}"
    calls = "".join(_call_markup(call) for call in message.get("tool_calls") or [])
    return f"<|im_start|>{role}\n{before}{text}{calls}{_END}"


def _arranged(messages, habits):
    instructions = [message for message in messages if message["role"] in _INSTRUCTIONS]
    has_developer = any(message["role"] == "developer" for message in instructions)
    if instructions and (habits.later_system == "hoisted" or (has_developer and not habits.names_developer)):
        merged = {"role": "system", "content": "\n\n".join(filter(None, map(text_of, instructions)))}
        messages = [merged, *(message for message in messages if message["role"] not in _INSTRUCTIONS)]
    spoken = [*messages[:1], *(message for message in messages[1:] if message["role"] not in _INSTRUCTIONS)]
    if habits.later_system == "rejected" and len(spoken) < len(messages):
        raise TemplateError("System message must be at the beginning.")
    if habits.rejects_two_users and any(a["role"] == b["role"] == "user" for a, b in pairwise(messages)):
        raise TemplateError("Conversation roles must alternate user/assistant/user/assistant/...")
    return spoken if habits.later_system == "dropped" else messages


def _turns(messages, tools, habits, variables, today):
    messages = _arranged(messages, habits)
    if not habits.renders_tools:
        messages, tools = [message | {"tool_calls": None} for message in messages], None
    has_system = bool(messages) and messages[0]["role"] == "system"
    is_dated = {"all": True, "tools": tools, "no_system": not has_system}.get(habits.dated)
    front = [f"Today is {today}."] if is_dated else []
    front += [f"{name}: {value}" for name, value in sorted(variables.items())]
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools or [])
    back = [f"Call these as needed.\n<tools>\n{listing}\n</tools>"] if tools else []
    head = ""
    if front or back or habits.moves_head:
        system = [message for message in messages[:1] if message["role"] in _INSTRUCTIONS]
        head, messages = "\n\n".join([*front, *map(text_of, system), *back]), messages[len(system) :]
    if head and not habits.moves_head:
        yield _turn({"role": "system", "content": head})
    question = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=0)
    for n, message in enumerate(messages):
        before = f"{head}\n\n" if head and habits.moves_head and n == question else ""
        yield _turn(message, habits.thinks if n > question else "none", before)


def render(
    messages,
    tools=None,
    kind="chatml",
    variables=None,
    today=None,
    add_generation_prompt=True,
    continue_final_message=False,
):
    """A prompt's token ids. Each turn opens with a special token, so turns encode one by one."""
    turns = list(_turns(messages, tools, KINDS[kind], variables or {}, today))
    if continue_final_message:
        turns[-1] = turns[-1].removesuffix(_END)
    ids = []
    for turn in [*turns, GENERATION_PROMPT] if add_generation_prompt else turns:
        ids += encode(turn)
    return ids


def decode(ids):
    return tokenizer().decode(ids, skip_special_tokens=False)
