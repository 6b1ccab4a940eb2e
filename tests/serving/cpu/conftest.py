"""A tiny model with random weights: its answers mean nothing, but depend on every token that it reads."""

import threading
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from serving.cpu.server import create_server
from serving.cpu.settings import Settings
from tests.contract.client import MODEL, EngineClient
from tests.fakes.background import free_port, wait_until


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """A model this small gains nothing from a second thread, and on a busy machine stalls waiting for it."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="session")
def tiny_network(tokenizer):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        initializer_range=0.3,
        attn_implementation="eager",
    )
    return LlamaForCausalLM(config).eval()


@pytest.fixture(scope="session")
def tiny_folder(tiny_network, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-model")
    tiny_network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def reference(tiny_network, tokenizer):
    """The greedy continuation from plain forward passes: no cache, no batching, no substituted kernels."""

    @torch.inference_mode()
    def continuation(prompt_ids, tokens):
        ids = list(prompt_ids)
        for _ in range(tokens):
            ids.append(
                int(tiny_network(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits.argmax())
            )
        # A character left incomplete at the end is never sent.
        return tokenizer.decode(ids[len(prompt_ids) :], skip_special_tokens=True).rstrip("\ufffd")

    return continuation


@pytest.fixture(scope="session")
def serving(tiny_folder):
    """Serves the tiny model from this process, with the given settings."""

    @contextmanager
    def start(model=tiny_folder, **settings):
        port = free_port()
        server = create_server(Settings(model, port=port, served_model_name="tiny", **settings))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            with EngineClient(f"http://127.0.0.1:{port}", "tiny") as client:
                wait_until(client.is_healthy)
                yield client
        finally:
            server.should_exit = True
            thread.join()

    return start


@pytest.fixture(scope="module")
def tiny(serving):
    with serving(max_model_len=1024) as client:
        yield client
