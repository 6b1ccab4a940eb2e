"""A pooling model: an embedder in the format of Sentence Transformers, or a classifier such as a reranker."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, PreTrainedModel

from serving import model_files
from serving.cpu.errors import ApiError, context_overflow
from serving.cpu.settings import Settings, SettingsError

# By its name in a model's files, how the tokens' vectors become one.
_MODES = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}
_KNOWN_MODULES = {"Transformer", "Pooling", "Normalize"}

Encoded = dict[str, list[int]]


@dataclass(frozen=True)
class Pooler:
    network: PreTrainedModel
    tokenizer: Any
    context_tokens: int
    # None for a classifier.
    mode: str | None
    # Whether an embedder normalizes, or a classifier gives probabilities and not logits.
    activates: bool

    def encode(self, texts: tuple[str, ...] | list[int], truncate_tokens: int | None) -> Encoded:
        """A text, a pair of them, or token ids."""
        limit = self.context_tokens if truncate_tokens == -1 else truncate_tokens
        if isinstance(texts, list):
            self.check_ids(texts)
            encoded = {"input_ids": texts[:limit]}
        else:
            encoded = dict(self.tokenizer(*texts, truncation=bool(limit), max_length=limit, verbose=False))
        if not (tokens := len(encoded["input_ids"])):
            raise ApiError("An input must not be empty.", "input")
        if tokens > self.context_tokens:
            raise context_overflow(self.context_tokens, f"{tokens} input tokens", "input_tokens")
        return encoded

    def check_ids(self, ids: list[int]) -> None:
        for token_id in ids:
            if not 0 <= token_id < len(self.tokenizer):
                raise ApiError(f"Token id {token_id} is out of vocabulary")

    @torch.inference_mode()
    def run(self, encoded: Encoded) -> list[float]:
        output = self.network(**{name: torch.tensor([ids]) for name, ids in encoded.items()})
        if self.mode:
            values = _MODES[self.mode](output.last_hidden_state[0].float())
            activated = torch.nn.functional.normalize(values, dim=0)
        else:
            values = output.logits[0].float()
            activated = values.softmax(0) if len(values) > 1 else values.sigmoid()
        return list((activated if self.activates else values).tolist())


def load_pooler(settings: Settings) -> Pooler:
    model, modules = settings.model, model_files.sentence_modules(settings.model, None)
    is_classifier = model_files.architecture(model, None).endswith("ForSequenceClassification")
    mode = None if is_classifier else _pooling_mode(model, modules)
    dtype = torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
        kind = AutoModelForSequenceClassification if is_classifier else AutoModel
        network = kind.from_pretrained(model, dtype=dtype)
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot load {model}: {error}") from error
    config = network.config.to_dict()
    trained_tokens = model_files.read_json(model, "sentence_bert_config.json", None).get("max_seq_length")
    limits = trained_tokens, config.get("max_position_embeddings"), tokenizer.model_max_length
    # Sentence Transformers has had two names for it.
    activation = (config.get("sentence_transformers") or {}).get("activation_fn") or config.get(
        "sbert_ce_default_activation_function", ""
    )
    activates = not activation.endswith("Identity") if is_classifier else "Normalize" in modules
    return Pooler(network, tokenizer, settings.context_tokens(min(filter(None, limits))), mode, activates)


def _pooling_mode(model: str, modules: dict[str, str]) -> str:
    if "Pooling" in modules and modules.keys() <= _KNOWN_MODULES:
        config = model_files.read_json(model, f"{modules['Pooling']}/config.json", None)
        # Older files have a switch for each mode, such as `pooling_mode_mean_tokens`.
        switches = [
            name.split("_")[2] for name, on in config.items() if name.startswith("pooling_mode_") and on
        ]
        modes = [config["pooling_mode"]] if "pooling_mode" in config else switches
        if len(modes) == 1 and str(modes[0]) in _MODES:
            return str(modes[0])
    raise SettingsError(
        f"the CPU engine runs classifiers, and embedders that take the mean, the first or the last token. "
        f"For {model}, use vLLM"
    )
