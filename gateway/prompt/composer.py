"""From a stable transcript to the prompt that the engine gets, and the fingerprint that is kept of it."""

from collections.abc import Sequence

from msgspec import Raw, Struct
from xxhash import xxh3_64_digest

from gateway.conversation.outline import latest_reply
from gateway.prompt.capabilities import Form
from gateway.prompt.edits import Edits
from gateway.prompt.effort import spend
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.prompt.fitting import fitted_messages
from gateway.prompt.guards import Trip
from gateway.prompt.note import closing_note, escape_fence, with_note
from gateway.prompt.policy import Policy
from gateway.prompt.repair.inline import place_instructions
from gateway.prompt.repair.stabilise import Stable
from gateway.prompt.template import TemplateCapabilities
from gateway.prompt.tokens import TokenCounter
from gateway.prompt.window.fold import Window
from gateway.prompt.window.shaper import CutTerms, Shaped, Shaper
from gateway.prompt.window.summary import Written
from gateway.protocol.message import Message, Role, role_of, system_message


class Prompt(Struct, frozen=True):
    # The gateway's own count.
    tokens: int
    fingerprint: PromptFingerprint
    # None where the request goes on as it came.
    messages: Sequence[Raw] | None = None
    tools: Raw | None = None
    edits: Edits = Edits()
    trip: Trip | None = None
    head_tokens: int = 0
    capped_tokens: int = 0
    # Of the request, before caps and cuts.
    whole_chars: int = 0
    # What retained messages add.
    retained_tokens: int = 0
    history: Sequence[Message] = ()
    window: Window = Window()

    @property
    def changed_fields(self) -> dict[str, Sequence[Raw] | Raw]:
        fields: dict[str, Sequence[Raw] | Raw | None] = {"messages": self.messages, "tools": self.tools}
        return {name: value for name, value in fields.items() if value is not None}

    def tokens_from(self, position: int) -> int:
        """What the history costs from this position on, with the note."""
        return sum(self.window.sizes[max(position, self.window.start) :]) + self.fingerprint.passing_tokens

    def tokens_before(self, position: int) -> int:
        """At least what stands before the history's message at this position."""
        if position <= self.window.start:
            return self.head_tokens
        return max(0, self.tokens - self.tokens_from(position))


class Composer(Struct, frozen=True):
    shaper: Shaper
    counter: TokenCounter
    template: TemplateCapabilities
    # Empty for a chat client's history, whose form is that client's own affair.
    refused: frozenset[Form] = frozenset()

    def compose(
        self, stable: Stable, policy: Policy, terms: CutTerms, written: Written, trip: Trip | None
    ) -> Prompt:
        transcript = stable.transcript
        shaped = self.shaper.shape(transcript, policy, terms, written)
        messages, history = shaped.messages, transcript.history
        head_messages = len(transcript.head.raw_messages)
        note_lines = [*stable.note_lines, *([trip.note_line] if trip and trip.enforced else [])]
        guarded, escaped_count, inlined = len(note_lines) - len(stable.note_lines), 0, 0

        # From the first call of a policy that may write a note, or the first one would rewrite the history.
        if (note_lines or stable.block_lines or policy.guards == "enforce") and any(
            message.has_fence for message in history
        ):
            spend(sum(map(len, messages)))
            escaped = [escape_fence(raw) for raw in messages[head_messages:]]
            escaped_count = sum(map(Raw.__ne__, escaped, messages[head_messages:]))
            messages = [*messages[:head_messages], *escaped]
        notes = [closing_note(lines) if lines else "" for lines in (stable.block_lines, note_lines)]
        (blocks, note), roles, end = notes, shaped.roles, "\n".join(stable.end_lines)
        spend(len(blocks) + len(note) + len(end))
        later_messages = stable.state.blocks.later_messages if stable.state and stable.state.blocks else 0
        if blocks:
            # A block may hold instructions, so it keeps the system role where it can.
            index = _last_spoken(roles[: len(roles) - later_messages]) or _last_spoken(roles)
            messages, roles = _with_text(messages, roles, index, blocks, self.template.takes_notes)
        if end:
            is_own_message = bool(transcript.head.tools) and self.template.takes_notes
            messages, roles = _with_text(messages, roles, head_messages - 1, end, is_own_message)
        if policy.stabilise or "later_system" in self.refused:
            messages, inlined = place_instructions(messages, roles, self.template)
        if note:
            messages = _noted(messages, note)
        note_tokens = passing_tokens = sum([self.counter.text(each) for each in notes if each])
        if note_tokens:
            passing_tokens += self.counter.overhead.message_tokens + _after_note(history, later_messages)
        messages, fitted = fitted_messages(messages, self.refused)
        edits = stable.edits.plus(
            shaped.edits, Edits(inlined=inlined, escaped=escaped_count, guarded=guarded, fitted=fitted)
        )
        return Prompt(
            tokens=shaped.tokens + note_tokens + self.counter.text(end),
            fingerprint=_fingerprint(stable, policy, shaped, passing_tokens, any(edits)),
            messages=messages if edits.changes_messages or transcript.is_mended else None,
            tools=transcript.head.raw_tools if edits.tools_reordered else None,
            edits=edits,
            trip=trip,
            head_tokens=transcript.head.tokens,
            capped_tokens=shaped.capped_tokens,
            whole_chars=transcript.head.chars
            + sum([message.chars for message in history])
            + sum(map(len, [*stable.note_lines, *stable.block_lines, *stable.end_lines])),
            retained_tokens=stable.retained_tokens,
            history=history,
            window=shaped.window,
        )


def _with_text(
    messages: Sequence[Raw], roles: Sequence[Role], index: int, text: str, is_own_message: bool
) -> tuple[Sequence[Raw], Sequence[Role]]:
    """With the text at the end of this message, or in a system message after it."""
    messages, roles = list(messages), list(roles)
    if is_own_message:
        messages.insert(index + 1, system_message(text))
        roles.insert(index + 1, "system")
    else:
        messages[index] = with_note(messages[index], text)
    return messages, roles


def _last_spoken(roles: Sequence[Role]) -> int:
    return max((index for index, role in enumerate(roles) if role in ("user", "tool")), default=0)


def _noted(messages: Sequence[Raw], note: str) -> list[Raw]:
    noted = list(messages)
    for index in reversed(range(len(noted))):
        if role_of(noted[index]) in ("user", "tool"):
            noted[index] = with_note(noted[index], note)
            break
    return noted


def _after_note(history: Sequence[Message], later_messages: int) -> int:
    tokens = 0
    for count, message in enumerate(reversed(history)):
        if count >= later_messages and message.role in ("user", "tool"):
            break
        tokens += message.tokens
    return tokens


def _fingerprint(
    stable: Stable, policy: Policy, shaped: Shaped, passing_tokens: int, edited: bool
) -> PromptFingerprint:
    transcript, head = stable.transcript, stable.transcript.head
    return PromptFingerprint(
        model=transcript.model,
        parameters=dict(head.parameters),
        rules=policy.digest,
        instructions=transcript.instructions_digest,
        systems=tuple(message.spelling for message in head.messages),
        tool_set=head.tools.digest if head.tools else b"",
        tool_order=head.tools.order if head.tools else b"",
        tools=head.tools.marks if head.tools else (),
        tool_meanings=head.tools.meanings if head.tools else (),
        answered=latest_reply(transcript.history) + 1,
        meanings=stable.meanings,
        spellings=b"".join([message.spelling for message in transcript.history]),
        argument_orders=stable.argument_orders,
        cut=shaped.cut,
        summarised=shaped.summarised,
        written=shaped.written,
        drafts=shaped.drafts,
        passing_tokens=passing_tokens,
        edited=edited,
        repairs=stable.state,
        head_end=xxh3_64_digest("\n".join(stable.end_lines).encode()) if stable.end_lines else b"",
    )
