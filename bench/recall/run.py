"""`warmline bench recall`, from its options to its marked answers."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from bench.errors import BenchError
from bench.measure.remote import base_url
from bench.measure.target import http_client
from bench.recall.figures import Answer, Recall, Result, Trial, verdict
from bench.recall.model import Reply, ask, only_model
from bench.recall.prompts import EDITS, Pair, prompts_for
from bench.recall.questions import Prompt
from bench.threads import thread_pool
from serving.progress import Progress


class Options(NamedTuple):
    url: str
    model: str | None
    api_key: str | None
    edits: Sequence[str]
    questions: int
    seed: int
    max_tokens: int
    extra_body: str
    concurrency: int


def recall(options: Options, progress: Progress) -> Recall:
    edits, url = list(dict.fromkeys(options.edits or EDITS)), base_url(options.url)
    if unknown := [name for name in edits if name not in EDITS]:
        raise BenchError(f"--edit: {unknown[0]!r} is not one of {', '.join(EDITS)}")
    fields = _fields(options)
    with http_client(options.api_key) as http:
        model = options.model or only_model(http, url)
        with progress.step("Passing the questions through a gateway"):
            pairs = prompts_for(edits, options.seed, options.questions)
        # Several edits start from the same prompt.
        prompts = {
            json.dumps(prompt): prompt
            for own in pairs.values()
            for p in own
            for prompt in (p.written, p.edited)
        }
        asking = partial(ask, http, url, fields | {"model": model})
        replies = dict(
            zip(prompts, _replies(asking, [*prompts.values()], options.concurrency, progress), strict=True)
        )
    return Recall(model, options.seed, [_result(name, pairs[name], replies) for name in edits])


def _fields(options: Options) -> dict[str, Any]:
    try:
        extra = json.loads(options.extra_body)
    except ValueError as error:
        raise BenchError(f"--extra-body is not JSON: {error}") from None
    if not isinstance(extra, dict):
        raise BenchError("--extra-body must be a JSON object")
    fields = {"temperature": 0, "max_tokens": options.max_tokens} | extra
    return {name: value for name, value in fields.items() if value is not None}


def _replies(
    asking: Callable[[Prompt], Reply], prompts: Sequence[Prompt], concurrency: int, progress: Progress
) -> list[Reply]:
    replies = []
    with thread_pool(concurrency) as pool, progress.step("Asking the model") as show:
        for reply in pool.map(asking, prompts):
            replies.append(reply)
            show(f"{len(replies)} of {len(prompts)}")
    return replies


def _result(edit: str, pairs: Sequence[Pair], replies: dict[str, Reply]) -> Result:
    trials = []
    for *prompts, expected in pairs:
        own = [(prompt, replies[json.dumps(prompt)]) for prompt in prompts]
        answers = (Answer(prompt, r.text, expected.is_met_by(r.text), r.is_cut_short) for prompt, r in own)
        trials.append(Trial(expected.truth, expected.is_claimed, *answers))
    gained = sum(trial.edited.is_right > trial.written.is_right for trial in trials)
    lost = sum(trial.edited.is_right < trial.written.is_right for trial in trials)
    return Result(edit, EDITS[edit].policy, verdict(gained, lost), trials)
