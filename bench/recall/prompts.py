"""Each question's prompt as the client wrote it, and as a real gateway passes it on."""

import secrets
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx

from bench.errors import BenchError
from bench.measure.client import bearer
from bench.measure.target import http_client
from bench.overhead.servers import Rig
from bench.overhead.stub import Hint
from bench.recall import names, values
from bench.recall.questions import Expected, Prompt, Question


class Edit(NamedTuple):
    # Under which the gateway makes it.
    policy: str
    questions: Callable[[int, int], list[Question]]
    # In the prompt once the edit is made.
    sign: str


EDITS = {
    "closing-note": Edit("default", values.changing_in_system_prompt, "</live_note>"),
    "system-end": Edit("default", values.differing_between_conversations, " below]"),
    "question": Edit("default", values.changing_on_question, "</live_note>"),
    "question-line": Edit("eager", values.changing_on_question, "</live_note>"),
    "block": Edit("eager", values.changing_line, "</live_note>"),
    "cleared-result": Edit("agent", names.in_cleared_results, "were removed to make room"),
}


class Pair(NamedTuple):
    written: Prompt
    edited: Prompt
    expected: Expected


def prompts_for(edits: Sequence[str], seed: int, count: int) -> dict[str, list[Pair]]:
    """The gateway's engine is a stub that sends each prompt back, so every model is asked the same."""
    questions = {name: EDITS[name].questions(seed, count) for name in edits}
    # A tenant for each question, since a gateway learns from a tenant's other conversations.
    keys = {name: [secrets.token_hex(16) for _ in range(count)] for name in edits}
    with tempfile.TemporaryDirectory(prefix="warmline-recall-") as folder:
        # As a model, the folder has no tokenizer: the gateway estimates tokens, and downloads nothing.
        rig, keys_file = Rig(folder, Path(folder)), Path(folder, "keys")
        lines = (f"{name}-{n}:{key}\n" for name, own in keys.items() for n, key in enumerate(own))
        keys_file.write_text("".join(lines))
        with (
            rig.engine(names.CONTEXT_TOKENS) as engine,
            rig.gateway(engine.url, keys[edits[0]][0], keys_file=str(keys_file)) as gateway,
            http_client() as http,
        ):
            http.base_url = httpx.URL(gateway.url)
            return {
                name: [
                    _pair(http, rig.model, name, *each)
                    for each in zip(keys[name], questions[name], strict=True)
                ]
                for name in edits
            }


def _pair(http: httpx.Client, model: str, name: str, key: str, question: Question) -> Pair:
    edit = EDITS[name]
    for messages in question.calls:
        try:
            response = http.post(
                "/v1/chat/completions",
                json={"model": model, "messages": messages, "user": str(Hint(1, echo=1))},
                headers=bearer(key) | {"x-warmline-policy": edit.policy},
            ).raise_for_status()
        except httpx.HTTPError as error:
            raise BenchError(f"the bench's own gateway failed: {error}") from None
    edited = response.json()["echo"]
    text = "\n".join(message["content"] for message in edited)
    if edit.sign not in text or (question.removed and question.removed in text):
        raise BenchError(f"the gateway did not make the edit {name!r} in: {text}")
    return Pair(values.unpadded(question.calls[-1]), values.unpadded(edited), question.expected)
