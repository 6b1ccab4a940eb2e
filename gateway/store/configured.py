"""The store that the settings name."""

from gateway.config.settings import Settings, SettingsError
from gateway.store.folder import Store, StoreError, open_store


def open_configured_store(settings: Settings) -> Store:
    secret, url = (s.get_secret_value() if s else None for s in (settings.secret, settings.database_url))
    try:
        return open_store(settings.data_dir, secret, url)
    except StoreError as error:
        raise SettingsError(f"{'data_dir, database_url' if url else 'data_dir'}: {error}") from None
