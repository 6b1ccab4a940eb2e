"""The account of one call to an engine, or of one refusal. It holds no message text.

A field's name is also its column in the ledger, its tag in a spill file and its key in the API.
"""

import secrets
import time
from typing import Literal

from msgspec import Struct, field

from gateway.misses.causes import Cause


class Entry(Struct, gc=False):
    # The tries of one request, and the gateway's own work after it, share its id.
    request_id: str = field(default_factory=lambda: secrets.token_hex(12))
    at_s: float = field(default_factory=time.time)
    tenant: str | None = None
    model: str | None = None
    # A client's call, or the gateway's own: a written summary or a warmed cut.
    kind: Literal["client", "summary", "warm"] = "client"
    # `ok`, `stopped` (the client left, or the gateway shut down), `retried`, or the error's code or status.
    outcome: str = "stopped"
    policy: str | None = None
    # The gateway's id, and the client's own name if it gave one. Several conversations can share a name.
    conversation: str | None = None
    name: str | None = None
    # Both count from 1. The round is the call's place in its turn.
    turn: int | None = None
    round: int | None = None
    replica: str | None = None
    response_id: str | None = None
    sent_chars: int = 0
    # A keyed hash of the head, and its size.
    head: str | None = None
    head_tokens: int = 0

    # Input is the total, cached tokens included. The counts are the engine's unless `estimated`.
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    # Modelled: the cached tokens that were reloaded from the RAM tier and from the disk tier.
    ram_tokens: int = 0
    disk_tokens: int = 0
    # The input that no earlier call of the conversation had.
    distinct_tokens: int = 0
    # Kept out of the prompt by caps, and by cuts.
    capped_tokens: int = 0
    cut_tokens: int = 0

    queue_ms: int = 0
    first_token_ms: int | None = None
    elapsed_ms: int = 0
    # Modelled prefill time: spent, saved by the cache, and the part of that spent which the miss cost.
    prefill_s: float = 0.0
    saved_s: float = 0.0
    lost_s: float = 0.0
    # And the time that reloads took, which `saved_s` allows for.
    reload_s: float = 0.0

    cause: Cause | None = None
    lost_tokens: int = 0
    # Of the first difference, such as `messages[3]` or `tools[2]`, and the character in it.
    place: str | None = None
    character: int | None = None

    edits: str | None = None
    guard: str | None = None
    # Under an observing policy: the edits that were not made, the prefill that the cache would then have
    # saved, and the text that they would have removed.
    observed: str | None = None
    would_save_tokens: int | None = None
    would_remove_tokens: int = 0
    # What the cache would have saved with the `eager` policy's repairs too.
    would_save_eager_tokens: int = 0
    # The place of a tool result whose call is not in the request.
    orphaned_result: str | None = None

    # For a call that generates nothing: `embed`, `rerank`, `score`, `classify`, `pooling` or `tokenize`.
    task: str | None = None

    # The id of the API key.
    key: str | None = None
    # Its share of its replica's busy time, times the GPUs. None if that is unknown, as in an old row.
    gpu_s: float | None = None
    gpu_prefill_s: float | None = None
    gpu_decode_s: float | None = None
    # At the price of the time, if there was one.
    cost: float | None = None

    @property
    def metered_calls(self) -> int:
        return int(self.gpu_s is not None)

    @property
    def unpriced_gpu_s(self) -> float | None:
        return self.gpu_s if self.cost is None else 0.0

    @property
    def is_shortened(self) -> bool:
        return self.capped_tokens > 0 or self.cut_tokens > 0
