"""The one step in which every call ends."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from gateway.ledger.entry import Entry
from gateway.ledger.write.ledger import Ledger
from gateway.pipeline.accounts import Accountant
from gateway.pipeline.background.summaries import SummaryWriter
from gateway.pipeline.background.warming import Warmer
from gateway.pipeline.call import Call
from gateway.pipeline.shape import ChatPromptBuilder

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Recorder:
    write: Callable[[Entry], None]
    accountant: Accountant
    summaries: SummaryWriter
    warmer: Warmer
    # None unless the operator has turned transcripts on.
    transcriber: Ledger | None

    def record(self, entry: Entry, call: Call | None) -> list[Entry]:
        """Gives the rows, and never raises. `call` is None for a request that was refused unread."""
        rows = None
        try:
            rows = self.accountant.close(call) if call else None
            if call and isinstance(call.builder, ChatPromptBuilder):
                self._follow_up(call, call.builder)
        except Exception:
            log.exception("a call was not wholly recorded")
        if not rows:
            self.write(entry)
        return rows or [entry]

    def _follow_up(self, call: Call, builder: ChatPromptBuilder) -> None:
        if self.transcriber:
            messages, head = call.as_sent.messages, len(builder.texts.written_head)
            fields = {name: raw for name, raw in call.as_sent.fields.items() if name != "messages"}
            self.transcriber.transcribe(call.entry, messages[:head], fields, messages[head:], call.replies())
        if call.entry.outcome == "ok":
            summary = self.summaries.after(call, builder)
            if not call.model.is_hosted:
                self.warmer.after(call, builder, summary)
