"""Asking a vLLM what it is. It takes ten seconds or more to list its flags, so that answer is kept."""

import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from serving.engines import Engine
from serving.errors import ServingError
from serving.logs import cause
from serving.ports import LOOPBACK
from serving.process import Process
from serving.progress import Progress
from serving.vllm_flags import Offered, parse_help

T = TypeVar("T")

# An upgrade behind a wrapper script leaves the fingerprint as it was.
KEEP_S = 24 * 3600


def offered_flags(engine: Engine, progress: Progress) -> Offered:
    return _kept(engine, "help", lambda: _ask_flags(engine, progress), parse_help)


def offered_reasoning_parsers(engine: Engine, progress: Progress) -> list[str]:
    """The help does not list them, but the refusal of an unknown one does."""
    return _kept(engine, "reasoning", lambda: _ask_reasoning_parsers(engine, progress), _parse_choices)


def _kept(engine: Engine, topic: str, ask: Callable[[], str], parse: Callable[[str], T]) -> T:
    digest = hashlib.sha256(repr((engine.command, engine.fingerprint)).encode()).hexdigest()[:16]
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kept = cache_home / "warmline" / f"vllm-{topic}-{digest}.txt"
    with suppress(OSError):
        if time.time() - kept.stat().st_mtime < KEEP_S and (offered := parse(kept.read_text())):
            return offered
    text = ask()
    # A read-only home only costs the wait again. The rename keeps other launchers from reading half of it.
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        draft = kept.with_suffix(f".{os.getpid()}")
        draft.write_text(text)
        draft.replace(kept)
    return parse(text)


def vllm_version(engine: Engine, progress: Progress) -> str:
    """Never from the cache, which can miss an upgrade."""
    argv = [*engine.command[:-1], "--version"]
    text, exit_code = _output(argv, "Asking vLLM for its version", progress)
    if exit_code or not (versions := re.findall(r"^\d+\.\d+\S*$", text, re.MULTILINE)):
        raise ServingError(f"`{' '.join(argv)}` did not give vLLM's version:\n{cause(text)}")
    return str(versions[-1])


def _ask_flags(engine: Engine, progress: Progress) -> str:
    argv = [*engine.command, "--help=all"]
    text, exit_code = _output(argv, "Asking vLLM which flags it has", progress)
    if exit_code or "--port" not in parse_help(text):
        raise ServingError(f"`{' '.join(argv)}` did not list vLLM's flags:\n{cause(text)}")
    return text


def _ask_reasoning_parsers(engine: Engine, progress: Progress) -> str:
    # In this spelling the name is checked before the model is read. With no model there, nothing can start.
    flags = ["--host", LOOPBACK, "--port", "0", "--structured-outputs-config", '{"reasoning_parser": "?"}']
    with tempfile.TemporaryDirectory() as nothing:
        argv = [*engine.command, nothing, *flags]
        return _output(argv, "Asking vLLM which reasoning parsers it has", progress)[0]


def _parse_choices(text: str) -> list[str]:
    listed = re.search(r"invalid reasoning parser: \?.*?{(.*?)}", text)
    return re.findall(r"[\w.-]+", listed[1]) if listed else []


def _output(argv: list[str], title: str, progress: Progress) -> tuple[str, int | None]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "output.log"
        # Newer Pythons colour argparse's help.
        with Process(argv, os.environ | {"PYTHON_COLORS": "0"}, log, grace_s=0) as process:
            progress.until(title, lambda: process.exit_code is not None)
        return log.read_text(errors="replace"), process.exit_code
