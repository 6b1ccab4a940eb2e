"""Give a request the form that its conversation began with, and move what changes to the closing note."""

from collections.abc import Sequence
from functools import partial
from math import inf

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from gateway.conversation.outline import running_question
from gateway.prompt.edits import Edits
from gateway.prompt.fingerprint import MARK_BYTES, PromptFingerprint, shared_marks
from gateway.prompt.policy import Policy
from gateway.prompt.repair.lessons import Lessons, Vote
from gateway.prompt.repair.moves import Mover
from gateway.prompt.repair.retention import HistoryText, Retention, retain
from gateway.prompt.repair.scan import PromptShape, Terms
from gateway.prompt.repair.state import RepairState
from gateway.prompt.repair.watch import Succession, Watch
from gateway.prompt.template import TemplateCapabilities
from gateway.prompt.transcript import Reader, Transcript

_NOTHING = RepairState()


class Known(Struct, frozen=True):
    """What a call may go by, beside its own request."""

    at_s: float = 0.0
    previous: PromptFingerprint | None = None
    retention: Retention | None = None
    # What other conversations have taught.
    tool_order: bytes | None = None
    lessons: Lessons = field(default_factory=Lessons)
    template: TemplateCapabilities = TemplateCapabilities()
    # The longest prompt that retained text may make.
    max_tokens: float = inf
    session: str | None = None


class Stable(Struct, frozen=True):
    transcript: Transcript
    meanings: bytes
    argument_orders: list[bytes]
    # The head with its fixed values in their places, by which a change of one is found.
    placed_head: Sequence[Raw]
    state: RepairState | None = None
    retention: Retention | None = None
    retained_tokens: int = 0
    # For the closing note, for the blocks' own note, and for the end of the head.
    note_lines: Sequence[str] = ()
    block_lines: Sequence[str] = ()
    end_lines: Sequence[str] = ()
    edits: Edits = Edits()
    # For the tenant's other conversations with prompts of this shape.
    votes: Sequence[Vote] = ()
    shape: PromptShape = PromptShape()


def as_it_came(transcript: Transcript) -> Stable:
    history = transcript.history
    meanings = b"".join([message.digest[:MARK_BYTES] for message in history])
    orders = [message.argument_order for message in history]
    return Stable(transcript, meanings, orders, transcript.head.raw_messages)


def has_new_tools(transcript: Transcript, previous: PromptFingerprint | None) -> bool:
    tools = transcript.head.tools
    return tools is not None and (previous is None or previous.tool_set != tools.digest)


def stabilise(transcript: Transcript, policy: Policy, known: Known, reader: Reader) -> Stable:
    previous, history, seed = known.previous, transcript.history, transcript.prefix_keys.seed
    before, request = (previous and previous.repairs) or _NOTHING, transcript.prefix_keys.request[:MARK_BYTES]
    goes_on = request != before.request
    step = Succession(known.at_s, goes_on, goes_on and bool(history) and history[-1].role != "tool")
    can_note = any(message.role in ("user", "tool") for message in history)
    mover = Mover(
        partial(reader.scan, seed),
        partial(reader.text_tokens, seed),
        known.lessons,
        transcript.scan.shape,
        step,
        can_note,
    )

    if transcript.head.raw_messages:
        stable, placed_head, state = _with_steady_head(transcript, policy, known, reader, mover)
    elif policy.move_blocks:
        (stable, state), placed_head = _with_steady_opening(transcript, known, reader, mover), ()
    else:
        stable, state, placed_head = transcript, _NOTHING, ()
    stable, question = _with_steady_question(stable, before.question, policy, reader, mover)
    retention, retained = None, Edits()
    if policy.retain_history:
        client, placeholders = HistoryText(stable.raw_history, stable.history), mover.adopted("placeholder")
        retention, votes = retain(
            known.retention, client, known.session, stable.head.tokens, known.max_tokens, placeholders
        )
        mover.votes += votes
        if retention.sent is not client:
            stable, retained = (
                stable.with_history(*retention.sent),
                Edits(retained=retention.retained_messages),
            )
    stable = _with_tool_order(stable, known, reader)
    came = as_it_came(stable)
    raw_history, orders, arguments_reordered = _with_argument_orders(came, previous, reader)
    tools_reordered = stable.head.raw_tools is not transcript.head.raw_tools
    state = replace(state, question=question)
    return Stable(
        replace(stable, raw_history=raw_history),
        came.meanings,
        orders,
        placed_head,
        None if state == _NOTHING else replace(state, request=request),
        retention,
        retention.retained_tokens if retention else 0,
        mover.note_lines,
        mover.block_lines,
        mover.end_lines,
        mover.edits.plus(retained, Edits(int(tools_reordered), arguments_reordered)),
        mover.votes,
        mover.shape,
    )


def _with_steady_head(
    transcript: Transcript, policy: Policy, known: Known, reader: Reader, mover: Mover
) -> tuple[Transcript, Sequence[Raw], RepairState]:
    previous, head, scan = known.previous, transcript.head, transcript.scan
    if not (scan.values or scan.declared or policy.move_blocks or previous is None or previous.repairs):
        return transcript, head.raw_messages, _NOTHING
    before, messages = (previous and previous.repairs) or _NOTHING, head.raw_messages
    terms, tools_chars = Terms(patterns=policy.volatile), head.tools.chars if head.tools else 0
    # A head that is holding still must stay as it is, whatever others have shown since.
    is_new = previous is None or previous.instructions != transcript.instructions_digest
    later_chars = tools_chars + sum([message.chars for message in transcript.history]) if is_new else 0
    blocks = None
    if policy.move_blocks and (is_new or before.blocks):
        has_reversed_number = bool(before.head and before.head.has_reversed_number)
        messages, blocks = mover.blocks(
            messages, scan, before.blocks, has_reversed_number, later_chars, transcript.history
        )
        if messages != head.raw_messages:
            scan = reader.scan(transcript.prefix_keys.seed, messages, terms)
    watch = (
        mover.migrated(scan, previous.stored_clocks) if previous and previous.stored_clocks else before.head
    )
    expected = [mover.adopted("changing"), mover.adopted("differing")] if previous is None else []
    scan = mover.rescanned(messages, scan, terms, watch.moved if watch else {}, before.fixed, *expected)
    watch = mover.watch_head(scan, watch, is_new, later_chars)
    # Most templates write the tools after the first system message, and only a second one follows them.
    fixed = (
        before.fixed
        if previous
        else mover.fixed_values(scan, watch, tools_chars * known.template.takes_notes)
    )
    fixed = {anchor: chars for anchor, chars in fixed.items() if watch and anchor not in watch.moved}
    steady, placed = mover.head(messages, scan, watch, fixed)
    if steady != head.raw_messages:
        transcript = replace(transcript, head=replace(head, raw_messages=steady))
    return transcript, placed, RepairState(head=watch, blocks=blocks, fixed=fixed)


def _with_steady_opening(
    transcript: Transcript, known: Known, reader: Reader, mover: Mover
) -> tuple[Transcript, RepairState]:
    """An app with no system prompt writes its instructions in the first message."""
    previous, opening = known.previous, transcript.opening
    fixed = (previous.repairs or _NOTHING).fixed if previous else {}
    if not opening or (previous and not fixed):
        return transcript, _NOTHING
    scan = reader.scan(transcript.prefix_keys.seed, opening, Terms())
    mover.shape = scan.shape
    scan = mover.rescanned(opening, scan, Terms(), fixed if previous else mover.adopted("differing"))
    fixed = fixed or mover.fixed_values(scan, None, 0)
    steady = mover.opening(opening[0], scan, fixed)
    if steady is not opening[0]:
        transcript = reader.with_messages(transcript, range(1), [steady])
    return transcript, RepairState(fixed=fixed)


def _with_steady_question(
    transcript: Transcript, previous: Watch | None, policy: Policy, reader: Reader, mover: Mover
) -> tuple[Transcript, Watch | None]:
    history = transcript.history
    # A turn of one call leaves nothing behind its question.
    if not history or not (transcript.head.tools or history[-1].role == "tool"):
        return transcript, None
    places = running_question(history)
    messages, later = transcript.raw_history[places.start : places.stop], history[places.stop :]
    later_chars = sum([message.chars for message in later]) if later else None
    steady, watch = mover.question(messages, previous, later_chars, policy.move_blocks)
    return transcript if steady is messages else reader.with_messages(transcript, places, steady), watch


def _with_tool_order(transcript: Transcript, known: Known, reader: Reader) -> Transcript:
    head, seed, previous = transcript.head, transcript.prefix_keys.seed, known.previous
    if head.tools is None or head.raw_tools is None:
        return transcript
    order = previous.tool_order if previous and not has_new_tools(transcript, previous) else known.tool_order
    if order is None or order == head.tools.order:
        return transcript
    raw = reader.tools_in_order(seed, head.raw_tools, order)
    return replace(transcript, head=replace(head, raw_tools=raw, tools=reader.tools(seed, raw)))


def _with_argument_orders(
    came: Stable, previous: PromptFingerprint | None, reader: Reader
) -> tuple[Sequence[Raw], list[bytes], int]:
    """The history, its calls' orders, and how many of them were not the client's."""
    transcript, orders = came.transcript, came.argument_orders
    known = previous.argument_orders[: shared_marks(previous.meanings, came.meanings)] if previous else []
    if known == orders[: len(known)]:
        return transcript.raw_history, orders, 0
    raw_history, seed = list(transcript.raw_history), transcript.prefix_keys.seed
    differing = [index for index, order in enumerate(known) if order != orders[index]]
    for index in differing:
        raw_history[index] = reader.arguments_in_order(seed, raw_history[index], known[index])
    return raw_history, known + orders[len(known) :], len(differing)
