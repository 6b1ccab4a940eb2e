"""`warmline bench accept` on real vLLM, as on a host with no network: a tiny model folder with no weights."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from bench.accept import plan
from bench.report.model import read_report
from tests.contract.client import MODEL

pytestmark = pytest.mark.skipif(not os.environ.get("WARMLINE_VLLM"), reason="set WARMLINE_VLLM to run it")

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 49_152}
CONFIG |= {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIG |= {"max_position_embeddings": 8192, "tie_word_embeddings": True}
# The others compare times, which a model this small on a busy machine does not give.
BY_COUNTS = [
    "The stack starts with default settings",
    "An agent turn prefills each token once",
    "The gateway repairs a clock",
    "The RAM tier serves what the cache has evicted",
]


def test_the_acceptance_run_takes_every_figure(tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(MODEL, name), model / name)
    flags = ["--load-format", "dummy", "--kv-cache-memory-bytes", "32M", "--enforce-eager", "--small"]
    done = subprocess.run(
        [sys.executable, "-m", "warmline", "bench", "accept", model, *flags, "--out", out],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout == (out / "report.md").read_text(), done.stderr
    saved = json.loads((out / "report.json").read_text())
    verdicts = {name: check["verdict"] for name, check in saved["checks"].items()}
    assert (saved["problems"], {verdicts[name] for name in BY_COUNTS}) == ({}, {"PASS"}), done.stdout
    assert done.returncode == ("FAIL" in verdicts.values())
    idle, *loaded = saved["readings"]
    assert idle["busy_s"] < min(reading["busy_s"] for reading in loaded)

    results = {(each.workload, each.arm): each for each in read_report(out).results}
    assert list(results) == [(play.workload, play.arm) for play in plan.PLAYS]
    tiered, plain = (results[name, "sticky"].per_turn for name in (plan.WITH_TIER, plan.WITHOUT_TIER))
    assert plain["prefilled_tokens"].mean > 1.5 * tiered["prefilled_tokens"].mean
    assert plain["reloaded_tokens"].mean == 0
