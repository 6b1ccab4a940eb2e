"""What a model's own files say, whether it is a folder or a name on the hub."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from serving.errors import ServingError

# An interrupted download leaves its partial file behind.
_ABANDONED_S = 30


def check_model(model: str) -> None:
    """Refuse a missing folder now; an engine would take it for a hub name and report that instead."""
    if not model or (model.startswith(("/", ".", "~")) and not Path(model).exists()):
        raise ServingError(f"there is no model at {model!r}")


def architecture(model: str, revision: str | None) -> str:
    names = read_json(model, "config.json", revision).get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def chat_template(model: str, revision: str | None) -> str:
    if template := _read(model, "chat_template.jinja", revision):
        return template
    # Older models keep it in one of these, sometimes as a list of named templates.
    for name in ("tokenizer_config.json", "chat_template.json"):
        if older := read_json(model, name, revision).get("chat_template"):
            return str(older)
    return ""


def sentence_modules(model: str, revision: str | None) -> dict[str, str]:
    """The steps of a Sentence Transformers model, such as `Pooling`, and the folder of each."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        modules = json.loads(_read(model, "modules.json", revision))
        return {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    return {}


def given_template(value: str) -> str:
    """vLLM's --chat-template names a file or is the template itself."""
    with suppress(OSError, ValueError):
        return Path(value).read_text(encoding="utf-8")
    return value


def downloading_bytes(model: str) -> int | None:
    """How much of the model is in the hub's cache, while a file of it is arriving."""
    from huggingface_hub.constants import HF_HUB_CACHE

    blobs = Path(HF_HUB_CACHE) / f"models--{model.replace('/', '--')}" / "blobs"
    # A file can be renamed between the listing and the look at its size.
    with suppress(OSError):
        files = [(file.suffix == ".incomplete", file.stat()) for file in blobs.iterdir()]
        arriving = [stat for partial, stat in files if partial and time.time() - stat.st_mtime < _ABANDONED_S]
        if arriving:
            whole = [stat for partial, stat in files if not partial]
            return sum(stat.st_size for stat in arriving + whole)
    return None


def read_json(model: str, name: str, revision: str | None) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(_read(model, name, revision)), dict):
            return content
    return {}


def _read(model: str, name: str, revision: str | None) -> str:
    """Empty if the file cannot be had. If that matters, the engine will say why."""
    from huggingface_hub import hf_hub_download

    # The hub's client raises its own errors, its HTTP library's, OSError and ValueError.
    with suppress(Exception):
        if Path(model).exists():
            return (Path(model) / name).read_text(encoding="utf-8")
        return Path(hf_hub_download(model, name, revision=revision)).read_text(encoding="utf-8")
    return ""
