"""`helm test`: check.py URL MODEL... Each model must stream two turns, the second from its cache.

A pooling model must answer one call.
"""

import json
import os
import sys
import uuid

import httpx


def stream(http: httpx.Client, model: str, messages: list[dict[str, str]]) -> tuple[str, int, int]:
    """The answer, the tokens sent, and those that were cached."""
    body = {"model": model, "messages": messages, "max_tokens": 8, "stream": True}
    response = http.post("/v1/chat/completions", json=body | {"stream_options": {"include_usage": True}})
    events = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    if events[-1:] != ["[DONE]"]:
        sys.exit(f"{model}: no whole answer ({response.status_code}): {response.text[-500:]}")
    chunks = [json.loads(event) for event in events[:-1]]
    text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
    usage = chunks[-1]["usage"]
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return text, usage["prompt_tokens"], cached_tokens


def main(url: str, *models: str) -> None:
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        if (status := http.get("/v1/models").status_code) != 401:
            sys.exit(f"a call without a key got {status}, not 401")
        http.headers["authorization"] = f"Bearer {os.environ['API_KEY'].strip()}"
        for model in models:
            if "pooling" in http.get(f"/v1/models/{model}").json().get("tasks", ()):
                response = http.post("/pooling", json={"model": model, "input": "Hello."})
                if not response.is_success:
                    sys.exit(f"{model}: no answer ({response.status_code}): {response.text[-500:]}")
                print(f"{model}: it answers as a pooling model")
                continue
            # New each time, and longer than the large blocks of hybrid models.
            messages = [{"role": "user", "content": f"{uuid.uuid4()}{' again' * 1500}. Say hello."}]
            answer, _, _ = stream(http, model, messages)
            messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Go on."}]
            _, sent_tokens, cached_tokens = stream(http, model, messages)
            print(f"{model}: {cached_tokens} of the second turn's {sent_tokens} tokens were cached")
            if not cached_tokens:
                sys.exit(f"{model}: its cache is not used; `warmline doctor` can tell why")


main(*sys.argv[1:])
