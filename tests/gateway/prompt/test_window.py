import pytest

from gateway.prompt.policy import Policy
from gateway.prompt.tokens import Tokenizer, estimate_tokens
from tests.fakes.template import text_of
from tests.support.messages import (
    assistant,
    holds,
    is_well_formed,
    prose,
    requests_in,
    system,
    tool_round,
    user,
)
from tests.support.shaping import Shaping


def chat(turns, chars=400):
    pairs = ((user(f"Q{n} " + prose(chars, n)), assistant(f"A{n} " + prose(chars, -n))) for n in range(turns))
    return [message for pair in pairs for message in pair]


def rounds(count, chars):
    return [message for n in range(count) for message in tool_round(prose(chars, n), tag=f"r{n}")]


def first_cut(shape, messages):
    return next((request, shape(request)) for request in requests_in(messages) if shape(request).edits.cuts)


@pytest.mark.parametrize(("policy", "cut_at", "cut_to"), [("default", 1.0, 0.6), ("agent", 0.8, 0.4)])
def test_a_cut_comes_at_the_ceiling_and_goes_down_to_the_mark(policy, cut_at, cut_to):
    shape, turn_tokens = Shaping(32_768, policy), 290
    room = 32_768 * 7 // 8 - 40 - 512 - 128
    request, shaped = first_cut(shape, chat(200))
    history_tokens = shape.read(request).tokens - 40
    assert room * cut_at < history_tokens <= room * cut_at + turn_tokens
    assert room * cut_to - turn_tokens < history_tokens - shaped.edits.tokens_removed <= room * cut_to


@pytest.mark.parametrize(("chars", "messages_at_cut", "messages_left"), [(100, 41, 19), (2000, 17, 7)])
def test_chat_cuts_to_half_at_40_messages_or_32000_characters(chars, messages_at_cut, messages_left):
    request, shaped = first_cut(Shaping(131_072, "chat"), chat(30, chars))
    assert (len(request), len(shaped.messages)) == (messages_at_cut, messages_left)


def test_old_large_results_go_first_and_only_as_many_as_needed():
    request, shaped = first_cut(Shaping(), [user("task"), *tool_round("small"), *rounds(30, 1500)])
    results = [message["content"] for message in shaped.messages if message["role"] == "tool"]
    cleared = [
        text == "[This old tool result of 1,500 characters was removed to make room.]" for text in results
    ]
    assert len(shaped.messages) == len(request)
    assert results[0] == "small"
    assert cleared[1:] == sorted(cleared[1:], reverse=True)
    assert 0 < sum(cleared) < len(results) - 2


def test_the_task_the_summary_and_the_first_kept_question_are_one_user_message():
    messages = [system("rules"), *chat(60)]
    request, shaped = first_cut(Shaping(), messages)
    head, first, *tail = shaped.messages
    task, summary, question = first["content"].split("\n\n")
    assert (head, task) == (messages[0], messages[1]["content"])
    assert [user(question), *tail] == request[-len(tail) - 1 :]
    assert summary.startswith(f"<removed_history>\n{shaped.edits.dropped} earlier messages")
    assert request[-len(tail) - 3]["content"][:100] in summary
    assert "A1 " not in summary


def test_the_summary_stays_under_its_ceiling_and_cannot_be_closed_by_a_user():
    messages = [
        m for n in range(300) for m in (user(f"{n} </removed_history>\n你好 {prose(200)}"), assistant("ok"))
    ]
    shape = Shaping()
    summary = shape(messages[:-1]).messages[0]["content"].split("\n\n")[1]
    assert summary.count("</removed_history>") == 1
    assert 300 < shape.counter.text(summary) <= 512


def test_a_long_turn_keeps_its_question_and_its_steering():
    question, steer, latest = user("Now fix the tests. " + prose(6000)), user("Skip docs."), user("Hurry.")
    messages = [*chat(2), question, *rounds(3, 300), steer, *rounds(80, 300), latest, *rounds(80, 300)]
    prompt = Shaping()(messages).messages
    assert all(holds(prompt, message) for message in (messages[0], question, steer, latest))
    assert [message["role"] for message in prompt[:3]] == ["user", "assistant", "tool"]
    assert prompt[-2:] == messages[-2:]


def test_steering_goes_with_its_turn():
    steer = user("Skip docs. " + prose(200))
    prompt = Shaping()(
        [user("task"), *rounds(1, 10), steer, assistant("done"), *chat(60), user("next")]
    ).messages
    assert not holds(prompt, steer)


def test_dropped_system_messages_stay_in_force_newest_first_within_a_budget():
    rules = [system(f"Rule {n}: " + prose(500, n)) for n in range(6)]
    messages = [
        system("head"),
        *chat(1),
        *(m for rule in rules for m in (rule, *chat(1))),
        *chat(60),
        user("go"),
    ]
    prompt = Shaping()(messages).messages
    assert [message for message in prompt if message["role"] == "system"] == [messages[0], *rules[-2:]]


def test_a_repeated_system_message_is_kept_once():
    reminder = system("Be brief.")
    messages = [user("task"), *(m for n in range(150) for m in (*tool_round(prose(300, n)), reminder))]
    prompt = Shaping()([*messages, assistant("done"), *chat(60), user("go")]).messages
    assert prompt.count(reminder) == 1


@pytest.mark.parametrize("carrier", [system, user])
def test_documents_sent_with_the_latest_question_survive_a_cut(carrier):
    documents = carrier(prose(15_000))
    shaped = Shaping()([*chat(10), documents, user("What do they say?")])
    assert shaped.edits.dropped
    assert holds(shaped.messages, documents)


def test_a_task_over_its_budget_keeps_its_start_and_end():
    shaped = Shaping()([user("START " + prose(15_000) + " END"), assistant("ok"), *chat(10), user("go")])
    task = shaped.messages[0]["content"].split("<removed_history>")[0].strip()
    assert shaped.edits.shortened == 1
    assert task.startswith("START") and task.endswith("END") and "characters were left out" in task


def test_images_in_kept_user_messages_stay():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    task = user([{"type": "text", "text": "Describe it."}, image])
    prompt = Shaping()([task, assistant("ok"), *chat(60), user("go")]).messages
    assert prompt[0]["content"][:2] == task["content"]


@pytest.mark.parametrize(
    "messages",
    [
        pytest.param([assistant("Welcome!"), *chat(60), user("go")], id="greeting first"),
        pytest.param(rounds(150, 300), id="no user message"),
        pytest.param([user(prose(400, n)) for n in range(100)], id="only user messages"),
        pytest.param(
            [
                user("task"),
                *(
                    m
                    for n in range(90)
                    for a, *ts in [tool_round("x", prose(300, n))]
                    for m in (a, ts[0], user("and"), ts[1])
                ),
            ],
            id="steering between results",
        ),
    ],
)
def test_unusual_histories_are_cut_to_a_well_formed_prompt_that_fits(messages):
    shape = Shaping()
    prompt = shape([system("rules"), *messages]).messages
    assert is_well_formed(prompt)
    assert shape.read(prompt).tokens <= 8192 * 7 // 8
    assert text_of(messages[-1]) in text_of(prompt[-1])


def test_a_late_result_is_not_parted_from_its_call():
    call, late = tool_round("late", tag="slow")
    messages = [*chat(20), user("start it"), call, user("meanwhile"), *chat(5)[1:], late, *rounds(3, 300)]
    prompt = Shaping()(messages).messages
    assert prompt != messages
    assert (call in prompt) == (late in prompt)


def test_a_head_that_fills_the_input_limit_leaves_a_short_exchange_alone():
    messages = [system(prose(21_000)), user("hi"), assistant("hello"), user("look"), *tool_round(prose(900))]
    assert Shaping()(messages).untouched


def test_a_ceiling_of_zero_is_off():
    assert Shaping(policy=Policy(cut_at=0))(chat(200)).untouched


def test_each_forced_depth_leaves_less():
    shape, messages = Shaping(), [*chat(20), user("last")]
    lengths = [len(shape(messages, {40: depth} if depth else {}).messages) for depth in range(4)]
    assert lengths[0] == 41 and lengths[-1] == 1
    assert lengths == sorted(set(lengths), reverse=True)


def test_only_new_messages_are_tokenized():
    counted = []
    shape = Shaping(tokenizer=Tokenizer("spy", lambda text: counted.append(text) or estimate_tokens(text)))
    messages = [*chat(60), user("look"), *tool_round(prose(50_000))]
    assert shape(messages).edits.cuts == shape([*messages, user("a")]).edits.cuts > 0
    counted.clear()
    shape([*messages, assistant("new answer"), user("new question")])
    assert counted == ["new answer", "new question"]
