"""Answers as long as the recorded ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from bench.workloads.model import Call, Message, Workload, text_of

SHORT, RECORDED = LENGTHS = ("short", "recorded")


def with_recorded_lengths(workload: Workload, count_tokens: Callable[[str], int]) -> Workload:
    """A call that was never answered keeps its length."""

    def calls(number: int) -> Iterator[Call]:
        for call in workload.calls(number):
            yield (
                call._replace(output_tokens=max(1, count_tokens(_written(call.reply))))
                if call.reply
                else call
            )

    return replace(workload, name=f"{workload.name}, recorded reply lengths", calls=calls)


def _written(reply: Message) -> str:
    functions = (call["function"] for call in reply.get("tool_calls") or ())
    return "\n".join(
        [text_of(reply), *(f"{each.get('name')} {each['arguments']}" for each in functions)]
    ).strip()
