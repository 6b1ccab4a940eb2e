"""A call's token counts: the engine's where it gave them, else an estimate."""

from typing import NamedTuple

from gateway.prompt.tokens import TokenCounter
from gateway.protocol.message import parse_message
from gateway.protocol.reply import Reply


class Counts(NamedTuple):
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False


def counts_of(reply: Reply, input_tokens: int, expected_cached_tokens: int, counter: TokenCounter) -> Counts:
    """`input_tokens` is the engine's count, or failing that the gateway's."""
    cached_tokens, output_tokens = reply.cached_tokens, reply.output_tokens
    # An engine that finishes a call without naming cached tokens does not report them, or had none.
    if cached_tokens is None and reply.input_tokens is not None and reply.finish_reason:
        cached_tokens = 0
    estimated = None in (reply.input_tokens, cached_tokens, output_tokens)
    if output_tokens is None:
        said = [parse_message(message) for message in reply.messages()]
        pieces = [
            text for m in said for text in (m.text, m.thought, *(c.function.spelled() for c in m.calls))
        ]
        output_tokens = sum(map(counter.text, pieces))
    return Counts(
        input_tokens,
        expected_cached_tokens if cached_tokens is None else cached_tokens,
        reply.cache_write_tokens or 0,
        output_tokens,
        estimated,
    )
