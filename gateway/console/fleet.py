"""The replicas as this gateway sees them now. It needs no store."""

from gateway.replicas.fleet import Fleet
from gateway.replicas.health import Replica
from gateway.schedule.placement import Load, Placer


def fleet_report(fleet: Fleet, placer: Placer, now_s: float) -> dict[str, object]:
    """`now_s` is monotonic."""
    return {
        "replicas": [
            _replica(replica, _state(replica, fleet), placer.loads[url], now_s)
            for url, replica in fleet.replicas.items()
        ]
    }


def _state(replica: Replica, fleet: Fleet) -> str:
    if replica.up and fleet.models.keys() & replica.cards:
        return "up"
    return "down" if replica.fault else "starting"


def _replica(replica: Replica, state: str, load: Load, now_s: float) -> dict[str, object]:
    residents = load.residents(now_s) if replica.up else {}
    return {
        "url": replica.url,
        "state": state,
        "fault": replica.fault,
        "models": list(replica.cards),
        "running_calls": load.running_calls,
        "queued_tokens": load.queued_tokens,
        "resident_conversations": len(residents),
        "resident_tokens": sum(residents.values()),
    }
