"""Why a call reused less than it could, whose doing that is, and what to do about it."""

from typing import Literal, NamedTuple

Cause = Literal[
    "cold",
    "model_changed",
    "system_changed",
    "tools_changed",
    "parameters_changed",
    "history_edited",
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
    "model_changed": Explanation("client", "Keep a conversation on one model."),
    "system_changed": Explanation(
        "client",
        "Wrap what changes in <volatile>...</volatile>, or send it in the latest message. "
        "A clock needs neither: it is moved after two such misses.",
    ),
    "tools_changed": Explanation("client", "Send the same tools on every call; limit them with tool_choice."),
    "parameters_changed": Explanation("client", "Keep this parameter the same throughout a conversation."),
    "history_edited": Explanation("client", "Send earlier messages exactly as they were first sent."),
    "client_window": Explanation("client", "Send the whole history, and let the gateway's policy cut it."),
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
