"""Ask a real model, after a cut, for ids that the cleared tool results held.

    python -m tests.support.recall GATEWAY_URL [GATEWAY_URL ...]

Each gateway gets the same conversations. Its model should have a context of 4,096 tokens.
"""

import json
import random
import string
import sys

import httpx

from tests.support.messages import prose, system, tool_round, user

CONVERSATIONS, LOOKUPS, QUESTIONS = 4, 13, 6
THINGS = ("kettle", "ladder", "violin", "tent", "mirror", "printer", "saddle", "globe", "drill", "lantern")
THINGS += ("hammock", "telescope", "blender")


def conversation(rng):
    """The messages, and for each thing the id of its order."""
    messages, ids = [system("You help a shop's staff. Answer briefly."), user("Look up today's orders.")], {}
    for thing in rng.sample(THINGS, LOOKUPS):
        ids[thing] = f"{rng.choice(string.ascii_uppercase)}{rng.randrange(10**5, 10**6)}"
        order = {"order_id": ids[thing], "item": thing, "ordered_on": f"2026-{rng.randint(10, 12)}-14"}
        order |= {"notes": prose(1400, rng.random()), "shelf_code": f"shelf_{rng.randrange(100)}"}
        call, result = tool_round(json.dumps(order), tag=thing)
        # Some templates do not render a call, so it is said in words too.
        messages += [call | {"content": f"I will look up the order for the {thing}."}, result]
    return [*messages, {"role": "assistant", "content": "I have looked them all up."}], ids


def right_answers(url):
    right = 0
    with httpx.Client(base_url=url, timeout=900, trust_env=False) as http:
        model = http.get("/v1/models").json()["data"][0]["id"]
        for seed in range(CONVERSATIONS):
            messages, ids = conversation(random.Random(seed))
            for thing in list(ids)[:QUESTIONS]:
                question = user(f"What is the order_id of the order for the {thing}?")
                body = {"model": model, "messages": [*messages, question], "max_tokens": 28, "temperature": 0}
                response = http.post("/v1/chat/completions", json=body).raise_for_status()
                edits = dict(edit.split("=") for edit in response.headers["x-warmline-edits"].split(", "))
                # The oldest results go first, so these are the ones that were asked about.
                assert int(edits["cleared"]) >= QUESTIONS and "dropped" not in edits, edits
                answer = response.json()["choices"][0]["message"]["content"]
                right += ids[thing] in answer
                print(f"{ids[thing]}: {answer!r}", file=sys.stderr)
    return right


if __name__ == "__main__":
    for url in sys.argv[1:]:
        print(f"{url}: {right_answers(url)} of {CONVERSATIONS * QUESTIONS} right")
