"""A replica's modelled cache, handed to a gateway that has not seen it fill."""

from gateway.schedule.claims import Claims
from gateway.schedule.news import Cache, Cached
from gateway.schedule.replica_state import ReplicaState
from gateway.schedule.request import Outcome
from gateway.schedule.residency import CachedHead, Resident, Zone

# Two gateways hear of one call's end at about the same time.
_SAME_CALL_S = 1.0


def describe(state: ReplicaState, now_s: float, most: int) -> Cache:
    residents = [each for each in state.residency.known.values() if each.zone is not Zone.EVICTED]
    return Cache(state.capacity.learned, [c for each in residents[-most:] if (c := _cached(each, now_s))])


def adopt(state: ReplicaState, claims: Claims, cache: Cache, now_s: float) -> None:
    """Take what is newer than this gateway's own knowledge."""
    state.capacity.adopt(cache.learned)
    residency = state.residency
    for each in cache.conversations:
        known, since_s = residency.known.get(each.conversation), now_s - each.idle_s
        if known and (known.calls or known.idle_since_s > since_s - _SAME_CALL_S):
            continue
        resident = residency.start(each.conversation, each.tenant, CachedHead(each.head, each.head_tokens), 0)
        resident.rank = each.rank
        residency.finish(
            resident, each.tokens, Outcome(each.sequel, guessed=each.guessed), since_s, each.claim_s
        )
        claims.watch(state, resident)
        state.last_release_s = max(state.last_release_s, since_s)
    residency.evict_down_to(state.capacity.tokens)


def _cached(resident: Resident, now_s: float) -> Cached | None:
    conversation, (head, head_tokens) = resident.conversation, resident.head
    if not isinstance(conversation, str) or not isinstance(head, bytes):
        return None
    until_s, since_s = resident.claim_until_s, resident.idle_since_s
    return Cached(
        conversation,
        resident.tenant,
        head,
        head_tokens,
        resident.tokens if resident.active else resident.tokens - resident.lost_tokens,
        resident.rank,
        resident.sequel,
        resident.guessed,
        # One that is on its first call has never been idle.
        now_s - since_s if since_s else 0.0,
        0.0 if until_s is None else until_s - since_s,
    )
