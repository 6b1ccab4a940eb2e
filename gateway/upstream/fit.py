"""Whether a request fits after all, when the gateway's own count says that it does not.

That count is too high without the model's tokenizer, and when a template leaves old reasoning out. So the
engine has the last word.
"""

import random
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx

from gateway.prompt.tokens import ESTIMATE
from gateway.prompt.transcript import Transcript
from gateway.prompt.window.limits import fit_tokens
from gateway.upstream.fleet import Fleet
from gateway.upstream.model import ServedModel
from gateway.upstream.replicas.rendering import NotRendered

_TIMEOUT_S = 10.0
# How many times too high the count of a history's text can be: as an estimate, and with a tokenizer.
_ESTIMATE_ERROR, _TOKENIZER_ERROR = 3.0, 1.25


def is_in_doubt(transcript: Transcript, model: ServedModel, overflows: Collection[int]) -> bool:
    """`overflows` has the positions in the history at which a prompt is known to have been too long."""
    history = transcript.history
    error = _ESTIMATE_ERROR if model.counter.tokenizer is ESTIMATE else _TOKENIZER_ERROR
    if is_too_long(sum([message.text_tokens for message in history]) / error, model):
        return False
    # A longer history has a longer prompt, unless a new question makes the template drop reasoning.
    since = 0
    if any(message.has_thought for message in history):
        since = max((index for index, message in enumerate(history) if message.role == "user"), default=0)
    return all(position < since for position in overflows)


def is_too_long(tokens: float, model: ServedModel) -> bool:
    return not model.facts.is_context_assumed and tokens > fit_tokens(model.counter.context_tokens)


async def may_fit(
    fleet: Fleet, transcript: Transcript, model: ServedModel, fields: Mapping[str, Any]
) -> bool:
    """`fields` are the whole prompt's, as the engine would get them."""
    if not model.is_hosted and (renderers := fleet.renderers(transcript.model)):
        with suppress(NotRendered, httpx.RequestError):
            ids = await replace(random.choice(renderers), timeout_s=_TIMEOUT_S).ids(**fields)
            return not is_too_long(len(ids), model)
    # Nothing counts it, so a doubtful prompt is sent, and the answer or the refusal tells.
    has_guesses = any(message.has_thought or message.inline_media for message in transcript.history)
    return has_guesses or model.counter.tokenizer is ESTIMATE or model.facts.is_context_assumed
