"""Whether vLLM will run a model as a pooling model: one that embeds, reranks or classifies."""

import re

from serving import model_files
from serving.flags import ExtraFlags

_POOLING = re.compile(
    r"^(HF_)?Col[A-Z]|(Classification|For(MaskedLM|Retrieval|Ranking|TextEncoding|RewardModeling)|Model)$"
)
# These generate, though they are named like an encoder.
_GENERATING = re.compile(r"(Chat|ChatGLM|LM|LMHead|Diffusion|MossAudio|Ultravox)Model$")
_OVERRIDDEN = re.compile(r'"architectures"\s*:\s*\[\s*"(\w+)"')


def is_pooling(model: str, flags: ExtraFlags) -> bool:
    """By vLLM's order: the operator's flags, the files of Sentence Transformers, and the architecture."""
    if (runner := flags.value("--runner")) not in (None, "auto"):
        return runner == "pooling"
    if flags.value("--convert") not in (None, "auto", "none"):
        return True
    revision = flags.value("--revision")
    if "Pooling" in model_files.sentence_modules(model, revision):
        return True
    overridden = _OVERRIDDEN.search(flags.value("--hf-overrides") or "")
    architecture = overridden[1] if overridden else model_files.architecture(model, revision)
    return bool(_POOLING.search(architecture)) and not _GENERATING.search(architecture)
