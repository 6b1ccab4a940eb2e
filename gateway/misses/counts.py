"""A call's token counts: the engine's where it gave them, else an estimate."""

from typing import NamedTuple

from gateway.prompt.tokens import TokenCounter
from gateway.protocol.chat import Json
from gateway.protocol.message import parse_message
from gateway.protocol.reply import Reply


class Counts(NamedTuple):
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False


def max_count(prompt_tokens: int, counter: TokenCounter) -> int:
    """No choice has more input or output. The margin is for a context that is assumed or set too low."""
    return 2 * max(prompt_tokens, counter.context_tokens)


def usage_of(reply: Reply, prompt_tokens: int, counter: TokenCounter) -> Json:
    """For the client, in the place of usage that the engine got wrong or never sent."""
    counts = counts_of(reply, reply.input_tokens or prompt_tokens, 0, counter)
    cache = {"cached_tokens": counts.cached_tokens, "cache_write_tokens": counts.cache_write_tokens}
    return {
        "prompt_tokens": counts.input_tokens,
        "completion_tokens": counts.output_tokens,
        "total_tokens": counts.input_tokens + counts.output_tokens,
        **({} if reply.cached_tokens is None else {"prompt_tokens_details": cache}),
    }


def counts_of(reply: Reply, input_tokens: int, expected_cached_tokens: int, counter: TokenCounter) -> Counts:
    """`input_tokens` is the engine's count, or failing that the gateway's."""
    cached_tokens, output_tokens = reply.cached_tokens, reply.output_tokens
    # An engine that finishes a call without naming cached tokens does not report them, or had none.
    if cached_tokens is None and output_tokens is not None and reply.finish_reason and not reply.has_broken:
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
