"""Warmline's flags for vLLM, as a model's own files decide them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from serving import model_files
from serving.engines import Engine
from serving.families import FALLBACK_TOOL_PARSER, Parsers, parsers_for
from serving.flags import ExtraFlags, Flags
from serving.progress import Progress
from serving.vllm_flags import Offered, takes, vllm_flags
from serving.vllm_help import offered_reasoning_parsers

_TOOL, _REASONING = "--tool-call-parser", "--reasoning-parser"


def model_flags(
    engine: Engine, offered: Offered, model: str, extra: ExtraFlags, progress: Progress
) -> Callable[[float | None], Flags]:
    """The flags of a replica, given its share of a GPU's memory."""
    revision = extra.value("--revision")
    with progress.step(f"Reading the configuration of {model}"):
        architecture = model_files.architecture(model, revision)
        template = model_files.chat_template(model, revision)
    parsers = parsers_for(model, architecture, template)
    if own := extra.value("--chat-template"):
        template = model_files.given_template(own)
        # The template tells the model how to call a tool.
        if (told := parsers_for(model, architecture, template)).tool:
            parsers = told
    for sentence in _advice(model, parsers, template, offered, extra):
        progress.say(sentence)
    # `hf` takes no other parser beside it.
    if extra.value(_REASONING) == "hf":
        parsers = Parsers("hf")
    elif extra.value(_REASONING) is not None or extra.value(_TOOL) == "hf":
        parsers = replace(parsers, reasoning=None)
    if parsers.reasoning and not _has_reasoning_parser(engine, offered, parsers, progress):
        progress.say(_lacking(model, _REASONING, parsers.reasoning, "reasoning will be left in the answers"))
        parsers = replace(parsers, reasoning=None)
    return partial(vllm_flags, offered, parsers, bool(engine.gpus))


def _has_reasoning_parser(engine: Engine, offered: Offered, parsers: Parsers, progress: Progress) -> bool:
    if names := offered_reasoning_parsers(engine, progress):
        return parsers.reasoning in names
    # A family's two parsers mostly arrive in the same release.
    return takes(offered, _TOOL, parsers.tool or FALLBACK_TOOL_PARSER)


def _advice(
    model: str, parsers: Parsers, template: str, offered: Offered, extra: ExtraFlags
) -> Iterator[str]:
    """What stands in the way of tool calls, unless the operator has seen to it."""
    if missing := [f"`{flag}` {what}" for flag, what in parsers.wanted.items() if not extra.value(flag)]:
        yield f"For {model} to call tools, pass {' and '.join(missing)}."
    if extra.value(_TOOL) or _TOOL in parsers.wanted:
        return
    if parsers.tool:
        if not takes(offered, _TOOL, parsers.tool):
            yield _lacking(model, _TOOL, parsers.tool, "tool calls will not be read")
    elif template and not re.search(r"\btools\b", template):
        yield (
            f"The chat template of {model} has no place for tools. "
            f"If clients use them, pass `--chat-template FILE` and `{_TOOL} NAME`."
        )
    else:
        yield (
            f"The family of {model} is not recognised, so its tool calls may not be read. Pass "
            f"`{_TOOL} NAME`, and `{_REASONING} NAME` if it thinks, as its model card says. "
            "`warmline doctor` tries a tool call."
        )


def _lacking(model: str, flag: str, name: str, outcome: str) -> str:
    return (
        f"{model} needs `{flag} {name}`, which this vLLM lacks, so {outcome}. "
        f"Upgrade vLLM, or pass `{flag}` with another name."
    )
