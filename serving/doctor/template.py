"""What a model's chat template does to a conversation."""

import re
from contextlib import suppress
from datetime import date, timedelta

from gateway.prompt.traits import Rewrites, Traits
from gateway.replicas.habits import probe_traits
from gateway.replicas.rendering import NotRendered, Renderer, said, tool, tool_round
from serving.doctor.findings import Finding

_SYSTEM, _USER = said("system"), said("user")
_OTHER_TEMPLATE = "Give the engine a --chat-template that renders them, or serve another model."
_REWRITES: dict[Rewrites, tuple[str, str]] = {
    "question": (
        "Each user message renders the one before it anew, so each turn prefills the last again. If the "
        "template moves the system prompt or tools to the last user message, those are prefilled too.",
        "Give the engine a --chat-template that leaves the system prompt and tools at the front.",
    ),
    "tool_loop": (
        "A user message renders the tool loop before it anew, so that loop is prefilled twice.",
        """If the template has the option, start the engine with """
        """--default-chat-template-kwargs '{"preserve_thinking": true}'.""",
    ),
    "reasoning": (
        "A user message strips the reasoning of the turn before it, so that turn is prefilled twice.",
        "Use the template's option to keep reasoning if it has one, or have clients not send reasoning back.",
    ),
}


async def check_template(renderer: Renderer) -> list[Finding]:
    traits = await probe_traits(renderer)
    return [_append_only(traits), await _date(renderer), await _drops(renderer), _later_instructions(traits)]


def _append_only(traits: Traits) -> Finding:
    if traits.rewrites:
        return Finding("append-only", "warning", *_REWRITES[traits.rewrites])
    return Finding("append-only", "ok", "A new message leaves the earlier ones as they were.")


def _later_instructions(traits: Traits) -> Finding:
    if traits.system_in_place and traits.developer_in_place:
        return Finding("instructions", "ok", "Later system and developer messages stay in place.")
    role = "developer" if traits.system_in_place else "system"
    message = f"The template moves, drops or refuses a later {role} message; the gateway keeps it in place."
    return Finding("instructions", "ok", message)


async def _date(renderer: Renderer) -> Finding:
    try:
        prompt = await renderer.text(await renderer.ids([_USER]))
    except NotRendered:
        return Finding("date", "skipped", "The replica has no /detokenize.")
    if not holds_date(prompt, date.today()):
        return Finding("date", "ok", "The template does not write today's date.")
    message = "The template writes today's date, so every conversation prefills again after midnight."
    fix = (
        """Llama: --default-chat-template-kwargs '{"date_string": "unknown"}'. """
        "gpt-oss: VLLM_SYSTEM_START_DATE=unknown. Others: a --chat-template without `strftime_now`."
    )
    return Finding("date", "warning", message, fix)


def holds_date(text: str, today: date) -> bool:
    """Whether a day and its year stand close together, in any order and whatever the month is called."""
    # The engine's time zone may be a day away.
    for day in (today + timedelta(days) for days in (-1, 0, 1)):
        number, year = rf"(?<!\d)0?{day.day}(?!\d)", rf"(?<!\d){day.year}(?!\d)"
        if re.search(rf"{number}.{{1,16}}{year}|{year}.{{1,16}}{number}", text):
            return True
    return False


async def _drops(renderer: Renderer) -> Finding:
    chat, loop, tools = [_USER, said("assistant"), _USER], [_USER, *tool_round()], [tool()]
    # Two prompts that differ in one thing. If they render alike, the model never reads that thing.
    texts = {
        "the system prompt": ([_SYSTEM, _USER], [said("system", "z"), _USER]),
        "earlier user messages": (chat, [said("user", "z"), *chat[1:]]),
        "earlier answers": (chat, [_USER, said("assistant", "z"), _USER]),
    }
    tool_use = {
        "tool definitions": ([_USER], [_USER], [tool("other")]),
        "tool calls": (loop, [_USER, *tool_round(arguments='{"query": "z"}')], tools),
        "tool results": (loop, [_USER, *tool_round("z")], tools),
    }
    read = set()
    for name, (one, other) in texts.items():
        with suppress(NotRendered):
            if await renderer.ids(one) != await renderer.ids(other):
                read.add(name)
    for name, (one, other, other_tools) in tool_use.items():
        with suppress(NotRendered):
            if await renderer.ids(one, tools=tools) != await renderer.ids(other, tools=other_tools):
                read.add(name)
    if not (lost := [name for name in (*texts, *tool_use) if name not in read]):
        return Finding("messages", "ok", "Every kind of message reaches the model.")
    message = f"The template drops or refuses these: {', '.join(lost)}."
    if texts.keys() <= read:
        return Finding("messages", "warning", message, f"If clients use tools: {_OTHER_TEMPLATE.lower()}")
    return Finding("messages", "fault", message, _OTHER_TEMPLATE)
