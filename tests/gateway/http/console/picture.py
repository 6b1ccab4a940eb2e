"""Send scripted traffic through a gateway to the given engines, and take the README's picture.

python -m tests.gateway.http.console.picture PICTURE.png REPLICA_URL...

The calls are made within minutes. The ledger files them over a day, so that the charts have a shape.
"""

import argparse
import random
import tempfile
from pathlib import Path

from msgspec.structs import replace

from gateway.store.ledger_tables import HOUR_S
from tests.fakes.background import wait_until
from tests.support.browser import Console, chromium
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, user

NAMES = {"coding": "build", "support": "ticket", "search": "query", "reports": "digest"}
KEYS = {tenant: f"{tenant}-0123456789abcdef" for tenant in (*NAMES, "nightly", "ops")}
SETTINGS = {
    "keys": [f"{tenant}:{key}" + ":admin" * (tenant == "ops") for tenant, key in KEYS.items()],
    "policies": {"brief": {"max_messages": 10}},
    "health_interval_s": 2,
    "gpu_hour_price": 2.5,
}


def converse(gateway, model, tenant, number, turns):
    """Each tenant but `coding` has a habit that costs it the cache."""
    headers = {"x-api-key": KEYS[tenant], "x-session-id": f"{NAMES[tenant]}-{number}"}
    headers |= {"x-warmline-policy": "brief"} if tenant == "support" else {}
    instructions, history = prose(1500, tenant), []
    for turn in range(turns):
        history.append(user(prose(300, f"{number} {turn}")))
        if tenant == "search" and turn % 3 == 2:
            instructions = f"{instructions[:500]} {prose(1000, f'{number} passages {turn}')}"
        if tenant == "reports" and turn == 3:
            history[2] = user(prose(300, f"{number} redacted"))
        sent = history[-5:] if tenant == "reports" and turn == turns - 1 else history
        options = {"model": model, "max_tokens": 12 if tenant == "coding" else 4, "temperature": 0}
        reply = gateway.chat([system(instructions), *sent], headers, **options)
        history.append(assistant(reply.raise_for_status().json()["choices"][0]["message"]["content"]))


def send_traffic(gateway):
    rng, record = random.Random(1), gateway.app.ledger.record
    model = gateway.http.get("/v1/models", headers={"x-api-key": KEYS["ops"]}).json()["data"][0]["id"]
    for hours_ago in reversed(range(24)):
        gateway.app.ledger.record = lambda e, ago_s=hours_ago * HOUR_S: record(
            replace(e, at_s=e.at_s - ago_s)
        )
        for tenant in rng.sample(list(NAMES), 4 if hours_ago == 0 else rng.choice([1, 1, 2])):
            converse(gateway, model, tenant, rng.randrange(1000, 10_000), rng.randint(5, 8))
        if hours_ago % 6 == 0:
            gateway.chat([user("Any news?")], {"x-api-key": KEYS["nightly"]}, model="a-retired-model")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("replicas", nargs="+")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RunningGateway(options.replicas, Path(folder), **SETTINGS) as gateway,
        chromium() as browser,
    ):
        send_traffic(gateway.wait_for_replicas())
        wait_until(gateway.has_no_background_work, timeout_s=150)
        with Console(browser, gateway.url, KEYS["ops"]) as console:
            console.open().page.screenshot(path=options.picture, full_page=True)


if __name__ == "__main__":
    main()
