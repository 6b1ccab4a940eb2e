import io
import os

import pytest
from rich.console import Console

from serving import logs, progress
from serving.model_files import downloading_bytes

VLLM_OUT_OF_MEMORY = """\
(APIServer pid=7) INFO 01-02 03:04:05 [utils.py:1] Starting
\x1b[0;36m(EngineCore pid=8)\x1b[0;0m ERROR 01-02 03:04:06 [core.py:9] Traceback (most recent call last):
\x1b[0;36m(EngineCore pid=8)\x1b[0;0m ERROR 01-02 03:04:06 [core.py:9]     raise ValueError(
\x1b[0;36m(EngineCore pid=8)\x1b[0;0m ERROR 01-02 03:04:06 [core.py:9] ValueError: Too little memory.
(APIServer pid=7) INFO 01-02 03:04:07 [utils.py:2] Shutting down
(APIServer pid=7) Traceback (most recent call last):
(APIServer pid=7) RuntimeError: Engine core initialization failed. See root cause above.
"""


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (VLLM_OUT_OF_MEMORY, "ValueError: Too little memory."),
        (
            "(APIServer pid=7) ERROR 01-02 03:04:06 [a.py:9] vllm.EngineDeadError: It died.\n\n"
            + "nanobind: leak\n" * 9,
            "vllm.EngineDeadError: It died.",
        ),
        ("usage: vllm\nvllm serve: error: no such flag\n", "vllm serve: error: no such flag"),
        (
            "KeyError: 1\n\npydantic.ValidationError: 1 error\n  too long\n\nbye",
            "pydantic.ValidationError: 1 error\n  too long",
        ),
        ("1\n2\n3\n\n4\n5\nIllegal instruction\n", "2\n3\n4\n5\nIllegal instruction"),
        ("Loading 50%\rLoading 100%\nerror: too long\n", "error: too long"),
        ("", "It wrote nothing."),
    ],
)
def test_cause(log, cause):
    assert logs.cause(log) == cause


@pytest.mark.parametrize(
    ("exit_code", "words"),
    [(0, "status 0"), (2, "status 2"), (137, "lack of memory"), (-9, "lack of memory"), (132, "SIGILL")],
)
def test_ending(exit_code, words):
    assert words in logs.ending(exit_code)


def test_a_download_is_seen_while_a_file_is_arriving(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert downloading_bytes("org/model") is None
    blobs = tmp_path / "models--org--model" / "blobs"
    blobs.mkdir(parents=True)
    (blobs / "whole").write_bytes(bytes(100))
    (blobs / "abandoned.incomplete").write_bytes(bytes(7))
    os.utime(blobs / "abandoned.incomplete", (1, 1))
    assert downloading_bytes("org/model") is None
    (blobs / "arriving.incomplete").write_bytes(bytes(20))
    assert downloading_bytes("org/model") == 120


@pytest.mark.parametrize(("every_s", "lines"), [(0, 3), (3600, 1)])
def test_piped_progress_is_plain_lines_now_and_then(monkeypatch, every_s, lines):
    monkeypatch.setattr(progress, "PIPED_LINE_EVERY_S", every_s)
    output = io.StringIO()
    with progress.Progress(Console(file=output, force_terminal=False)).step("Loading [b]") as show:
        show("half")
        show("all")
    said = [line.split(" (")[0] for line in output.getvalue().splitlines()]
    assert said == ["Loading [b]", "Loading [b]: half", "Loading [b]: all"][:lines]
