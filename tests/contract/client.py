"""A plain HTTP client for an engine, which hides nothing that is on the wire."""

import json
import random
import uuid

import httpx
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT_TOKENS = 2048
BLOCK_TOKENS = 32

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
QUESTION = [{"role": "user", "content": "What is the capital of Italy?"}]
# The fields that give each generating route a prompt.
PROMPTS = {CHAT: {"messages": QUESTION}, COMPLETIONS: {"prompt": "The capital of Italy is"}}


def fresh_ids(count):
    """Ordinary token ids that no other test has sent."""
    return random.SystemRandom().choices(range(1000, 40_000), k=count)


def fresh_salt():
    return uuid.uuid4().hex


def cached_tokens(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def text_of(choice):
    """The text of a choice, from either route, whole or streamed."""
    return choice.get("text") or choice.get("message", choice.get("delta", {})).get("content") or ""


class EngineClient(httpx.Client):
    def __init__(self, url, model=MODEL):
        super().__init__(base_url=url, timeout=300, trust_env=False)
        self.model = model

    def body(self, path, **fields):
        """A greedy call of a fixed length, unless the fields say otherwise."""
        fixed = {"model": self.model, "temperature": 0, "max_tokens": 4, "ignore_eos": True}
        return fixed | PROMPTS[path] | fields

    def call(self, path, **fields):
        response = self.post(path, json=self.body(path, **fields))
        assert response.status_code == 200, response.text
        return response.json()

    def chunks(self, path, **fields):
        """The chunks of a streamed call, once its framing has been checked."""
        response = self.post(path, json=self.body(path, stream=True, **fields))
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(event.startswith("data: ") for event in events)
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def refusal(self, path, status=400, **fields):
        return error_of(self.post(path, json=self.body(path, **fields)), status)

    def tokenize(self, **fields):
        return self.post("/tokenize", json={"model": self.model, **fields}).raise_for_status().json()

    def hit_tokens(self, ids, **fields):
        return cached_tokens(self.call(COMPLETIONS, prompt=ids, max_tokens=1, **fields)["usage"])

    def metrics(self):
        return Metrics(self.get("/metrics").raise_for_status().text)

    def is_healthy(self):
        try:
            return self.get("/health").status_code == 200
        except httpx.TransportError:
            return False


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    assert error["code"] == status
    return error


class Metrics:
    def __init__(self, text):
        self._samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def sample(self, name, **labels):
        [found] = [s for s in self._samples if s.name == name and labels.items() <= s.labels.items()]
        return found

    def total(self, name, **labels):
        """Over the server's engines."""
        return sum(
            s.value for s in self._samples if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()
        )

    def value(self, name, **labels):
        return self.sample(f"vllm:{name}", **labels).value
