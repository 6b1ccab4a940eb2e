"""Find a chat template's capabilities, by having a replica tokenize small prompts."""

from contextlib import suppress

from gateway.prompt.template import Rewrites, TemplateCapabilities
from gateway.upstream.replicas.rendering import Messages, NotRendered, Renderer, said, tool, tool_round

# The system text is longer, or it could share one token with a text that it is moved next to.
_SYSTEM, _USER, _ANSWER = said("system", "Answer in few words."), said("user"), said("assistant")
_NEXT_TURN = [_ANSWER, _USER]
# The fullest first. Some templates take no tool message, and some no system message at all.
_OPENINGS = ([_SYSTEM, _USER, *tool_round()], [_SYSTEM, _USER], [_USER])


async def probe_template(renderer: Renderer) -> TemplateCapabilities:
    """The defaults if the replica renders nothing. Raises `httpx.RequestError` if it is away."""
    for opening in _OPENINGS:
        with suppress(NotRendered):
            await renderer.ids(opening + _NEXT_TURN)
            return TemplateCapabilities(
                system_in_place=await _in_place(renderer, opening, said("system")),
                developer_in_place=await _in_place(renderer, opening, said("developer")),
                rewrites=await _rewrites(renderer, opening[:2]),
                is_probed=True,
            )
    return TemplateCapabilities()


async def _in_place(renderer: Renderer, opening: Messages, instruction: dict[str, str]) -> bool:
    # Wherever clients put one: before an answer, after an answer, and last.
    messages = [*opening, instruction, _ANSWER, instruction, _USER, instruction]
    try:
        places = [await renderer.place(messages, index) for index in (-5, -4, -3, -2, -1)]
    except NotRendered:
        return False
    return places == sorted(place for place in places if place is not None)


async def _rewrites(renderer: Renderer, question: Messages) -> Rewrites | None:
    turns: dict[Rewrites, Messages] = {
        "question": question,
        "tool_loop": question + tool_round(),
        "reasoning": question + tool_round(reasoning="a"),
    }
    for rewrites, turn in turns.items():
        with suppress(NotRendered):
            if not await renderer.keeps(turn, _NEXT_TURN, tools=[tool()]):
                return rewrites
    return None
