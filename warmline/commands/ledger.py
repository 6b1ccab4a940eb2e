"""How `usage`, `explain` and `forget` reach the ledger: in its database, or through a running gateway."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmline.commands.admin import Failure, ask_gateway
from warmline.commands.common import reported

if TYPE_CHECKING:
    import sqlalchemy

Url = Annotated[str | None, typer.Option(help="Ask this running gateway instead of reading its database.")]


@contextmanager
def stored(
    command: str, data_dir: Path | None, config: Path | None
) -> Iterator[tuple["sqlalchemy.Engine", Path]]:
    """The database and the data folder that a gateway with these settings would use."""
    from gateway.config.settings import SettingsError
    from gateway.config.sources import load_settings
    from gateway.store.folder import StoreError, existing_database

    with reported(command, SettingsError, exit_code=2):
        settings = load_settings({"data_dir": data_dir} if data_dir else {}, config, needs_replicas=False)
    url = settings.database_url.get_secret_value() if settings.database_url else None
    with reported(command, StoreError), existing_database(settings.data_dir, url) as database:
        yield database, settings.data_dir


def let_gateways_notice() -> None:
    """So that a script's next line finds the change in force."""
    from gateway.tenants.key_store import POLL_S

    time.sleep(1.5 * POLL_S)


@dataclass(frozen=True)
class Source:
    command: str
    data_dir: Path | None
    config: Path | None
    url: str | None
    key: str | None

    def report(self, name: str, **parameters: Any) -> dict[str, Any]:
        body = b"".join(self.read(name, **parameters))
        with reported(self.command, Failure):
            try:
                return dict(json.loads(body))
            except (ValueError, TypeError):
                raise Failure("--url did not answer as a Warmline gateway does") from None

    def read(self, name: str, **parameters: Any) -> Iterator[bytes]:
        """What the admin route of this name answers."""
        if self.url is not None and self.data_dir:
            raise typer.BadParameter("give --url or --data-dir, not both")
        given = {parameter: value for parameter, value in parameters.items() if value is not None}
        with reported(self.command, Failure):
            yield from (
                self._stored(name, given)
                if self.url is None
                else ask_gateway(self.url, self.key, name, given)
            )

    def _stored(self, name: str, parameters: Mapping[str, Any]) -> Iterator[bytes]:
        from gateway.ledger.reports import questions
        from gateway.ledger.reports.explain import BadQuery, NotFound
        from gateway.ledger.write.spill import Spill, rows_in

        with (
            stored(self.command, self.data_dir, self.config) as (database, folder),
            reported(self.command, NotFound),
            reported(self.command, BadQuery, exit_code=2),
        ):
            if waiting := sum(map(rows_in, Spill(folder).left_behind())):
                typer.echo(
                    f"{waiting:,} rows are left out until a gateway loads them from {folder}.", err=True
                )
            if name == "transcript":
                yield from questions.transcript(database, parameters)
            else:
                yield json.dumps(questions.report(database, name, parameters)).encode()
