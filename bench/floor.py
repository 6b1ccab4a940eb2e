"""The floor: what one cache that never evicts would prefill for some conversations, from a tidy client."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import httpx
import msgspec

from bench.errors import BenchError
from bench.workloads.model import Call
from gateway.upstream.replicas.ranks import split_rank

Tokenize = Callable[[Call], Sequence[int]]


def block_hashes(ids: Sequence[int], block_tokens: int, salt: str | None = None) -> list[int]:
    """One for each full block, which stands for that block and all before it."""
    key = hash(salt)
    return [key := hash((key, block)) for block in zip(*[iter(ids)] * block_tokens, strict=False)]


class EndlessCache:
    """As in vLLM, only whole blocks are cached, and a prompt's last token is always computed."""

    def __init__(self, block_tokens: int) -> None:
        self.block_tokens, self._held = block_tokens, set[int]()

    def prefill_blocks(self, blocks: Sequence[int], prompt_tokens: int) -> int:
        """Store a prompt's blocks, with any of its answer's, and give the tokens that had to be computed."""
        usable = blocks[: (prompt_tokens - 1) // self.block_tokens]
        hits = len(list(takewhile(self._held.__contains__, usable)))
        self._held.update(blocks[hits:])
        return prompt_tokens - hits * self.block_tokens

    def prefill(self, ids: Sequence[int], salt: str | None = None) -> int:
        return self.prefill_blocks(block_hashes(ids, self.block_tokens, salt), len(ids))


def floor_tokens(calls: Iterable[Call], tokenize: Tokenize, block_tokens: int) -> int:
    """The calls may have a fault: the floor is of what a tidy client would have sent in their place."""
    cache = EndlessCache(block_tokens)
    return sum(cache.prefill(tokenize(call.tidy)) for call in calls)


class _Tokenized(msgspec.Struct):
    tokens: list[int]


def engine_tokenizer(http: httpx.Client, url: str, body: Callable[[Call], Mapping[str, Any]]) -> Tokenize:
    """By a vLLM engine's own chat template. `body` makes a call's chat request."""
    path = f"{split_rank(url)[0]}/tokenize"

    def tokenize(call: Call) -> list[int]:
        fields = {name: value for name, value in body(call).items() if name in ("model", "messages", "tools")}
        try:
            reply = http.post(
                path, content=msgspec.json.encode(fields), headers={"content-type": "application/json"}
            )
            return msgspec.json.decode(reply.raise_for_status().content, type=_Tokenized).tokens
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise BenchError(
                f"{path} did not count a request's tokens, so there is no floor: {error}"
            ) from None

    return tokenize
