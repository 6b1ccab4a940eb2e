"""Give a request the form that its conversation began with, and move what changes to the closing note."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from gateway.prompt.edits import Edits
from gateway.prompt.fingerprint import MARK_BYTES, PromptFingerprint, shared_marks
from gateway.prompt.repair.clocks import ClockWatch, watch_clocks
from gateway.prompt.repair.instructions import steady
from gateway.prompt.transcript import Head, Reader, Transcript


class Shared(Struct, frozen=True):
    """What conversations with the same head have taught. None where this call may not adopt it."""

    tool_order: bytes | None = None
    clocks: frozenset[bytes] | None = None


class Stable(Struct, frozen=True):
    transcript: Transcript
    meanings: bytes
    argument_orders: list[bytes]
    watch: ClockWatch | None = None
    note_lines: Sequence[str] = ()
    edits: Edits = Edits()


def as_it_came(transcript: Transcript) -> Stable:
    history = transcript.history
    meanings = b"".join([message.digest[:MARK_BYTES] for message in history])
    return Stable(transcript, meanings, [message.argument_order for message in history])


def has_new_tools(transcript: Transcript, previous: PromptFingerprint | None) -> bool:
    tools = transcript.head.tools
    return tools is not None and (previous is None or previous.tool_set != tools.digest)


def has_new_stamps(transcript: Transcript, previous: PromptFingerprint | None) -> bool:
    """Only then may others' clocks be adopted: a head that is holding still must stay as it is."""
    is_new = previous is None or previous.instructions != transcript.instructions_digest
    return transcript.instructions.has_stamps and is_new


def stabilise(
    transcript: Transcript, previous: PromptFingerprint | None, shared: Shared, reader: Reader, now_s: float
) -> Stable:
    came = as_it_came(transcript)
    watch = _watch(transcript, previous, shared, now_s)
    can_note = any(message.role in ("user", "tool") for message in transcript.history)
    steadied = steady(transcript.instructions, watch.clocks if watch else (), can_note)
    head = _with_tool_order(transcript, previous, shared, reader)
    tools_reordered = head is not transcript.head
    if steadied.raw_head is not None:
        head = replace(head, raw_messages=steadied.raw_head)

    raw_history, orders, arguments_reordered = list(transcript.raw_history), came.argument_orders, 0
    if previous:
        known = previous.argument_orders[: shared_marks(previous.meanings, came.meanings)]
        for index, order in enumerate(known if known != orders[: len(known)] else ()):
            if order != orders[index]:
                raw_history[index] = reader.arguments_in_order(
                    transcript.prefix_keys.seed, raw_history[index], order
                )
                arguments_reordered += 1
        orders = known + orders[len(known) :]
    edits = Edits(
        tools_reordered=int(tools_reordered),
        arguments_reordered=arguments_reordered,
        clocks_moved=steadied.clocks,
        volatile_moved=steadied.volatile,
        billing_removed=steadied.billing,
    )
    stable = replace(transcript, head=head, raw_history=raw_history)
    return Stable(stable, came.meanings, orders, watch, steadied.note_lines, edits)


def _watch(
    transcript: Transcript, previous: PromptFingerprint | None, shared: Shared, now_s: float
) -> ClockWatch | None:
    if not transcript.instructions.has_stamps:
        return None
    watch = previous.watch if previous else None
    return watch_clocks(watch, transcript.instructions, now_s, shared.clocks or ())


def _with_tool_order(
    transcript: Transcript, previous: PromptFingerprint | None, shared: Shared, reader: Reader
) -> Head:
    head, seed = transcript.head, transcript.prefix_keys.seed
    if head.tools is None or head.raw_tools is None:
        return head
    order = previous.tool_order if previous and not has_new_tools(transcript, previous) else shared.tool_order
    if order is None or order == head.tools.order:
        return head
    raw = reader.tools_in_order(seed, head.raw_tools, order)
    return replace(head, raw_tools=raw, tools=reader.tools(seed, raw))
