"""The quick start: two real CPU engines, the gateway, and the official client."""

import signal

import openai

BLOCK_TOKENS = 32
QUESTIONS = ["Name one thing to see there.", "And one thing to eat?", "When should I go?"]


class Chat:
    def __init__(self, client, model, city, stream):
        self.client, self.model, self.stream = client, model, stream
        self.messages = [
            {"role": "system", "content": f"You are a guide to {city}. " + "Be brief and kind. " * 20}
        ]
        self.usages, self.replicas, self.conversations = [], set(), set()

    def ask(self, question):
        self.messages.append({"role": "user", "content": question})
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}
        response = self.client.chat.completions.with_raw_response.create(
            model=self.model, messages=self.messages, max_tokens=6, temperature=0, **streaming
        )
        if self.stream:
            *chunks, last = response.parse()
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        else:
            last = response.parse()
            text = last.choices[0].message.content
        assert text
        self.messages.append({"role": "assistant", "content": text})
        self.usages.append(last.usage)
        self.replicas.add(response.headers["x-warmline-replica"])
        self.conversations.add(response.headers["x-warmline-conversation"])


def test_chats_spread_stay_put_and_hit_the_cache(sandbox):
    del sandbox.environment["WARMLINE_VLLM"]
    up = sandbox.up("--replicas", 2, "--max-model-len", 2048, "--block-size", BLOCK_TOKENS)
    up.wait_for("Warmline is ready")

    with openai.OpenAI(base_url=f"{sandbox.url}/v1", api_key="unused", max_retries=0) as client:
        [model] = client.models.list().data
        cities = {"Lisbon": False, "Kyoto": True, "Quito": True, "Tunis": False}
        chats = [Chat(client, model.id, city, stream) for city, stream in cities.items()]
        for turn, question in enumerate(QUESTIONS):
            # A changing order, so that taking replicas in turn would not pass for staying put.
            for chat in chats[turn:] + chats[:turn]:
                chat.ask(question)

    for chat in chats:
        assert len(chat.replicas) == len(chat.conversations) == 1
        for earlier, later in zip(chat.usages, chat.usages[1:], strict=False):
            whole_blocks = earlier.prompt_tokens // BLOCK_TOKENS
            assert later.prompt_tokens_details.cached_tokens >= whole_blocks * BLOCK_TOKENS > 0
    assert len(set.union(*(chat.replicas for chat in chats))) == 2
    assert len(set.union(*(chat.conversations for chat in chats))) == len(chats)

    up.signal(signal.SIGINT)
    assert up.wait() == 0
    assert sandbox.processes() == []
