"""What a model's chat template does to a conversation."""

import re
from contextlib import suppress
from datetime import date

from gateway.prompt.repair.stamps import find_stamps
from gateway.prompt.template import Rewrites, TemplateCapabilities
from gateway.upstream.replicas.dates import holds_date, render_samples
from gateway.upstream.replicas.rendering import NotRendered, Renderer, said, tool, tool_round
from gateway.upstream.replicas.template_probes import probe_template
from serving.doctor.findings import Finding

_SYSTEM, _USER = said("system"), said("user")
_UNKNOWN_DATE = re.compile(r"\bdate: unknown\b", re.IGNORECASE)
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
    traits = await probe_template(renderer)
    return [_append_only(traits), await _date(renderer), await _drops(renderer), _later_instructions(traits)]


def _append_only(traits: TemplateCapabilities) -> Finding:
    if traits.rewrites:
        return Finding("append-only", "warning", *_REWRITES[traits.rewrites])
    return Finding("append-only", "ok", "A new message leaves the earlier ones as they were.")


def _later_instructions(traits: TemplateCapabilities) -> Finding:
    if traits.system_in_place and traits.developer_in_place:
        return Finding("instructions", "ok", "Later system and developer messages stay in place.")
    role = "developer" if traits.system_in_place else "system"
    message = f"The template moves, drops or refuses a later {role} message; the gateway keeps it in place."
    return Finding("instructions", "ok", message)


async def _date(renderer: Renderer) -> Finding:
    if not (samples := await render_samples(renderer)):
        return Finding("date", "skipped", "The replica has no /detokenize.")
    return judge_date("\n".join(sample.text for sample in samples.values()), date.today())


def judge_date(prompts: str, today: date) -> Finding:
    if find_stamps(prompts):
        message = "The template writes the time of day, so every conversation prefills again when it changes."
        fix = "Give the engine a --chat-template whose `strftime_now` writes only the date."
        return Finding("date", "warning", message, fix)
    if _UNKNOWN_DATE.search(prompts):
        fix = "Start the engine without VLLM_SYSTEM_START_DATE, and with no `date_string` among its flags."
        return Finding("date", "warning", "The template tells the model that the date is unknown.", fix)
    if holds_date(prompts, today):
        return Finding("date", "ok", "The template tells the model today's date, which costs one miss a day.")
    return Finding("date", "ok", "The template does not write today's date.")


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
