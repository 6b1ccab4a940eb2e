"""The gateway before models that take less than it can write. tests/frontend has the real ones."""

import pytest
from aiohttp import web

from gateway.protocol.text_only import OPENING
from gateway.upstream import media
from tests.fakes.engine import FakeEngine, Refused
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, image, prose, tool_round, user
from tests.support.talk import TOOLS, Talk, calling


class Picky(FakeEngine):
    """It has Mistral's refusals, and like gpt-oss opens a new answer whatever it is asked."""

    def prompt_ids(self, body):
        if body.get("reasoning_effort") not in (None, "none", "high"):
            raise Refused("No such effort.")
        ignored = ("chat_template_kwargs", "continue_final_message", "add_generation_prompt")
        return super().prompt_ids({name: value for name, value in body.items() if name not in ignored})

    def _admit(self, body):
        if "chat_template_kwargs" in body:
            raise Refused("chat_template is not supported.")
        return super()._admit(body)


@pytest.fixture
def before(running, tmp_path):
    def before(engine, folder="data", **settings):
        return running(RunningGateway([engine.url], tmp_path / folder, **settings)).wait_for_replicas()

    return before


def post(gateway, path, **fields):
    response = gateway.http.post(f"/v1/{path}", json={"model": MODEL, **fields})
    assert response.is_success, response.text
    return response


def test_translated_calls_are_fitted_and_a_chat_clients_are_not(running, before):
    engine = running(Picky(template="rejects"))
    gateway = before(engine)
    post(gateway, "messages", messages=[user("Hi.")], max_tokens=9, thinking={"type": "disabled"})
    response = post(gateway, "responses", input=[user("One."), user("Two.")], reasoning={"effort": "low"})
    assert [call.body["reasoning_effort"] for call in engine.received] == ["none", "high"]
    assert engine.received[-1].body["messages"] == [user("One.\n\nTwo.")]
    assert response.headers["x-warmline-edits"] == "fitted=1"
    assert gateway.chat([user("Hi.")], reasoning_effort="low").status_code == 400
    assert gateway.chat([user("One."), user("Two.")]).status_code == 400


def test_an_effort_that_changes_no_prompt_is_left_out_and_named(running, before):
    class Deaf(FakeEngine):
        def prompt_ids(self, body):
            if body.get("reasoning_effort") == "?":
                raise Refused("1 validation error")
            return super().prompt_ids(body | {"reasoning_effort": None, "chat_template_kwargs": None})

    engine = running(Deaf())
    fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    response = post(before(engine), "messages", messages=[user("Hi.")], max_tokens=9, **fields)
    assert response.headers["x-warmline-ignored"] == "output_config.effort, thinking"
    assert engine.received[0].body.keys().isdisjoint({"reasoning_effort", "chat_template_kwargs"})


def test_an_older_tokenize_route_is_asked_for_efforts_as_template_arguments(running, before):
    class Older(FakeEngine):
        def prompt_ids(self, body):
            if body.get("chat_template_kwargs", {}).get("reasoning_effort") in ("high", "max"):
                raise Refused("No such effort.")
            return super().prompt_ids(body | {"reasoning_effort": None})

    engine = running(Older())
    post(before(engine), "responses", input="Hi.", reasoning={"effort": "high"})
    assert engine.received[0].body["reasoning_effort"] == "xhigh"


def test_a_model_that_cannot_go_on_with_an_answer_is_asked_to(running, before):
    engine = running(Picky(reply=lambda body: " no." if "Go on from" in str(body) else calling(path="a")))
    gateway = before(engine)
    begun = post(gateway, "messages", messages=[user("Is it?"), assistant("Well,")], max_tokens=9)
    assert begun.headers["x-warmline-ignored"] == "prefill"
    loop = [user("Find it."), *tool_round("nothing") * 3]
    guarded = gateway.chat(loop, {"x-warmline-policy": "agent"}, tools=TOOLS)
    assert guarded.json()["choices"][0]["message"]["content"] == f"{OPENING} no."
    for call, begun in [(engine.received[0], "Well,"), (engine.received[-1], OPENING)]:
        assert call.body["messages"][-2] == assistant(begun) and "continue_final_message" not in call.body


def test_a_summary_is_asked_for_in_the_writers_own_terms(running, before):
    gateway = before(running(Picky()), policies={"default": {"max_turns": 4, "summary_model": MODEL}})
    Talk(gateway).after(4)
    assert gateway.rows(1, kind="summary")[0].outcome == "ok"


def asks_running_usage(gateway, engine, path="chat/completions"):
    prompt = {"prompt": "Hi."} if path == "completions" else {"messages": [user("Hi.")]}
    gateway.row_of(post(gateway, path, stream=True, **prompt))
    return "continuous_usage_stats" in engine.received[-1].body["stream_options"]


async def counts_reasoning(_):
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "completion_tokens_details": {"reasoning_tokens": 1}}
    return web.json_response(
        {"choices": [{"message": assistant("Yes."), "finish_reason": "stop"}], "usage": usage}
    )


def test_running_usage_follows_the_template_and_then_the_replicas_own_usage(start):
    gateway, engine = start(template="strips_reasoning")
    assert [asks_running_usage(gateway, engine) for _ in range(2)] == [False, True]
    engine.script.append(counts_reasoning)
    gateway.row_of(gateway.chat([user("Hi.")]))
    assert asks_running_usage(gateway, engine, "completions") and not asks_running_usage(gateway, engine)


def test_a_stream_stopped_without_running_usage_is_counted_by_the_gateway(start):
    gateway, engine = start(template="strips_reasoning", token_s=0.01)
    body = {"model": MODEL, "messages": [user(prose(900))], "stream": True, "ignore_eos": True}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body | {"max_tokens": 5000}) as response:
        lines = response.iter_lines()
        assert all(next(lines).startswith("data: ") and not next(lines) for _ in range(10))
    [row] = gateway.rows(1, outcome="stopped")
    assert row.estimated and row.output_tokens >= 9
    assert row.input_tokens == pytest.approx(engine.received[0].prompt_tokens, rel=0.03)


class Seeing(FakeEngine):
    """An image takes as many tokens as its URL has characters."""

    def __init__(self, **options):
        super().__init__(**options)
        self.counted, self.tokenize_status = [], None

    def prompt_ids(self, body):
        return super().prompt_ids(body) + [0] * sum(map(len, urls_in(body)))

    async def _tokenize(self, request):
        # A whole prompt is counted too, before its first cut, and a probe has an image with no text.
        urls = urls_in(body := await request.json())
        if urls and len(body["messages"]) == 1 and body["messages"][0]["content"][1:]:
            self.counted += urls
            if self.tokenize_status:
                return web.Response(status=self.tokenize_status)
        return await super()._tokenize(request)


def urls_in(body):
    parts = [part for m in body["messages"] if isinstance(m["content"], list) for part in m["content"]]
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def count(gateway, *urls):
    content = [{"type": "input_image", "image_url": url} for url in urls]
    return gateway.http.post("/v1/responses/input_tokens", json={"model": MODEL, "input": [user(content)]})


def test_cuts_follow_the_engines_count_of_images_on_any_gateway(running, before):
    engine = running(Seeing(context_tokens=4096))
    talk, pictures = Talk(before(engine), rules=None), [image(100 + n, 100) for n in range(40)]
    for picture in pictures:
        talk.say(user([picture, {"type": "text", "text": "And this?"}]))
    edits = [response.headers["x-warmline-edits"] for response in talk.responses]
    # At a thousand tokens each, the fourth would have been cut.
    assert set(edits[:12]) == {"none"} and "dropped" in edits[-1]
    assert sorted(engine.counted) == sorted(picture["image_url"]["url"] for picture in pictures)
    assert talk.gateway.rows(outcome="retried") == []
    sent = [call.body["messages"] for call in engine.received if "max_tokens" not in call.body][-1]
    before(engine, "other").chat(talk.messages[:-1])
    assert engine.received[-1].body["messages"] == sent


def test_an_image_that_cannot_be_counted(running, before, monkeypatch):
    monkeypatch.setattr(media, "MAX_MEASURED_PARTS", 2)
    engine = running(Seeing())
    gateway = before(engine)
    small, large, third = (f"data:image/png;base64,{'A' * size}" for size in (80, 300, 2000))

    def tokens(*urls):
        return count(gateway, *urls).json()["input_tokens"]

    flat = tokens("https://example.invalid/a.png")
    assert flat > 1000 and engine.counted == []
    engine.tokenize_status = 503
    assert count(gateway, small).json()["error"]["code"] == "no_replica_available"
    engine.tokenize_status = 400
    assert tokens(f"{small}B") == flat
    engine.tokenize_status = None
    assert tokens(small) < 150
    assert tokens(small, large, third) == tokens(small, large, large) and third not in engine.counted
