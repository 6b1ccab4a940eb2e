"""The models that a caller may use. The list of models, one model's card and a call all ask here."""

from gateway.config.keys import Caller
from gateway.config.settings import Settings
from gateway.protocol.model_tasks import Task, wrong_kind
from gateway.upstream.fleet import Fleet


def needs_salt(settings: Settings, caller: Caller) -> bool:
    return caller.keyed and not settings.shares_cache(caller.tenant)


def usable_names(settings: Settings, fleet: Fleet, caller: Caller, task: Task | None = None) -> list[str]:
    names, salted = fleet.names(settings), needs_salt(settings, caller)
    visible = filter(settings.tenant(caller.tenant).may_use, names)
    if task:
        visible = filter(lambda name: task in fleet.models[names[name]].tasks, visible)
    return [name for name in visible if not salted or fleet.can_salt(names[name], caller.tenant)]


def model_named(name: str, settings: Settings, fleet: Fleet, caller: Caller, task: Task | None = None) -> str:
    """The served model that a name stands for. A refusal lists only usable names."""
    fleet.require_models(settings, name, caller.tenant)
    tenant, model = settings.tenant(caller.tenant), settings.unaliased(name)
    if model not in fleet.models or not tenant.may_use(name):
        raise tenant.model_refusal(name, usable_names(settings, fleet, caller))
    if task and task not in (tasks := fleet.models[model].tasks):
        others = usable_names(settings, fleet, caller, task)
        raise wrong_kind(name, task, tasks, others)
    if needs_salt(settings, caller):
        fleet.check_salted(model, caller.tenant)
    return model
