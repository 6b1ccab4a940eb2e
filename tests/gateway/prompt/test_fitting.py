"""Efforts and histories, fitted to what a model takes."""

import random
import re
from itertools import pairwise
from typing import get_args

import pytest

from gateway.prompt.capabilities import EFFORTS, Capabilities, Form
from gateway.prompt.fitting import fitted_history
from tests.support.messages import assistant, system, tool_round, user

QWEN = Capabilities(efforts=("none", "low", "medium", "xhigh"))
GPT_OSS = Capabilities(None, ("low", "medium", "high"))
MISTRAL = Capabilities(None, ("none", "high"))
DEEPSEEK = Capabilities("thinking", ())
PLAIN = Capabilities(None, ())


@pytest.mark.parametrize(
    ("model", "thinking", "effort", "switches", "sent"),
    [
        (Capabilities(), False, "max", {"enable_thinking": False}, "max"),
        (QWEN, None, None, None, None),
        (QWEN, None, "high", None, "xhigh"),
        (QWEN, None, "minimal", None, "low"),
        (QWEN, True, "none", {"enable_thinking": True}, None),
        (QWEN, False, None, {"enable_thinking": False}, None),
        (QWEN, None, "unheard-of", None, "unheard-of"),
        (GPT_OSS, None, "none", None, "low"),
        (GPT_OSS, False, "high", None, "low"),
        (GPT_OSS, True, None, None, None),
        (MISTRAL, None, "minimal", None, "high"),
        (MISTRAL, True, None, None, "high"),
        (MISTRAL, False, None, None, "none"),
        (DEEPSEEK, None, "none", {"thinking": False}, None),
        (DEEPSEEK, None, "high", None, None),
        (PLAIN, True, "high", None, None),
        (PLAIN, False, None, None, None),
    ],
)
def test_thinking_is_asked_for_in_the_models_own_terms(model, thinking, effort, switches, sent):
    fields = model.thinking_fields(thinking, effort)
    assert (fields.get("chat_template_kwargs"), fields.get("reasoning_effort")) == (switches, sent)


@pytest.mark.parametrize("effort", EFFORTS)
def test_an_effort_that_the_model_has_is_kept(effort):
    assert Capabilities(None, EFFORTS).thinking_fields(None, effort) == {"reasoning_effort": effort}


def forms_in(history):
    roles = [message["role"] for message in history]
    pairs, calls = set(pairwise(roles)), [message for message in history if "tool_calls" in message]
    has = {
        "system": "system" in roles,
        "developer": "developer" in roles,
        "answer_first": next(role for role in roles if role not in ("system", "developer")) == "assistant",
        "two_questions": ("user", "user") in pairs,
        "two_answers": ("assistant", "assistant") in pairs,
        "empty_answer": any(m["role"] == "assistant" and not (m["content"] or m in calls) for m in history),
        "reasoning": any("reasoning" in message for message in history),
        "call_id": any(len(call["id"]) != 9 for message in calls for call in message["tool_calls"]),
        "text_with_calls": any(message["content"] for message in calls),
        "parallel_calls": any(message["tool_calls"][1:] for message in calls),
        "question_after_result": ("tool", "user") in pairs,
    }
    return {form for form, found in has.items() if found}


def random_history(rng):
    history = [system("WORD0"), {"role": "developer", "content": "WORD1"}][: rng.randrange(3)]
    for n in range(2, 12):
        call, *results = tool_round(*[f"WORD{n}{m}" for m in range(rng.randint(1, 3))], tag=f"c{n}")
        history += rng.choice(
            [
                [user(f"WORD{n}")],
                [assistant(f"WORD{n}")],
                [assistant("") | {"reasoning": "Cut off."}],
                [call | {"content": rng.choice(["", f"WORD{n}"])}, *results],
            ]
        )
    return [*history, user("WORD99")]


def test_any_history_loses_the_refused_forms_and_no_text_and_only_grows():
    for seed in range(300):
        rng = random.Random(seed)
        history, refused = random_history(rng), set(rng.sample(get_args(Form), rng.randint(1, 13)))
        fitted, count = fitted_history(history, refused)
        assert not forms_in(fitted) & refused and bool(count) == bool(forms_in(history) & refused), seed
        assert re.findall(r"WORD\d+", str(fitted)) == re.findall(r"WORD\d+", str(history))
        waiting = []
        for message in fitted:
            if message["role"] == "tool":
                waiting.remove(message["tool_call_id"])
            else:
                assert waiting == []
                waiting = [call["id"] for call in message.get("tool_calls", ())]
        longer, _ = fitted_history([*history, assistant("Yes."), user("And?")], refused)
        assert longer[: len(fitted)] == fitted
