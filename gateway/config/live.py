"""The settings in force in a running gateway."""

from collections.abc import Callable
from functools import cache

from gateway.config.settings import RELOADED, Settings, SettingsError
from gateway.config.tenant import Tenant


class LiveSettings:
    """A part that uses a setting marked `RELOADS` reads `current` each time, or listens with `on_change`.

    A call takes `current` once, as it begins. Only the event loop may call `replace`.
    """

    def __init__(self, settings: Settings) -> None:
        self.current, self._tenant = settings, cache(settings.tenant)
        self._listeners: list[Callable[[Settings], None]] = []

    def tenant(self, name: str) -> Tenant:
        return self._tenant(name)

    def on_change(self, listener: Callable[[Settings], None]) -> None:
        self._listeners.append(listener)

    def replace(self, wanted: Settings) -> list[str]:
        """Take the settings that reload, and name those that changed. With `SettingsError`, none is taken."""
        settings = self.current.model_copy(update={name: getattr(wanted, name) for name in RELOADED})
        try:
            settings.check_hosted_names()
            for alias, target in settings.aliases.items():
                if target in wanted.hosted and target not in settings.hosted:
                    raise ValueError(f"aliases: {alias!r} stands for a new hosted model")
        except ValueError as error:
            raise SettingsError(f"{error}, and a change to `hosted` needs a restart") from None
        if changed := differing(self.current, settings):
            self.current, self._tenant = settings, cache(settings.tenant)
            for listener in self._listeners:
                listener(settings)
        return changed


def differing(one: Settings, other: Settings) -> list[str]:
    def value(settings: Settings, name: str) -> object:
        # A tenant's limit that is set to 0 compares equal to one that is left to `tenant_defaults`.
        if name == "tenants":
            return {tenant: (own, own.model_fields_set) for tenant, own in settings.tenants.items()}
        return getattr(settings, name)

    return [name for name in Settings.model_fields if value(one, name) != value(other, name)]
