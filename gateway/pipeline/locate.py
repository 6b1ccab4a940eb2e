"""Name places in one call's request, in the terms of the API that its client used."""

from dataclasses import dataclass

from gateway.conversation.outline import first_orphan
from gateway.misses.changes import Change
from gateway.misses.comparison import Comparison
from gateway.misses.places import Texts, place_of
from gateway.pipeline.shape import PromptBuilder
from gateway.pipeline.translate.translator import Translator
from gateway.protocol.places import Place


@dataclass(slots=True)
class Locator:
    _builder: PromptBuilder
    _previous_texts: Texts | None
    _translator: Translator | None
    # The header and the ledger ask for the same one.
    _latest: tuple[Change, Place] | None = None

    def place(self, change: Change) -> Place:
        if not self._latest or self._latest[0] != change:
            difference, texts = self._builder.difference, self._builder.texts
            place = difference.place if difference else place_of(change, self._previous_texts, texts)
            self._latest = change, self._own(place)
        return self._latest[1]

    def orphaned_result(self, comparison: Comparison | None) -> str | None:
        """A history that has only grown is not searched again."""
        builder = self._builder
        if (comparison and not comparison.change) or (index := first_orphan(builder.prompt.history)) is None:
            return None
        return self._own(place_of(Change("client_window", 0, "history", index), None, builder.texts)).name

    def _own(self, place: Place) -> Place:
        place = self._builder.call.request.left_out.restore(place)
        return self._translator.own_place(place) if self._translator else place
