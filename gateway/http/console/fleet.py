"""The replicas as this gateway sees them now. It needs no store."""

from gateway.cluster.admission import Admission
from gateway.schedule.scheduler import Load
from gateway.schedule.tiers import Tiers
from gateway.upstream.fleet import Fleet
from gateway.upstream.providers.model import HostedModel
from gateway.upstream.replicas.health import Replica


async def fleet_report(fleet: Fleet, admission: Admission) -> dict[str, object]:
    loads = await admission.loads()
    return {
        "waiting_calls": admission.waiting_calls,
        "replicas": [_replica(replica, fleet, loads[url]) for url, replica in fleet.replicas.items()],
        "hosted": [_hosted(model) for model in fleet.hosted.values()],
    }


def _hosted(model: HostedModel) -> dict[str, object]:
    """It is never probed, so its state is that of its latest call."""
    return {
        "name": model.name,
        "replica": model.stand_in.url,
        "provider": model.hosting.provider,
        "state": "down" if model.fault else "up" if model.was_called else "unused",
        "fault": model.fault and f"it {model.fault}",
        "running_calls": model.running_calls,
    }


def replica_row(replica: Replica, fleet: Fleet) -> dict[str, object]:
    """What every listing of the replicas says of one."""
    if replica.up and fleet.models.keys() & replica.cards:
        state = "cordoned" if replica.cordoned else "up"
    else:
        state = "down" if replica.outlier_detector.fault else "starting"
    return {
        "url": replica.url,
        "state": state,
        "fault": replica.fault,
        "models": list(replica.cards),
        "kv_tokens": replica.kv_tokens,
    }


def _tiers(tiers: Tiers | None) -> dict[str, object] | None:
    return tiers and {"gpu_tokens": tiers.gpu_tokens, "ram_tokens": tiers.ram_tokens, "disk": tiers.has_disk}


def _replica(replica: Replica, fleet: Fleet, load: Load) -> dict[str, object]:
    return replica_row(replica, fleet) | {"tiers": _tiers(replica.tiers), **load._asdict()}
