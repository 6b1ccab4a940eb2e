"""Why a call reused less than it could, whose doing that is, and what to do about it."""

from typing import Literal, NamedTuple

Cause = Literal[
    "cold",
    "head_differs",
    "model_changed",
    "system_changed",
    "tools_changed",
    "parameters_changed",
    "history_edited",
    "reasoning_dropped",
    "client_window",
    "cut",
    "moved",
    "template_rewrote",
    "date_changed",
    "evicted",
    "replica_restarted",
]


class Explanation(NamedTuple):
    party: Literal["none", "client", "gateway", "engine"]
    remedy: str


CAUSES: dict[Cause, Explanation] = {
    "cold": Explanation("none", "None: this is a conversation's first call."),
    "head_differs": Explanation(
        "client",
        "Put what conversations share in the system prompt, and what differs after it: in a second system "
        "message, or in the first user message. An id or a time in the system prompt is moved after a few "
        "such misses, and under the `eager` policy also in a request that has none.",
    ),
    "model_changed": Explanation("client", "Keep a conversation on one model."),
    "system_changed": Explanation(
        "client",
        "Send what changes in the latest message. Or have the gateway move it there: wrap it in "
        "<volatile>...</volatile>, give the policy a `volatile` pattern for it, or use the `eager` policy. "
        "A time, an id or a counter needs none of these: it is moved after two or three such misses.",
    ),
    "tools_changed": Explanation(
        "client",
        "Send the same tools on every call; limit them with tool_choice. If the client loads tools later, "
        "this model needs them at the prompt's front: have it load them all at the start.",
    ),
    "parameters_changed": Explanation("client", "Keep this parameter the same throughout a conversation."),
    "history_edited": Explanation(
        "client",
        "Send earlier messages exactly as they were first sent. "
        "For a client that blanks old results, use the `eager` policy.",
    ),
    "reasoning_dropped": Explanation(
        "client", "Send each reply back with its reasoning, which this model's template keeps."
    ),
    "client_window": Explanation(
        "client", "Send the whole history, and let the gateway's policy cut it. Or use the `eager` policy."
    ),
    "cut": Explanation(
        "gateway",
        "Cut less often: raise the policy's ceilings, have a cut keep less, or serve a longer context.",
    ),
    "moved": Explanation(
        "gateway", "Its replica was down, failed or was full: see the log, or add replicas."
    ),
    "template_rewrote": Explanation(
        "engine", "Run `warmline doctor`, and serve an append-only chat template."
    ),
    "date_changed": Explanation(
        "engine", "None: the chat template tells the model today's date, which costs one miss a day."
    ),
    "evicted": Explanation(
        "engine",
        "Add KV memory, KV offloading or replicas. A hosted model's cache expires: see its cache_ttl.",
    ),
    "replica_restarted": Explanation("engine", "Find why the replica restarted in its log."),
}
