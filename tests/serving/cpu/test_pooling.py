"""Pooling models on the CPU engine, against plain forward passes of the same random weights."""

import base64
import json
import struct

import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel

from serving.cpu.pooler import load_pooler
from serving.cpu.settings import Settings, SettingsError

TEXTS = ["A harbour", "A field of cows, far from the sea"]


def write(folder, kind, tokenizer, modules=(), **files):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(
        vocab_size=len(tokenizer), **sizes, max_position_embeddings=32, num_labels=1, initializer_range=0.5
    )
    (network := kind(config).eval()).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    files["modules"] = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in modules]
    (folder / "Pooling").mkdir()
    for name, content in files.items():
        (folder / ("Pooling/config.json" if name == "pooling" else f"{name}.json")).write_text(
            json.dumps(content)
        )
    return network


@torch.inference_mode()
def test_an_embedder_pools_as_its_files_say(serving, tokenizer, tmp_path):
    files = {"pooling": {"pooling_mode_mean_tokens": True}, "sentence_bert_config": {"max_seq_length": 16}}
    network = write(tmp_path, BertModel, tokenizer, ["Transformer", "Pooling", "Normalize"], **files)
    means = [network(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
    expected = [mean / mean.norm() for mean in means]
    with serving(str(tmp_path), runner="pooling") as client:

        def post(path="/v1/embeddings", **body):
            return client.post(path, json=body)

        answer = post(input=TEXTS).json()
        assert torch.allclose(
            torch.tensor([each["embedding"] for each in answer["data"]]), torch.stack(expected)
        )
        ids = [post("/tokenize", prompt=text).json()["tokens"] for text in TEXTS]
        assert answer["usage"]["prompt_tokens"] == sum(map(len, ids))
        packed = post(input=ids[0], encoding_format="base64").json()["data"][0]["embedding"]
        assert struct.unpack("<8f", base64.b64decode(packed)) == pytest.approx(expected[0].tolist())
        [score] = post("/score", text_1=TEXTS[0], text_2=TEXTS[1]).json()["data"]
        assert score["score"] == pytest.approx(float(expected[0] @ expected[1]), abs=1e-5)
        assert "maximum context length is 16" in post(input="a " * 40).text
        assert post(input="a " * 40, truncate_prompt_tokens=-1).json()["usage"]["prompt_tokens"] == 16
        for refused in ({"input": [10**6]}, {"input": []}, {"input": ""}, {"input": "a", "dimensions": 4}):
            assert post(**refused).status_code == 400
        assert post("/classify", input="a").status_code == post("/v1/chat/completions").status_code == 404


@torch.inference_mode()
def test_a_cross_encoder_ranks_pairs(serving, tokenizer, tmp_path):
    network = write(tmp_path, BertForSequenceClassification, tokenizer)
    scores = [
        float(network(**tokenizer("sea", text, return_tensors="pt")).logits.sigmoid()) for text in TEXTS
    ]
    with serving(str(tmp_path), runner="pooling") as client:
        body = {"query": "sea", "documents": TEXTS, "top_n": 1}
        [best] = client.post("/v2/rerank", json=body).json()["results"]
    assert (best["index"], best["relevance_score"]) == (scores.index(max(scores)), pytest.approx(max(scores)))


def test_an_embedder_with_a_step_that_it_lacks_is_refused(tokenizer, tmp_path):
    write(
        tmp_path, BertModel, tokenizer, ["Transformer", "Pooling", "Dense"], pooling={"pooling_mode": "cls"}
    )
    with pytest.raises(SettingsError, match="use vLLM"):
        load_pooler(Settings(str(tmp_path)))
