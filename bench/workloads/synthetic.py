"""Made-up agents and chats of exact sizes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from bench.workloads.model import TOOLS, Call, Message, Workload, lookup_round, text_message
from bench.workloads.sizes import Sizes
from bench.workloads.source import Source
from gateway.ledger.reports.table import counted

# The tokens of each result of each round. The call after a turn's last round gets the answer.
Turn = Sequence[Sequence[int]]

_SHORT_SYSTEM_TOKENS = 40


def agent(source: Source) -> list[Workload]:
    sizes = source.sizes.for_agent(source.context_tokens, source.sizes.rounds - 1)
    turn = [[sizes.result_tokens]] * (sizes.rounds - 1)
    return [
        Workload(
            "Agent turn", f"{_sized(sizes)}, {counted(sizes.rounds, 'round')}", _agents(source, sizes, [turn])
        )
    ]


def lookups(source: Source) -> list[Workload]:
    sizes = source.sizes.for_agent(source.context_tokens, 3)
    turns = {"in one round": [[sizes.result_tokens] * 3], "in three rounds": [[sizes.result_tokens]] * 3}
    return [
        Workload(f"Three lookups {how}", _sized(sizes), _agents(source, sizes, [turn]))
        for how, turn in turns.items()
    ]


def big_result(source: Source) -> list[Workload]:
    results = max(2, source.sizes.rounds - 1)
    sizes = source.sizes.for_agent(source.context_tokens, results, big=True)
    description = f"{_sized(sizes)} but for one of {sizes.big_result_tokens:,}, {results + 1} rounds"

    def at(place: int) -> Workload:
        turn = [
            [sizes.big_result_tokens if n == place else sizes.result_tokens] for n in range(1, results + 1)
        ]
        return Workload(f"Big result in round {place}", description, _agents(source, sizes, [turn]))

    return [at(1), at(results)]


def fleet(source: Source) -> list[Workload]:
    rounds = max(1, source.sizes.rounds // 2)
    sizes = source.sizes.for_agent(source.context_tokens, 2 * rounds - 1)
    description = (
        f"{_sized(sizes)}, two turns of {counted(rounds, 'round')} each; "
        f"tools take about {sizes.tool_time_s:g} s and users {sizes.think_time_s:g} s"
    )
    turn = [[sizes.result_tokens]] * (rounds - 1)
    return [Workload("Agent fleet", description, _agents(source, sizes, [turn, turn]), size=None)]


def outgrowing(source: Source, agents: int, total_tokens: int) -> Workload:
    """Agents that share next to nothing, and end at `total_tokens` in all. A short context takes more."""
    rounds, last_tokens = source.sizes.rounds, total_tokens // agents
    wanted = replace(
        source.sizes, fixed_tokens=last_tokens // 4, result_tokens=last_tokens * 3 // 4 // (rounds - 1)
    )
    sizes = wanted.for_agent(source.context_tokens, rounds - 1)
    agents = round(total_tokens / (sizes.fixed_tokens + (rounds - 1) * sizes.result_tokens))
    description = (
        f"a task of {sizes.fixed_tokens:,} tokens, results of {sizes.result_tokens:,} and {rounds} rounds, "
        f"with tools that take about {sizes.tool_time_s:g} s"
    )
    turn = [[sizes.result_tokens]] * (rounds - 1)
    calls = _agents(source, sizes, [turn], max(1, sizes.fixed_tokens - _SHORT_SYSTEM_TOKENS))
    return Workload("Agents that outgrow the cache", description, calls, size=agents)


def chats(source: Source) -> list[Workload]:
    return [_chat(source, turns) for turns in source.sizes.chat_turns]


def _sized(sizes: Sizes) -> str:
    return f"{sizes.fixed_tokens:,} fixed tokens, results of {sizes.result_tokens:,}"


def _agents(
    source: Source, sizes: Sizes, turns: Sequence[Turn], question_tokens: int = 0
) -> Callable[[int], Iterator[Call]]:
    """All have one system prompt: the fixed tokens, less a question that is by default a fiftieth of them."""
    question_tokens = question_tokens or sizes.fixed_tokens // 50
    system = text_message("system", source.filler("system").text(sizes.fixed_tokens - question_tokens))

    def calls(number: int) -> Iterator[Call]:
        filler, rng, messages = source.filler("agent", number), source.random("pauses", number), [system]
        for turn in turns:
            pause_s = sizes.pause_s(False, rng) if len(messages) > 1 else 0.0
            messages.append(text_message("user", filler.text(question_tokens)))
            for results_tokens in turn:
                yield Call(messages.copy(), TOOLS, sizes.output_tokens, pause_s, ends_turn=False)
                messages += lookup_round([filler.text(tokens) for tokens in results_tokens], len(messages))
                pause_s = sizes.pause_s(True, rng)
            yield Call(messages.copy(), TOOLS, sizes.output_tokens, pause_s)
            messages.append(text_message("assistant", filler.text(sizes.output_tokens)))

    return calls


def _chat(source: Source, turns: int) -> Workload:
    sizes = source.sizes.for_chat(source.context_tokens, turns)
    question_tokens = sizes.chat_turn_tokens // 2

    def calls(number: int) -> Iterator[Call]:
        filler = source.filler("chat", number)
        messages: list[Message] = [text_message("system", "Answer each question in turn.")]
        for turn in range(turns):
            messages.append(text_message("user", filler.text(question_tokens)))
            yield Call(messages.copy(), (), sizes.output_tokens, sizes.think_time_s if turn else 0.0)
            messages.append(text_message("assistant", filler.text(sizes.chat_turn_tokens - question_tokens)))

    description = f"{sizes.chat_turn_tokens:,} tokens a turn, windows of {sizes.chat_window} turns"
    return Workload(f"Chat of {turns} turns", description, calls, window=sizes.chat_window, policy="chat")


BUILT_IN: dict[str, Callable[[Source], list[Workload]]] = {
    "agent": agent,
    "lookups": lookups,
    "big-result": big_result,
    "chat": chats,
    "fleet": fleet,
}
