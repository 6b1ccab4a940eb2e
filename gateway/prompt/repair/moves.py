"""Move what changes out of a prompt's head and its running question."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Raw
from msgspec.structs import replace

from gateway.prompt.edits import Edits
from gateway.prompt.repair.blocks import BlockWatch, watch_blocks, with_note_placed
from gateway.prompt.repair.lessons import PROOF, Lessons, LessonsByAnchor, Topic, Vote, adopted
from gateway.prompt.repair.pointers import Moved, Pointers, detached, with_anchors
from gateway.prompt.repair.scan import PromptShape, Scan, Terms
from gateway.prompt.repair.splice import Replacement, joined_with_effort
from gateway.prompt.repair.state import StoredClocks
from gateway.prompt.repair.values import Value, ValueKind, label_of
from gateway.prompt.repair.watch import Succession, Watch, first_watch, watch_values, worth_moving
from gateway.protocol.message import Message


@dataclass(slots=True)
class Mover:
    """For one call. Its methods add to the notes, the edits and the votes."""

    _scan: Callable[[Sequence[Raw], Terms], Scan]
    _count_tokens: Callable[[str], int]
    _lessons: Lessons
    shape: PromptShape
    _step: Succession
    # Without a user or tool message there is no place for a closing note.
    _can_note: bool
    note_lines: list[str] = field(default_factory=list)
    block_lines: list[str] = field(default_factory=list)
    end_lines: list[str] = field(default_factory=list)
    edits: Edits = field(default_factory=Edits)
    votes: list[Vote] = field(default_factory=list)
    _pointers: Pointers = field(default_factory=Pointers)

    def blocks(
        self,
        messages: Sequence[Raw],
        scan: Scan,
        previous: BlockWatch | None,
        has_reversed_number: bool,
        later_chars: int,
        history: Sequence[Message],
    ) -> tuple[Sequence[Raw], BlockWatch | None]:
        if not self._can_note:
            return messages, None
        joined, known = joined_with_effort(messages), self._known("block")
        blocks = watch_blocks(
            previous, joined.text, scan, self._step, known, later_chars, has_reversed_number, self._pointers
        )
        self.votes += blocks.votes
        self.block_lines += blocks.moved.lines
        self._count(blocks_moved=len(blocks.moved.lines), lines_reordered=blocks.reordered_lines)
        watch = blocks.watch and with_note_placed(
            blocks.watch, previous, self.block_lines, history, self._step, self._count_tokens
        )
        return joined.replaced(blocks.moved.replacements), watch

    def rescanned(
        self, messages: Sequence[Raw], scan: Scan, terms: Terms, *expected: Mapping[int, int]
    ) -> Scan:
        """With the ids that were expected, should they have no digit this time."""
        ids = {anchor: chars for each in expected for anchor, chars in each.items() if chars}
        if not ids or ids.keys() <= {value.anchor for value in scan.values}:
            return scan
        sought = frozenset((label_of(anchor), chars) for anchor, chars in ids.items())
        return self._scan(messages, terms._replace(sought=sought))

    def adopted(self, topic: Topic) -> dict[int, int]:
        return adopted(self._known(topic))

    def watch_head(
        self, scan: Scan, previous: Watch | None, may_adopt: bool, later_chars: int
    ) -> Watch | None:
        if not scan.values:
            return None
        known = self._known("changing") if may_adopt and self._can_note else {}
        if previous is None:
            return first_watch(scan, self._step.at_s, known, later_chars)
        watch, votes = watch_values(previous, scan, self._step, "changing", known, later_chars)
        self.votes += votes
        return watch

    def migrated(self, scan: Scan, stored: StoredClocks) -> Watch:
        anchors, at_s = stored.anchors_in(scan), self._step.at_s
        self.votes += (Vote("changing", anchor, PROOF) for anchor in anchors)
        return Watch(moved=dict.fromkeys(anchors, 0), first_s=at_s, last_s=at_s)

    def fixed_values(self, scan: Scan, watch: Watch | None, later_chars: int) -> dict[int, int]:
        """For a first call: those that go to the end of the head."""
        anchors = self.adopted("differing") if scan.values else {}
        return worth_moving(
            scan, {a: n for a, n in anchors.items() if not watch or a not in watch.moved}, later_chars
        )

    def head(
        self, messages: Sequence[Raw], scan: Scan, watch: Watch | None, fixed: Mapping[int, int]
    ) -> tuple[Sequence[Raw], Sequence[Raw]]:
        """The head with a pointer for each value, and the same with its fixed values in their places."""
        changing = with_anchors(scan, watch.moved) if watch and self._can_note else []
        ending = with_anchors(scan, fixed)
        if not (changing or ending or scan.declared):
            return messages, messages
        joined = joined_with_effort(messages)
        billing = [Replacement(each.start, each.end, "") for each in scan.declared if not each.inner]
        noted = self._pointers.to_note(joined.text, scan, changing) if self._can_note else Moved()
        self._note(noted, changing)
        self._count(billing_removed=len(billing), volatile_moved=len(noted.replacements) - len(changing))
        in_place = joined.replaced([*billing, *noted.replacements])
        if not ending:
            return in_place, in_place
        ended = self._pointers.to_end(joined.text, scan, ending)
        self.end_lines += ended.lines
        self._count(values_moved=len(ending))
        return joined.replaced([*billing, *noted.replacements, *ended.replacements]), in_place

    def opening(self, message: Raw, scan: Scan, fixed: Mapping[int, int]) -> Raw:
        """Where there is no system prompt, the first message's fixed values go to its own end."""
        if not (values := with_anchors(scan, fixed)):
            return message
        joined = joined_with_effort([message])
        ended, chars = self._pointers.to_end(joined.text, scan, values), len(joined.text)
        self._count(values_moved=len(values))
        end = Replacement(chars, chars, "\n\n" + "\n".join(ended.lines))
        return joined.replaced([*ended.replacements, end])[0]

    def question(
        self, messages: Sequence[Raw], previous: Watch | None, later_chars: int | None, may_detach: bool
    ) -> tuple[Sequence[Raw], Watch | None]:
        """`later_chars` is None on a turn's first call. A value moves once it has changed in its turn."""
        terms = Terms(is_head=False)
        scan = self._scan(messages, terms)
        if previous is None or later_chars is None:
            watch = replace(previous or Watch(), readings=scan.readings, moved={}, last_s=self._step.at_s)
            return messages, watch if scan.values or watch.runs else None
        scan = self.rescanned(messages, scan, terms, previous.moved)
        known = self._known("question") if scan.readings != previous.readings else {}
        step = self._step._replace(opens_turn=False)
        watch, votes = watch_values(previous, scan, step, "question", known, later_chars)
        self.votes += votes
        if not (values := with_anchors(scan, watch.moved)):
            return messages, watch
        joined = joined_with_effort(messages)
        moved = (may_detach and detached(joined, values)) or self._pointers.to_note(joined.text, scan, values)
        self._note(moved, values)
        return joined.replaced(moved.replacements), watch

    def _known(self, topic: Topic) -> LessonsByAnchor:
        return self._lessons.about(topic, self.shape)

    def _note(self, moved: Moved, values: Sequence[Value]) -> None:
        self.note_lines += moved.lines
        clocks = sum(value.reading.kind is ValueKind.TIME for value in values)
        self._count(clocks_moved=clocks, values_moved=len(values) - clocks)

    def _count(self, **counts: int) -> None:
        self.edits = self.edits.plus(Edits(**counts))
