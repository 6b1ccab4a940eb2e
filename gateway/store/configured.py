"""The store that the settings name."""

from gateway.config import Settings, SettingsError
from gateway.store.folder import Store, StoreError, open_store


def open_configured_store(settings: Settings) -> Store:
    try:
        return open_store(settings.data_dir, settings.secret.get_secret_value() if settings.secret else None)
    except StoreError as error:
        raise SettingsError(f"data_dir: {error}") from None
