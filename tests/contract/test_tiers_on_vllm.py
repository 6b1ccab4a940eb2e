"""The tiers as the launcher sets them up, on real vLLM and a tiny model of random weights."""

import asyncio
import json
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from gateway.upstream.replicas.ranks import split_rank
from serving.doctor.sharing import check_sharing
from serving.host_memory import SHM
from tests.contract.client import BLOCK_TOKENS, COMPLETIONS, MODEL, EngineClient, cached_tokens, fresh_ids
from tests.fakes.background import wait_until
from tests.serving.sandbox import Sandbox
from tests.support.messages import assistant, prose, user

VLLM = os.environ.get("WARMLINE_VLLM")
pytestmark = pytest.mark.skipif(not VLLM, reason="set WARMLINE_VLLM to a vllm executable")

# A token takes 2 KiB, so the first cache holds 2,048.
FLAGS = ["--kv-cache-memory-bytes=4M", "--max-model-len=1024", "--dtype=float32", "--enforce-eager"]
FLAGS += [f"--block-size={BLOCK_TOKENS}", "--served-model-name=tiny"]
PROMPT_TOKENS = 20 * BLOCK_TOKENS + 1
FOLDER_BYTES = 2**24


def write_model(folder, seed):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Weights this large make each answer depend on every token of its prompt.
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@contextmanager
def running(folder, *words, **environment):
    write_model(folder / "model", seed=0)
    sandbox = Sandbox(folder)
    sandbox.environment |= {"WARMLINE_VLLM": VLLM, **environment}
    # So that vLLM's flags, and the GPU if there is one, are as for the other tests.
    for name in ("XDG_CACHE_HOME", "CUDA_VISIBLE_DEVICES", "TMPDIR"):
        del sandbox.environment[name]
        sandbox.environment |= {name: os.environ[name]} if name in os.environ else {}
    up = sandbox.up(folder / "model", *FLAGS, *words)
    with ExitStack() as stack:
        stack.callback(up.wait)
        stack.callback(up.process.terminate)
        up.wait_for("Warmline is ready")
        listed = httpx.get(f"{sandbox.url}/ready", trust_env=False).json()["replicas"]
        engines = [stack.enter_context(EngineClient(split_rank(each["url"])[0], "tiny")) for each in listed]
        yield SimpleNamespace(up=up, engines=engines, sandbox=sandbox, model=folder / "model")


def ask(engine, prompt, **fields):
    """The cached tokens, and the log-probabilities of the next token."""
    answer = engine.call(COMPLETIONS, prompt=prompt, max_tokens=1, logprobs=5, **fields)
    [top] = answer["choices"][0]["logprobs"]["top_logprobs"]
    return cached_tokens(answer["usage"]), sorted(top.values())


def same(logprobs):
    return pytest.approx(logprobs, abs=1e-3)


def test_the_default_tier_serves_what_the_first_cache_has_evicted(tmp_path):
    with running(tmp_path) as stack:
        [engine] = stack.engines
        assert "Replica 1 has a RAM tier of 0.0156 GiB" in stack.up.stderr
        assert engine.metrics().sample("vllm:cache_config_info").labels["kv_offloading_size"] == "0.0156"
        first, *others = (fresh_ids(PROMPT_TOKENS) for _ in range(8))
        cached, logprobs = ask(engine, first)
        assert [cached, *(ask(engine, other)[0] for other in others)] == [0] * 8
        assert ask(engine, first) == (PROMPT_TOKENS - 1, same(logprobs))
        from_tier = engine.metrics().value("prompt_tokens_by_source_total", source="external_kv_transfer")
        assert from_tier == PROMPT_TOKENS - 1
        # Without a tier, the block that holds a prompt's last token is never reported as cached.
        assert ask(engine, first[:-1])[0] == PROMPT_TOKENS - 1


def test_a_conversation_stays_on_its_rank_leaves_a_cordoned_one_warm_and_is_cold_once_forgotten(tmp_path):
    words = "--data-parallel-size=2", "--kv-dir", tmp_path / "kv"
    with (
        running(tmp_path, *words, VLLM_ENABLE_V1_MULTIPROCESSING="1") as stack,
        httpx.Client(base_url=stack.sandbox.url, trust_env=False, timeout=120) as http,
    ):
        history = []

        def turn():
            """The replica, and the cached share of the prompt."""
            history.append(user(prose(40 if history else 2500, len(history))))
            body = {"model": "tiny", "messages": history, "max_tokens": 1}
            response = http.post("/v1/chat/completions", json=body).raise_for_status()
            history.append(assistant(response.json()["choices"][0]["message"]["content"]))
            usage = response.json()["usage"]
            return response.headers["x-warmline-replica"], cached_tokens(usage) / usage["prompt_tokens"]

        def counted(source):
            return stack.engines[0].metrics().total("prompt_tokens_cached_by_source_total", source=source)

        (home, _), *later = (turn() for _ in range(4))
        assert "#rank=" in home and all(replica == home and share > 0.85 for replica, share in later)
        assert counted("disk") == counted("host") == 0

        wait_until(lambda: any(each["tiers"]["disk"] for each in http.get("/admin/fleet").json()["replicas"]))
        http.post("/admin/replicas/cordon", json={"url": home}).raise_for_status()
        replica, share = turn()
        assert replica != home and share > 0.85
        disk_tokens = wait_until(lambda: http.get("/admin/usage").json()["total"]["disk_tokens"])
        assert disk_tokens == pytest.approx(counted("disk"), abs=BLOCK_TOKENS)

        assert (
            stack.sandbox.warmline("forget", "--tenant=default", "--data-dir", tmp_path / "data").wait() == 0
        )
        assert turn()[1] == 0


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    with running(
        folder, "--replicas=2", "--kv-dir", folder / "kv", f"--kv-dir-gib={FOLDER_BYTES / 2**30}"
    ) as stack:
        stack.kv = folder / "kv" / "warmline-kv"
        yield stack


def blocks(stack):
    walk = os.walk(stack.kv)  # It passes over a folder that has just been removed.
    return {f"{folder}/{name}" for folder, _, names in walk for name in names if name.endswith(".bin")}


def stored(stack, engine, **fields):
    """A new prompt once all of its blocks are in the folder, with its log-probabilities and its files."""
    prompt, before = fresh_ids(PROMPT_TOKENS), None
    # An earlier call's blocks are written after its answer.
    while before != (before := blocks(stack)):
        time.sleep(0.5)
    cached, logprobs = ask(engine, prompt, **fields)
    assert cached == 0
    wait_until(lambda: len(blocks(stack) - before) == PROMPT_TOKENS // BLOCK_TOKENS, timeout_s=60)
    return prompt, logprobs, sorted(blocks(stack) - before)


def test_a_second_replica_loads_what_the_first_prefilled_but_not_under_another_salt(sharing):
    first, second = sharing.engines
    prompt, logprobs, _ = stored(sharing, first, cache_salt="one")
    assert ask(second, prompt, cache_salt="one") == (PROMPT_TOKENS - 1, same(logprobs))
    assert sharing.kv.stat().st_mode & 0o777 == 0o700
    prompt, logprobs, _ = stored(sharing, first, cache_salt="one")
    assert ask(second, prompt, cache_salt="two") == (0, same(logprobs))
    wait_until(lambda: len(blocks(sharing)) == 3 * (PROMPT_TOKENS // BLOCK_TOKENS), timeout_s=60)


def doctor_on_sharing(stack):
    async def check():
        async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
            urls = [str(engine.base_url).rstrip("/") for engine in stack.engines]
            return await check_sharing(http, urls, "tiny", BLOCK_TOKENS)

    return asyncio.run(check()).level


def test_the_doctor_sees_that_they_share(sharing):
    assert doctor_on_sharing(sharing) == "ok"


@pytest.mark.parametrize("damage", ["removed", "unreadable", "cut short"])
def test_a_lost_block_costs_only_a_miss(sharing, damage):
    """The last two pass vLLM's look-up and fail its read, as a file does that is removed between them."""
    first, second = sharing.engines
    prompt, logprobs, [path, *_] = stored(sharing, first)
    if damage == "cut short":
        os.truncate(path, 4096)
    else:
        Path(path).unlink()
    if damage == "unreadable":
        Path(path).mkdir()
    cached, again = ask(second, prompt)
    assert cached < PROMPT_TOKENS - 1 and again == same(logprobs)


def test_the_bound_holds_under_load_and_no_answer_changes(sharing):
    # Three times what the folder holds.
    prompts = [fresh_ids(PROMPT_TOKENS) for _ in range(3 * FOLDER_BYTES // (2048 * PROMPT_TOKENS))]

    def ask_both(prompt):
        first, second = random.sample(sharing.engines, 2)
        assert ask(second, prompt)[1] == same(ask(first, prompt)[1])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ask_both, prompts + random.sample(prompts, len(prompts))))
    wait_until(lambda: len(blocks(sharing)) * 2048 * BLOCK_TOKENS <= FOLDER_BYTES, timeout_s=60)
    assert len(blocks(sharing)) * 2048 * BLOCK_TOKENS > FOLDER_BYTES / 2


def test_other_weights_under_the_same_name_get_no_hit_and_a_killed_engine_leaves_no_tier(sharing, tmp_path):
    first, second = sharing.engines
    prompt, logprobs, files = stored(sharing, first)
    write_model(tmp_path, seed=1)
    shutil.copyfile(tmp_path / "model.safetensors", sharing.model / "model.safetensors")
    [keeper] = [
        child
        for child in psutil.Process(sharing.up.process.pid).children()
        if str(second.base_url.port) in child.cmdline() and "serve" in child.cmdline()
    ]
    [config] = [word for word in keeper.cmdline() if "engine_id" in word]
    regions = list(SHM.glob(f"vllm_offload_{json.loads(config)['engine_id']}*"))
    for process in keeper.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    sharing.up.wait_for("is back")
    assert regions and not any(path.exists() for path in regions)
    assert set(files) <= blocks(sharing)
    cached, others = ask(second, prompt)
    assert cached == 0 and others != same(logprobs)
    assert doctor_on_sharing(sharing) == "warning"
