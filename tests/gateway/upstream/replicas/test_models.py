"""What the gateway learns from its replicas."""

import asyncio

import httpx
import msgspec
import pytest
import tiktoken

from gateway.config.settings import Settings
from gateway.prompt.tokens import Overhead, TokenCounter
from gateway.prompt.transcript import Inputs, Reader
from gateway.upstream import tokenizer as loading
from gateway.upstream.model import model_facts
from gateway.upstream.replicas.health import ModelCard
from gateway.upstream.replicas.rendering import Renderer
from gateway.upstream.replicas.template_overhead import measure_overhead
from tests.fakes import template
from tests.fakes.engine import FakeEngine
from tests.support.messages import assistant, prose, system, tool_round, user
from tests.support.talk import TOOLS


def learned(gateway):
    return [
        (model["context_tokens"], model["tokenizer"]) for model in gateway.http.get("/ready").json()["models"]
    ]


def measured(engine):
    async def measure():
        async with httpx.AsyncClient(trust_env=False) as http:
            return await measure_overhead(
                Renderer(http, engine.url, engine.model), loading.load_tokenizer(template.MODEL)
            )

    return asyncio.run(measure())


def test_the_tokenizer_comes_from_a_hub_name(start):
    gateway, _ = start(model="alias", context_tokens=4096)
    assert learned(gateway) == [(4096, template.MODEL)]
    assert "x-warmline-token-counts" not in gateway.chat([user("hi")], model="alias").headers


def test_the_tokenizer_comes_from_a_folder_and_never_truncates(start, tmp_path):
    saved = type(template.tokenizer()).from_str(template.tokenizer().to_str())
    saved.enable_truncation(8)
    saved.save(str(tmp_path / "tokenizer.json"))
    gateway, _ = start(root=str(tmp_path), context_tokens=4096)
    assert learned(gateway) == [(4096, str(tmp_path))]
    assert loading.load_tokenizer(str(tmp_path)).count(prose(900)) == len(template.encode(prose(900)))


def test_without_a_tokenizer_the_estimate_is_stated(start, tmp_path, caplog):
    gateway, _ = start(root=str(tmp_path / "elsewhere"), context_tokens=4096)
    assert learned(gateway) == [(4096, "estimate")]
    assert gateway.chat([user("hi")]).headers["x-warmline-token-counts"] == "estimate"
    assert "estimating three bytes a token" in caplog.text


def test_a_model_with_one_of_tiktokens_encodings_is_counted_by_it(monkeypatch, tmp_path):
    # The real ranks are a download. One token a byte shows as well which encoding was asked for.
    ranks = {bytes([byte]): byte for byte in range(256)}
    monkeypatch.setattr(
        "tiktoken.model.get_encoding",
        lambda name: tiktoken.Encoding(
            name, pat_str=".", mergeable_ranks=ranks, special_tokens={"<|end|>": 256}
        ),
    )
    tokenizer = loading.load_tokenizer(str(tmp_path / "gpt-oss-20b"))
    assert (tokenizer.name, tokenizer.count("<|end|>")) == ("tiktoken:o200k_harmony", 7)


@pytest.mark.parametrize(
    "messages",
    [
        [system(prose(2000)), user("hi")],
        [m for n in range(100) for m in (user(f"вопрос {n}"), assistant(f"答え {n}"))],
        [user("go"), *(m for n in range(60) for m in tool_round(prose(300, n), tag=f"r{n}"))],
    ],
    ids=["short", "many messages", "tool loop"],
)
@pytest.mark.parametrize(
    "tools", [[], [{"type": "function", "function": {"name": "a", "description": prose(900)}}] * 9]
)
def test_local_counts_are_near_the_engines_and_not_under(running, messages, tools):
    counter = TokenCounter(loading.load_tokenizer(template.MODEL), measured(running(FakeEngine())), 100_000)
    *raw_messages, raw_tools = (msgspec.Raw(msgspec.json.encode(value)) for value in (*messages, tools))
    counted = (
        Reader(counter, 2**20).read(b"", Inputs("m", raw_messages, raw_tools if tools else None, {})).tokens
    )
    assert 1 <= counted / len(template.render(messages, tools)) <= 1.05


def test_a_replica_that_cannot_tokenize_gets_the_default_overhead(running):
    engine = running(FakeEngine())
    engine.tokenizes = False
    assert measured(engine) == Overhead()


@pytest.mark.parametrize(
    ("listings", "settings", "facts"),
    [
        ([[ModelCard("m", "r", None, 8192)], [ModelCard("m", "r", None, 4096)], []], {}, ("r", 4096)),
        ([[ModelCard("m", "adapter", "base"), ModelCard("base", "r", None, 4096)]], {}, ("r", 4096)),
        ([[ModelCard("m")]], {}, ("m", 131_072)),
        ([[ModelCard("m", "r", None, 8192)]], {"context_tokens": 999, "tokenizer": "t"}, ("t", 999)),
    ],
)
def test_a_models_facts_are_the_same_for_every_replica(listings, settings, facts):
    by_id = [{card.id: card for card in cards} for cards in listings]
    assert model_facts("m", by_id, Settings(replicas=["http://a"], **settings))[:2] == facts


def test_the_replicas_key_is_sent(start):
    gateway, engine = start(settings={"replica_api_key": "engine-key\n"})
    gateway.chat([user("hi")])
    assert httpx.Headers(engine.received[0].headers)["authorization"] == "Bearer engine-key"


@pytest.mark.parametrize(("kind", "ignored"), [("no_tools", "tools"), ("chatml", None)])
def test_a_client_is_told_of_tools_that_the_template_leaves_out(start, kind, ignored):
    gateway, _ = start(template=kind)
    assert gateway.chat([user("hi")], tools=TOOLS).headers.get("x-warmline-ignored") == ignored
    assert "x-warmline-ignored" not in gateway.chat([user("hi")]).headers
