"""Recorded conversations, made into calls by the gateway's own prompt code and tree."""

import random
from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from itertools import count

from msgspec import Raw, json

from bench.errors import BenchError
from bench.records import Record
from bench.simulate.script import Call, Script, shared_blocks
from bench.workloads.recorded import conversations_in, distinct_calls
from gateway.config.settings import Settings
from gateway.conversation.prefix_keys import link
from gateway.conversation.tree import ConversationTree
from gateway.prompt.composer import Composer, Prompt
from gateway.prompt.policy import Policy
from gateway.prompt.repair.stabilise import Known, stabilise
from gateway.prompt.tokens import ESTIMATE, Overhead, TokenCounter
from gateway.prompt.transcript import Inputs, Transcript
from gateway.prompt.window.shaper import CutTerms
from gateway.prompt.window.summary import Written
from gateway.protocol.message import BadMessage, Message, parse_message
from gateway.upstream.model import ModelFacts, ServedModel

# A transcript has no times.
_TOOL_PAUSES_S, _USER_PAUSES_S = (0.2, 0.8), (5.0, 30.0)
_SEED = bytes(16)


def read_conversations(records: Iterable[Record], context_tokens: int, block_tokens: int) -> list[Script]:
    player, scripts = _Player(context_tokens, block_tokens), []
    for branches in conversations_in(records):
        try:
            scripts.append(player.script(branches))
        except BadMessage as error:
            raise BenchError(f"{branches[0].place}: {error}") from None
    return scripts


class _Player:
    def __init__(self, context_tokens: int, block_tokens: int) -> None:
        self._settings, self._block_tokens = Settings.model_construct(), block_tokens
        counter = TokenCounter(ESTIMATE, Overhead(), context_tokens)
        self._model = ServedModel(ModelFacts("", context_tokens, ""), counter, self._settings)
        self._composer = Composer(self._model.shaper, counter, self._model.template)
        self._message = cache(lambda raw: counter.message(parse_message(Raw(raw))))
        self._numbers: defaultdict[Hashable, int] = defaultdict(count().__next__)
        self._random = random.Random(0)

    def script(self, branches: Sequence[Record]) -> Script:
        """A call that has no answer is left out, since its length is not known."""
        script, branch = Script(), None
        tree, indexes, fingerprint = (
            ConversationTree(self._settings.tree_bytes),
            dict[str | None, int](),
            None,
        )
        for recording, end in distinct_calls(branches):
            if recording is not branch:
                branch, messages = recording, [Raw(json.encode(message)) for message in recording.messages]
                tools = Raw(json.encode(recording.tools)) if recording.tools else None
            if end == len(messages):
                continue
            reply = self._read(messages[: end + 1], tools).history[-1]
            transcript = self._read(messages[:end], tools)
            call_node = tree.identify(transcript.prefix_keys, None, 0.0)
            tree.add_reply(transcript.prefix_keys, call_node, reply.digest)
            stable = stabilise(transcript, Policy(), Known(previous=fingerprint), self._model.reader)
            prompt = self._composer.compose(stable, Policy(), CutTerms(), Written(), None)
            call = self._call(prompt, transcript, prompt.messages or messages[:end], reply)
            if script:
                pauses_s = _TOOL_PAUSES_S if script[-1].calls_tool else _USER_PAUSES_S
                call = call._replace(pause_s=self._random.uniform(*pauses_s))
            if (parent := indexes.get(call_node.parent)) is not None:
                shared_tokens = shared_blocks(script[parent].blocks, call.blocks) * self._block_tokens
                call = call._replace(
                    parent=parent, warm_tokens=min(shared_tokens, script[parent].prompt_tokens)
                )
            indexes[call_node.id], fingerprint = len(script), prompt.fingerprint
            script.append(call)
        return script

    def _read(self, messages: Sequence[Raw], tools: Raw | None) -> Transcript:
        return self._model.reader.read(_SEED, Inputs("", messages, tools, {}))

    def _call(self, prompt: Prompt, transcript: Transcript, sent: Sequence[Raw], reply: Message) -> Call:
        key, tokens, blocks = prompt.fingerprint.tool_set, transcript.head.other_tokens, array("q")
        for message in (self._message(bytes(raw)) for raw in sent):
            key, tokens = link(key, message.spelling), tokens + message.tokens
            blocks.extend([self._numbers[key, n] for n in range(len(blocks), tokens // self._block_tokens)])
        return Call(
            blocks,
            tokens,
            reply.tokens,
            pause_s=0.0,
            calls_tool=bool(reply.call_ids),
            head=transcript.prefix_keys.family,
            head_tokens=prompt.head_tokens,
            removed_tokens=max(0, prompt.edits.tokens_removed),
        )
