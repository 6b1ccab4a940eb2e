"""Warmline's flags for vLLM, as a model's own files decide them."""

from collections.abc import Callable
from functools import partial

from serving import model_files
from serving.engines import Engine
from serving.families import parsers_for
from serving.flags import ExtraFlags, Flags
from serving.progress import Progress
from serving.vllm_flags import Offered, vllm_flags


def model_flags(
    engine: Engine, offered: Offered, model: str, extra: ExtraFlags, progress: Progress
) -> Callable[[float | None], Flags]:
    """The flags of a replica, given its share of a GPU's memory."""
    revision = extra.value("--revision")
    with progress.step(f"Reading the configuration of {model}"):
        model_type, template = (
            model_files.model_type(model, revision),
            model_files.chat_template(model, revision),
        )
    parsers = parsers_for(model, model_type, template)
    if own := extra.value("--chat-template"):
        template = model_files.given_template(own)
    return partial(vllm_flags, offered, parsers, bool(engine.gpus), template=template)
