"""The largest head that each model was sent lately, from the ledger."""

import time

from sqlalchemy import func, select

from gateway.config.settings import Settings
from gateway.store.folder import existing_database
from gateway.store.ledger_tables import DAY_S, heads


def largest_heads(settings: Settings) -> dict[str, int]:
    """Tokens by model, over today and yesterday. Raises `StoreError`."""
    query = (
        select(heads.c.model, func.max(heads.c.head_tokens // heads.c.calls))
        .where(heads.c.day >= int(time.time() // DAY_S) - 1)
        .group_by(heads.c.model)
    )
    url = settings.database_url.get_secret_value() if settings.database_url else None
    with existing_database(settings.data_dir, url) as database, database.connect() as connection:
        return {model: int(tokens) for model, tokens in connection.execute(query)}
