"""A model as the gateway serves it."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gateway.config.settings import Settings
from gateway.prompt.capabilities import Capabilities
from gateway.prompt.template import TemplateCapabilities
from gateway.prompt.tokens import TokenCounter
from gateway.prompt.transcript import Reader
from gateway.prompt.window.shaper import Shaper
from gateway.protocol.model_tasks import ANY_TASK
from gateway.upstream.replicas.health import ModelCard

# For a server that does not say. It decides how deep cuts go, and the server's refusal when they begin.
ASSUMED_CONTEXT_TOKENS = 131_072


class ModelFacts(NamedTuple):
    tokenizer_source: str
    context_tokens: int
    # Its name, or for an adapter that of the model under it. Two names may differ in their template.
    base: str
    is_context_assumed: bool = False


def model_facts(name: str, listings: Sequence[Mapping[str, ModelCard]], settings: Settings) -> ModelFacts:
    """One answer for all the replicas that list a model, so that no cut depends on where a call goes."""
    cards = _base_cards(name, listings)
    contexts = [tokens for tokens in (*context_lengths(name, listings), settings.context_tokens) if tokens]
    source = settings.tokenizer or min(card.root or card.id for card in cards)
    context_tokens = min(contexts, default=ASSUMED_CONTEXT_TOKENS)
    return ModelFacts(source, context_tokens, min(card.id for card in cards), not contexts)


def context_lengths(name: str, listings: Sequence[Mapping[str, ModelCard]]) -> list[int]:
    """Of the replicas that serve the model, or the one under it, and that state a context."""
    bases = {card.id for card in _base_cards(name, listings)}
    cards = (cards[base] for cards in listings for base in bases if base in cards)
    return [card.max_model_len for card in cards if card.max_model_len]


def _base_cards(name: str, listings: Sequence[Mapping[str, ModelCard]]) -> list[ModelCard]:
    return [cards.get(cards[name].parent or name, cards[name]) for cards in listings if name in cards]


class ServedModel:
    def __init__(
        self, facts: ModelFacts, counter: TokenCounter, settings: Settings, is_hosted: bool = False
    ) -> None:
        self.facts, self.counter, self.is_hosted = facts, counter, is_hosted
        self.tasks = ANY_TASK
        self.template, self.capabilities = TemplateCapabilities(), Capabilities()
        # The replica, and its boot, from which those two were read.
        self.probed_on: tuple[str, int] | None = None
        # What clients are told. It is a little less than the context of the cuts when a replica has less.
        self.offered_tokens = facts.context_tokens
        self.created_s = int(time.time())
        self.reader = Reader(counter, settings.memo_bytes // 2)
        self.shaper = Shaper(counter, settings.output_reserve, settings.memo_bytes // 2)
