import tracemalloc

import pytest

from gateway.conversation.prefix_keys import PrefixKeys, TextBlocks, TextEnds, link, seed_for
from gateway.conversation.tree import ConversationTree
from tests.support.messages import assistant, prose, system, tool_round, user
from tests.support.shaping import Shaping


class Traffic:
    def __init__(self):
        self.tree, self.read, self.now_s = ConversationTree(2**20), Shaping().read, 0

    def call(self, messages, reply=None, session=None, seed=b"seed"):
        prefix_keys = self.read(messages, seed).prefix_keys
        call_node = self.tree.identify(prefix_keys, session, self.now_s)
        if reply:
            self.tree.add_reply(prefix_keys, call_node, self.read([assistant(reply)]).history[0].digest)
        return call_node.conversation

    def hold(self, turns, name, **options):
        """Hold a chat. Returns its conversation and its messages."""
        messages, conversations = [system("shared")], set()
        for turn in range(turns):
            messages.append(user(f"{name} asks {turn}"))
            conversations.add(self.call(messages, f"{name} hears {turn}", **options))
            messages.append(assistant(f"{name} hears {turn}"))
        (conversation,) = conversations
        return conversation, messages


@pytest.fixture
def traffic():
    return Traffic()


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda m: [*m, user("next")], id="extended"),
        pytest.param(lambda m: m[:-1], id="regenerated"),
        pytest.param(lambda m: [*m[:3], user("other second question")], id="question edited"),
        pytest.param(lambda m: [*m[:-1], assistant("edited"), user("next")], id="answer edited"),
        pytest.param(lambda m: [system("new rules"), *m[1:], user("next")], id="system prompt changed"),
        pytest.param(lambda m: [m[0], user("new start"), *m[2:], user("next")], id="start edited"),
        pytest.param(lambda m: [m[0], *m[-2:], user("next")], id="start trimmed"),
        pytest.param(lambda m: [m[0], *m[-4:-1], assistant("edited"), user("next")], id="trimmed and edited"),
    ],
)
def test_a_conversation_is_recognised(traffic, change):
    conversation, messages = traffic.hold(4, "one")
    traffic.hold(4, "other")
    assert traffic.call(change(messages)) == conversation


@pytest.mark.parametrize(
    "request_of",
    [
        pytest.param(lambda n: [system("shared"), user(f"question {n}")], id="system prompt"),
        pytest.param(lambda n: [user("hi")], id="opening"),
        pytest.param(lambda n: [user(f"task {n}"), *tool_round("same", tag="same")], id="tool-call id"),
        pytest.param(
            lambda n: [user("1"), assistant("a"), user("2"), assistant("b"), user(f"q{n}")], id="examples"
        ),
    ],
)
def test_what_strangers_share_identifies_nothing(traffic, request_of):
    assert len({traffic.call(request_of(n), "Hello!") for n in range(5)}) == 5


def test_conversations_that_open_alike_are_told_apart_by_their_replies(traffic):
    opened = {reply: traffic.call([user("hi")], reply) for reply in ("Hello!", "Hey!", "Yes?")}
    for reply in reversed(opened):
        assert traffic.call([user("hi"), assistant(reply), user("more")]) == opened[reply]


def test_identical_conversations_each_continue_their_own(traffic):
    opened = [traffic.call([user("hi")], "Hello!") for _ in range(3)]
    assert [traffic.call([user("hi"), assistant("Hello!"), user("more")]) for _ in range(3)] == opened


def test_an_abandoned_opening_is_not_continued(traffic):
    traffic.call([user("hi")], "Hello!")
    traffic.now_s += 3600
    opened = traffic.call([user("hi")], "Hello!")
    assert traffic.call([user("hi"), assistant("Hello!"), user("more")]) == opened


def test_a_session_id_tells_identical_conversations_apart(traffic):
    opened = {session: traffic.call([user("hi")], "Hello!", session) for session in "abc"}
    for session in "cab":
        assert (
            traffic.call([user("hi"), assistant("Hello!"), user("more")], session=session) == opened[session]
        )


def test_a_side_request_under_the_same_session_leaves_the_conversation_alone(traffic):
    conversation, _ = traffic.hold(2, "one", session="s")
    assert traffic.call([user("Write a title")], "A title", "s") != conversation
    examples = [system("You write tags."), user("Cats"), assistant("#pets"), user("Tag this")]
    assert traffic.call(examples, "#chat", "s") != conversation
    compacted = [system("shared"), user("compacted"), assistant("noted"), user("next")]
    assert traffic.call(compacted, session="s") == conversation


def test_identical_histories_under_other_heads_each_continue_their_own(traffic):
    opened = {rules: traffic.call([system(rules), user("hi")], "Hello!") for rules in "abc"}
    for rules in "cab":
        assert traffic.call([system(rules), user("hi"), assistant("Hello!"), user("more")]) == opened[rules]


@pytest.mark.parametrize("other", [(b"key", "b"), (b"other key", "a")])
def test_nothing_is_shared_across_tenants_or_secrets(traffic, other):
    conversation, messages = traffic.hold(2, "one", seed=seed_for(b"key", "a"))
    assert traffic.call([*messages, user("next")], seed=seed_for(*other)) != conversation


@pytest.mark.parametrize("shared_bytes", [5, 1023, 1024, 5000])
def test_a_raw_prompt_continues_the_one_that_it_starts_with(shared_bytes):
    tree, ends, shared = ConversationTree(2**20), TextEnds(2**20), prose(shared_bytes)

    def call(prompt):
        blocks = TextBlocks(b"seed", "model", prompt.encode())
        return tree.identify(blocks.prefix_keys(ends.exchange(blocks.keys, blocks.end)), None, 0).conversation

    one, other = call(shared + "1"), call(shared + "2")
    assert one != other
    assert call(shared + "2" + "x" * 3000) == other
    assert call(shared + "1 more") == one


def test_the_tree_stays_within_its_bytes():
    tracemalloc.start()
    tree = ConversationTree(2**20)
    for number in range(20_000):
        prefix_keys = PrefixKeys(
            b"seed",
            link(b"", b"%d" % (number % 7000)),
            link(b"head", b"%d" % number),
            link(b"family", b"%d" % number),
        )
        tree.add_reply(
            prefix_keys, tree.identify(prefix_keys, f"{number:0128}", float(number)), b"%d" % number
        )
    used_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**18 < used_bytes <= 2**20
