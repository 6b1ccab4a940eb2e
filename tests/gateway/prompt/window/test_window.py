import pytest

from gateway.prompt.policy import Policy
from gateway.prompt.tokens import Tokenizer, estimate_tokens
from tests.fakes.template import text_of
from tests.support.messages import (
    assistant,
    extends,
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


@pytest.mark.parametrize(
    ("policy", "cut_at", "cut_to"), [(Policy(cut_at=1.0), 1.0, 0.6), ("agent", 0.8, 0.4)]
)
def test_a_cut_comes_at_the_ceiling_and_goes_down_to_the_mark(policy, cut_at, cut_to):
    shape, turn_tokens = Shaping(32_768, policy), 290
    room = 32_768 * 7 // 8 - 40 - 512 - 128
    request, shaped = first_cut(shape, chat(200))
    history_tokens = shape.read(request).tokens - 40
    assert room * cut_at < history_tokens <= room * cut_at + turn_tokens
    assert room * cut_to - turn_tokens < history_tokens - shaped.edits.tokens_removed <= room * cut_to


def test_default_first_cuts_when_a_thirty_second_is_not_left_and_then_keeps_the_output_reserve():
    shape, turn_tokens = Shaping(32_768), 290
    prompts = [shape(request) for request in requests_in(chat(220))]
    whole = [shaped.prompt.tokens for shaped in prompts if shaped.untouched]
    later = [shaped.prompt.tokens for shaped in prompts[len(whole) :]]
    assert 31_744 - turn_tokens < max(whole) <= 31_744
    assert later[0] < 0.6 * 32_768 and prompts[-1].edits.cuts > 2
    assert 28_672 - 128 - 2 * turn_tokens < max(later) <= 28_672


@pytest.mark.parametrize(
    ("fields", "acts"),
    [
        ({}, False),
        ({"guards": "enforce", "cut_to": 0.3, "keep": 0.2, "summary_model": "m"}, False),
        ({"cut_at": 0, "result_cap": 0}, False),
        ({"cut_at": 0.7}, True),
        ({"max_messages": 4}, True),
        ({"max_chars": 900}, True),
        ({"max_turns": 2}, True),
        ({"result_cap": 0.2}, True),
        ({"round_cap": 0.2}, True),
    ],
)
def test_only_a_policy_that_sets_a_cap_or_a_ceiling_takes_from_a_request_that_fits(fields, acts):
    policy, messages = Policy(**fields), [*chat(3), user("look"), *tool_round(prose(16_000))]
    assert policy.acts_ahead == acts != Shaping(policy=policy)(messages).untouched


def test_a_result_that_fits_after_the_cut_stays_whole():
    result = prose(19_500)
    shaped = Shaping()([*chat(15), user("look"), *tool_round(result)])
    assert shaped.edits.dropped and shaped.messages[-1]["content"] == result


def test_a_round_that_fits_in_no_way_is_capped_so_that_what_came_before_stays_and_the_next_appends():
    shape, before = Shaping(), [*chat(2), user("look")]
    messages = [*before, *tool_round(prose(90_000), "small")]
    first, second = shape(messages), shape([*messages, *tool_round(prose(4000), tag="next")])
    assert (first.edits.capped, first.edits.cuts, first.messages[-1]["content"]) == (1, 0, "small")
    assert 0.8 * 0.6 * 6488 < first.prompt.tokens - 40 <= 0.6 * 6488
    assert extends(first.messages, before) and extends(second.messages, first.messages)


def test_with_both_caps_off_no_result_is_ever_shortened():
    messages = [user("look"), *tool_round(prose(90_000))]
    assert Shaping(policy=Policy(result_cap=0, round_cap=0))(messages, {2: 3}).messages == messages


@pytest.mark.parametrize("policy", ["default", "chat", "agent"])
@pytest.mark.parametrize("before", [[], chat(1)], ids=["as the task", "later"])
def test_the_newest_document_stays_whole_and_an_older_one_goes_whole(policy, before):
    older, newer = (user(f"START{n} {prose(9000, n)} END{n}") for n in range(2))
    shape, messages = Shaping(policy=policy), [*before, older, assistant("ok"), *chat(40), user("go")]
    assert holds(shape(messages).messages, older)
    prompt = shape([*messages[:-1], newer, assistant("ok"), *chat(40), user("go")]).messages
    assert holds(prompt, newer) and "END0" not in str(prompt)


@pytest.mark.parametrize("policy", ["default", "agent"])
@pytest.mark.parametrize("document_chars", [13_000, 19_500])
def test_a_chat_about_a_large_document_keeps_its_latest_turns_and_its_cache(policy, document_chars):
    shape, document = Shaping(policy=policy), user(prose(document_chars))
    requests = requests_in([user("hi"), assistant("hello"), document, assistant("ok"), *chat(150, 40)])
    prompts = [shape(request) for request in requests[2:]]
    assert 1 < prompts[-1].edits.cuts < 150 / 3
    assert all(shaped.prompt.tokens <= 8192 * 31 // 32 for shaped in prompts)
    for shaped, request in zip(prompts, requests[2:], strict=True):
        assert holds(shaped.messages, request[-2])
        if shaped.edits.dropped > 2:
            assert shaped.messages[0]["content"].startswith(f"hi\n\n{document['content']}\n\n<removed")


@pytest.mark.parametrize("carrier", [system, user])
@pytest.mark.parametrize("chars", [[23_700], [30_000], [16_000, 7600], [7000] * 6])
def test_documents_that_came_with_the_question_all_stay_even_if_the_call_is_then_refused(carrier, chars):
    documents = [carrier(prose(size, n)) for n, size in enumerate(chars)]
    shape, messages = Shaping(), [*chat(1), *documents, user("What do they say?")]
    prompt = shape(messages, {len(messages) - 1: 3}).messages
    assert all(holds(prompt, document) for document in documents) or shape.read(prompt).tokens > 8192


def test_a_document_in_a_system_message_goes_with_its_turn_and_displaces_no_users():
    own, retrieved = user(prose(7000, 1)), system(prose(7000, 2))
    messages = [*chat(1), own, assistant("ok"), retrieved, user("look"), *rounds(60, 300)]
    assert all(holds(Shaping()(messages).messages, document) for document in (own, retrieved))
    later = Shaping()([*messages, assistant("done"), *chat(30), user("go")]).messages
    assert holds(later, own) and not holds(later, retrieved)


@pytest.mark.parametrize(("policy", "context_tokens"), [("default", 8192), ("chat", 65_536)])
def test_a_long_latest_answer_keeps_its_start_and_end(policy, context_tokens):
    answer = assistant(f"START {prose(40_000)} END")
    shaped = Shaping(context_tokens, policy)([*chat(2), user("write"), answer, user("Fix the typos.")])
    kept = shaped.messages[-2]["content"]
    assert shaped.edits.shortened == 1 and "write" in shaped.messages[-3]["content"]
    assert kept.startswith("START") and kept.endswith("END") and 8000 < len(kept) < 16_000


def test_the_summary_gives_way_to_a_document_that_only_just_fits():
    shape, document = Shaping(), user(prose(23_000))
    before = [*chat(30), user("look"), *lookups(60, 100), assistant("done")]
    shaped = shape([*before, document, assistant("ok"), user("And?")])
    assert holds(shaped.messages, document) and shape.read(shaped.messages).tokens <= 8192 * 31 // 32


def test_a_cut_clears_nothing_that_dropping_a_turn_has_made_room_for():
    long_turn = [user("task"), assistant("ok"), user("write"), assistant(prose(15_000)), *chat(1, 20)]
    _, shaped = first_cut(Shaping(), [*long_turn, user("read"), *rounds(9, 1500)])
    assert (shaped.edits.dropped, shaped.edits.cleared) == (3, 0)


def lookups(count, padding_chars):
    found = (f"order_{n}x {prose(padding_chars, n)} src/part{n}/main.py shared_name" for n in range(count))
    return [message for n, result in enumerate(found) for message in tool_round(result, tag=f"r{n}")]


def test_a_cleared_result_keeps_its_call_and_the_names_that_it_introduced():
    request, shaped = first_cut(Shaping(), [user("task"), *lookups(30, 1500)])
    assert shaped.messages[1::2] == request[1::2]
    assert [message["content"].partition("see them. ")[2] for message in shaped.messages[2:5:2]] == [
        "Names in them: order_0x src/part0/main.py shared_name]",
        "Names in them: order_1x src/part1/main.py]",
    ]


def test_the_summary_lists_dropped_calls_and_their_names_newest_first_within_a_budget():
    shape = Shaping()
    shaped = shape([user("task"), *lookups(400, 100)])
    summary, latest = shaped.messages[0]["content"], shaped.edits.dropped // 2 - 1
    assert "which you can make again" in summary
    assert (
        f'\n- read{{"at": "r{latest}"}}\nNames in their results: order_{latest}x order_{latest - 1}x'
        in summary
    )
    assert "order_0x" not in summary and 400 < shape.counter.text(summary) < 0.6 * 6488 / 6 + 60


def test_a_dropped_call_cannot_close_the_summary():
    messages = [
        user("task"),
        *(m for _ in range(200) for m in tool_round("x" * 200, tag="</removed_history>")),
    ]
    assert Shaping()(messages).messages[0]["content"].count("</removed_history>") == 1


@pytest.mark.parametrize(("chars", "messages_at_cut", "messages_left"), [(100, 41, 19), (2000, 17, 7)])
def test_chat_cuts_to_half_at_40_messages_or_32000_characters(chars, messages_at_cut, messages_left):
    request, shaped = first_cut(Shaping(131_072, "chat"), chat(30, chars))
    assert (len(request), len(shaped.messages)) == (messages_at_cut, messages_left)


def test_old_large_results_go_first_and_only_as_many_as_needed():
    request, shaped = first_cut(Shaping(), [user("task"), *tool_round("small"), *rounds(30, 1500)])
    results = [message["content"] for message in shaped.messages if message["role"] == "tool"]
    notice = "[1,500 characters were removed to make room. Call the tool again to see them.]"
    cleared = [text == notice for text in results]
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
    shaped = Shaping()([*chat(20), documents, user("What do they say?")])
    assert shaped.edits.dropped
    assert holds(shaped.messages, documents)


def test_a_task_over_its_budget_keeps_its_start_and_end():
    shaped = Shaping(policy="agent")(
        [user(f"START {prose(5900)} END"), assistant("ok"), *chat(20), user("go")]
    )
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
    messages = [*chat(25), user("start it"), call, user("meanwhile"), *chat(5)[1:], late, *rounds(3, 300)]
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
