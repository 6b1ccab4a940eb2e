"""What the gateways' ledgers say of a replay's calls."""

import time
from collections.abc import Collection
from typing import NamedTuple

import httpx
import msgspec

# A row is written once its cause is settled, which can take a look at the replica.
_SETTLING_LIMIT_S = 30


class Receipt(NamedTuple):
    """What finds an answered call in a ledger."""

    gateway_url: str
    conversation: str
    request_id: str


class Row(msgspec.Struct):
    request_id: str
    kind: str
    outcome: str
    cause: str | None
    input_tokens: int
    cached_tokens: int
    lost_tokens: int


class _Conversation(msgspec.Struct):
    calls: list[Row]


class _Explained(msgspec.Struct):
    conversations: list[_Conversation]


def rows_of(http: httpx.Client, receipts: Collection[Receipt]) -> dict[str, Row] | None:
    """By request id. None if a gateway does not show its ledger to this key, or has lost a row."""
    rows, missing, deadline_s = dict[str, Row](), set(receipts), time.monotonic() + _SETTLING_LIMIT_S
    while missing:
        if time.monotonic() > deadline_s:
            return None
        for url, conversation in {receipt[:2] for receipt in missing}:
            try:
                reply = http.get(f"{url}/admin/explain", params={"conversation": conversation})
                if reply.status_code == httpx.codes.NOT_FOUND and b"not_found" in reply.content:
                    continue
                found = msgspec.json.decode(reply.raise_for_status().content, type=_Explained)
            except (httpx.HTTPError, msgspec.DecodeError):
                return None
            calls = (row for each in found.conversations for row in each.calls)
            rows |= {
                row.request_id: row for row in calls if row.kind == "client" and row.outcome != "retried"
            }
        if missing := {receipt for receipt in missing if receipt.request_id not in rows}:
            time.sleep(0.05)
    return {receipt.request_id: rows[receipt.request_id] for receipt in receipts}
