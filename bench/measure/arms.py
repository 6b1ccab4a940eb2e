"""The ways of serving that the bench compares, and the request that each makes of a call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.workloads.faults import slid, with_opening
from bench.workloads.model import Call
from bench.workloads.text import marker

CACHE_OFF, ROUND_ROBIN, STICKY, SLIDING, WARMLINE = NAMES = (
    "cache-off",
    "round-robin",
    "sticky",
    "sliding-window",
    "warmline",
)
# These send whole requests straight to the engines.
DIRECT = (CACHE_OFF, ROUND_ROBIN, STICKY)
SESSION_HEADER = "x-session-id"
NEW_SALTS = "The cache-off arm gives each call a new start and a new salt."


@dataclass(frozen=True)
class Arm:
    name: str
    # None yet for a router that the bench starts for each run.
    urls: Sequence[str]
    sticky: bool = False
    slides: bool = False
    # Every call starts unlike any other, so that a cache which cannot be turned off never hits.
    defeats_cache: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    # The peer of which this is one policy.
    program: str | None = None
    needs_load: bool = False

    def url(self, conversation: int, call: int) -> str:
        return self.urls[(conversation + (0 if self.sticky else call)) % len(self.urls)]


def direct_arms(replicas: Sequence[str]) -> list[Arm]:
    """The bench is their router. With one replica, round robin is sticky already."""
    arms = [Arm(ROUND_ROBIN, replicas)] if len(replicas) > 1 else []
    return [*arms, Arm(STICKY, replicas, sticky=True), Arm(SLIDING, replicas, sticky=True, slides=True)]


def builds_on(name: str, present: Sequence[str]) -> str | None:
    """The arm that this one adds one thing to, or the nearest to it that ran."""
    ladder = (CACHE_OFF, ROUND_ROBIN, STICKY)
    below = ladder[: ladder.index(name)] if name in ladder else ladder
    return next((each for each in reversed(below) if each in present), None)


@dataclass(frozen=True)
class Requests:
    """The requests of one run. Its mark opens each, and salts the cache, so that the run starts cold."""

    arm: Arm
    model: str
    window: int
    # Whether the server takes vLLM's own fields.
    is_vllm: bool
    mark: str = field(default_factory=marker)

    def body(self, call: Call) -> dict[str, Any]:
        mark = marker() if self.arm.defeats_cache else self.mark
        messages = slid(call.messages, self.window) if self.arm.slides else call.messages
        body = {
            **call.fields,
            "model": self.model,
            "messages": with_opening(messages, mark),
            "max_tokens": call.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if call.tools:
            # The tools stay in the prompt; "none" only keeps a parser from steering the output.
            body |= {"tools": call.tools, "tool_choice": "none"}
        return body | ({"ignore_eos": True, "cache_salt": mark} if self.is_vllm else {})

    def headers(self, conversation: int) -> dict[str, str]:
        """Routers that hash need a session."""
        return {**self.arm.headers, SESSION_HEADER: f"{self.mark.replace(' ', '-')}{conversation}"}
