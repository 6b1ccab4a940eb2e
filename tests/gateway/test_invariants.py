"""The invariants, over generated conversations."""

import json
import random
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.conversation.outline import count_turns
from gateway.prompt.policy import Policy
from tests.fakes.template import text_of
from tests.support.generated import branches, conversations, marks_in
from tests.support.messages import extends, holds, is_well_formed, requests_in, system
from tests.support.shaping import Shaping
from tests.support.talk import TOOLS, shuffled, shuffled_tools

# An example is a whole conversation, call by call.
QUICK = settings(max_examples=30)
BY_TURNS = Policy(max_turns=3, keep_turns=1, every_turns=2, summary_model="writer")
setups = st.tuples(
    st.sampled_from([4096, 8192, 32_768]),
    st.sampled_from(["default", "chat", "agent", Policy(cut_at=0, max_messages=8), BY_TURNS]),
)
forced_cuts = st.dictionaries(st.integers(0, 40), st.integers(1, 3), max_size=3)


def at_calls(forced, conversation):
    """Forced cuts only ever stand where a call ended."""
    head = sum(message["role"] == "system" for message in conversation[:1])
    ends = [len(request) - head - 1 for request in requests_in(conversation)]
    return {ends[call]: depth for call, depth in forced.items() if call < len(ends)}


def respelled(request, rng):
    request = json.loads(json.dumps(request))
    for call in (call for message in request for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(shuffled({"a": 1, "b": {"c": 2, "d": 3}}, rng))
    return request


def as_read(shaped):
    """Each message as a template renders it, less the closing note."""
    return [
        (
            message["role"],
            text_of(message).partition("<live_note>")[0].rstrip(),
            [call["function"]["arguments"].replace(" ", "") for call in message.get("tool_calls", ())],
        )
        for message in shaped.messages
    ]


class TestAppendOnly:
    @QUICK
    @given(conversations(), setups, forced_cuts)
    def test_a_longer_request_gives_a_longer_prompt_except_at_a_cut(self, conversation, setup, forced):
        shape, forced = Shaping(*setup), at_calls(forced, conversation)
        prompts = [shape(request, forced) for request in requests_in(conversation)]
        for before, after in pairwise(prompts):
            assert after.edits.cuts > before.edits.cuts or extends(after.messages, before.messages)

    @QUICK
    @given(conversations(), setups, st.integers())
    def test_so_it_does_but_for_the_note_when_the_client_shuffles_and_ticks(self, conversation, setup, seed):
        shape, rng, prompts = Shaping(*setup), random.Random(seed), []
        for second, request in enumerate(requests_in(conversation)):
            values = f"08:{second // 60:02}:{second % 60:02}", f"f{second}a{rng.getrandbits(24):06x}"
            request = [system("It is {}. Trace: {}".format(*values)), *respelled(request, rng)]
            tools, previous = shuffled_tools(TOOLS[:1] + TOOLS[2:], rng), prompts[-1] if prompts else None
            prompts.append(shape(request, tools=tools, after=previous, now_s=second))
            assert json.dumps(prompts[-1].tools) == json.dumps(prompts[0].tools)
            assert [json.dumps(prompts[-1].messages).count(value) for value in values] == [1, 1]
        for before, after in pairwise(prompts[2:]):
            assert after.edits.cuts > before.edits.cuts or extends(as_read(after), as_read(before))

    @QUICK
    @given(conversations(), setups)
    def test_a_cut_comes_only_when_appending_would_cross_a_ceiling(self, conversation, setup):
        shape = Shaping(setup[0], "default")
        for earlier, later in pairwise(requests_in(conversation)):
            before, after = shape(earlier), shape(later)
            if after.edits.cuts > before.edits.cuts:
                window, added = before.prompt.window, shape.read(later).history[len(before.prompt.history) :]
                assert window.size.tokens + sum(m.tokens for m in added) > window.ceiling.tokens

    @QUICK
    @given(conversations(), conversations("other"), setups)
    def test_neither_a_restart_nor_other_traffic_changes_a_prompt(self, conversation, other, setup):
        # The memo is small enough for the other conversation to evict this one.
        busy = Shaping(*setup, memo_bytes=30_000)
        for request in requests_in(conversation)[::3]:
            busy(other[:-1])
            assert busy(request).messages == Shaping(*setup)(request).messages


class TestMeaningIsKept:
    @QUICK
    @given(conversations(), setups)
    def test_a_request_within_its_limits_is_unchanged(self, conversation, setup):
        shape = Shaping(*setup)
        for request in requests_in(conversation):
            history, limits = shape.read(request).history, shape.limits(request)
            result_tokens = sum(message.text_tokens for message in history if message.role == "tool")
            if (
                sum(message.tokens for message in history) <= limits.ceiling.tokens
                and sum(message.chars for message in history) <= limits.ceiling.chars
                and len(history) <= limits.ceiling.messages
                and count_turns(history) <= limits.ceiling.turns
                and result_tokens <= limits.result_tokens
            ):
                assert shape(request).untouched

    @QUICK
    @given(conversations(), st.sampled_from(["stable", "observe"]))
    def test_stable_and_observe_change_nothing(self, conversation, policy):
        assert Shaping(4096, policy)(conversation[:-1]).untouched

    @QUICK
    @given(conversations(), setups, forced_cuts)
    def test_what_must_stay_does(self, conversation, setup, forced):
        shape, forced = Shaping(*setup), at_calls(forced, conversation)
        for request in requests_in(conversation):
            prompt = shape(request, forced).messages
            users = [message for message in request if message["role"] == "user"]
            assert is_well_formed(prompt)
            assert request[0]["role"] != "system" or prompt[0] == request[0]
            # A task that is an older document leaves only its start, in the summary, and then not for ever.
            documents = [m for m in users if shape.read([m]).history[0].tokens > setup[0] // 4]
            assert users[0] in documents or marks_in(users[:1]) <= marks_in(prompt)
            assert all(holds(prompt, message) for message in (users[-1], *documents[-1:]))
            latest_reply = max((i for i, m in enumerate(request) if m["role"] == "assistant"), default=None)
            if latest_reply is not None and request[latest_reply].get("tool_calls"):
                latest_round = request[latest_reply:]
                assert [m["role"] for m in prompt[-len(latest_round) :]] == [m["role"] for m in latest_round]
                assert not any("were removed" in text_of(message) for message in prompt[-len(latest_round) :])

    @QUICK
    @given(conversations(), setups)
    def test_whatever_is_removed_is_told_to_the_model_and_the_client(self, conversation, setup):
        shape = Shaping(*setup)
        for request in requests_in(conversation):
            shaped = shape(request)
            texts = [(message["role"], text_of(message)) for message in shaped.messages]
            told = {
                # JSON that is under its cap once the spaces are gone has lost nothing, and needs no notice.
                "capped": sum(
                    role == "tool" and ("Too long" in text or text.startswith('{"rows":['))
                    for role, text in texts
                ),
                "cleared": sum(role == "tool" and "were removed" in text for role, text in texts),
                "shortened": sum(role != "tool" and "Too long" in text for role, text in texts),
            }
            assert told == {name: getattr(shaped.edits, name) for name in told}
            summaries = [role for role, text in texts if f"\n{shaped.edits.dropped} earlier messages" in text]
            assert summaries == ["user"] * bool(shaped.edits.dropped)
            lost = [
                message for message in request if text_of(message) and not holds(shaped.messages, message)
            ]
            assert len(lost) <= sum(told.values()) + shaped.edits.dropped

    @QUICK
    @given(conversations(), setups)
    def test_a_capped_json_result_is_still_json(self, conversation, setup):
        for message in Shaping(*setup)(conversation[:-1]).messages:
            if message["role"] == "tool" and message["content"].startswith("{"):
                result = json.loads(message["content"])
                # The smallest context can leave a result no more than its notice.
                assert setup[0] == 4096 or result["rows"][0]["n"] == 0

    @QUICK
    @given(conversations(), st.sampled_from(["default", "chat", "agent"]))
    def test_the_prompt_fits_the_input_limit(self, conversation, policy):
        # A context in which what must stay always fits.
        shape = Shaping(32_768, policy)
        for request in requests_in(conversation):
            shaped = shape(request)
            assert shape.read(shaped.messages).tokens <= 32_768 * (31 / 32 if shaped.untouched else 7 / 8)


class TestStateAddsNothingForeign:
    @QUICK
    @given(branches(), conversations("other"), setups)
    def test_a_prompt_holds_only_text_of_its_own_request(self, pair, other, setup):
        shape = Shaping(*setup)
        for conversation in (*pair, other):
            for request in requests_in(conversation):
                assert marks_in(shape(request).messages) <= marks_in(request)

    @QUICK
    @given(conversations(), setups, st.data())
    def test_an_edited_message_never_comes_back(self, conversation, setup, data):
        shape, request = Shaping(*setup), conversation[:-1]
        shape(request)
        index = data.draw(st.sampled_from([i for i, message in enumerate(request) if message["content"]]))
        edited = list(request)
        edited[index] = json.loads(json.dumps(request[index]).replace("@main", "@edit"))
        assert not marks_in([request[index]]) & marks_in(shape(edited).messages)
        assert shape(edited).messages == Shaping(*setup)(edited).messages
