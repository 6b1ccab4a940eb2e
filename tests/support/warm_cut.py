"""Time to first token at a cut, warmed and not, against that of the ordinary calls in the same chats.

python -m tests.support.warm_cut --replica URL
"""

import argparse
import json
import tempfile
import time
import uuid
from statistics import median

from tests.fakes.background import wait_until
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, user

_WINDOW = {"max_turns": 12, "keep_turns": 8, "every_turns": 4}
POLICIES = {"warmed": _WINDOW, "unwarmed": _WINDOW | {"warm_cuts": False}}


def first_token_s(gateway, policy, turns):
    """Of each call after the first, by whether it was cut."""
    model = gateway.http.get("/v1/models").json()["data"][0]["id"]
    body = {
        "model": model,
        "stream": True,
        "max_tokens": 16,
        "temperature": 0,
        "cache_salt": uuid.uuid4().hex,
    }
    messages, cuts, times_s = [system(prose(600))], "", {False: [], True: []}
    for turn in range(turns):
        messages.append(user(prose(300, turn)))
        request = {"json": body | {"messages": messages}, "headers": {"x-warmline-policy": policy}}
        started_s = time.perf_counter()
        with gateway.http.stream("POST", "/v1/chat/completions", **request) as response:
            # The gateway holds the headers back until the first token.
            took_s = time.perf_counter() - started_s
            events = [
                line[6:] for line in response.raise_for_status().iter_lines() if line.startswith("data: {")
            ]
        messages.append(
            assistant("".join(json.loads(e)["choices"][0]["delta"].get("content") or "" for e in events))
        )
        before, cuts = cuts, response.headers["x-warmline-edits"]
        if turn:
            times_s[cuts not in (before, "none")].append(took_s)
        # The user's pause.
        gateway.row_of(response)
        wait_until(gateway.has_no_background_work, timeout_s=600)
    return times_s


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replica", required=True)
    parser.add_argument("--turns", type=int, default=29)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RunningGateway([options.replica], folder, policies=POLICIES, health_interval_s=2) as gateway,
    ):
        for policy in POLICIES:
            times_s = first_token_s(gateway.wait_for_replicas(), policy, options.turns)
            ordinary_s = median(times_s[False])
            ratios = [round(took_s / ordinary_s, 2) for took_s in times_s[True]]
            print(json.dumps({"policy": policy, "ordinary_s": round(ordinary_s, 3), "cut_ratios": ratios}))


if __name__ == "__main__":
    main()
