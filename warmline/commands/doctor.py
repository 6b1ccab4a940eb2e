"""`warmline doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from warmline.commands.common import AsJson, Config, DataDir, Key, Replicas, Tokenizer, reported


def doctor(
    replica: Replicas = None,
    url: Annotated[
        str | None,
        typer.Option(help="A gateway to ask for its replicas.", show_default="http://127.0.0.1:8000"),
    ] = None,
    key: Key = None,
    config: Config = None,
    data_dir: DataDir = None,
    tokenizer: Tokenizer = None,
    request: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The JSON body of a typical chat request.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check replicas, templates and settings for what defeats the cache. A fault gives exit code 1."""
    import asyncio
    import logging

    from gateway.config.settings import SettingsError
    from serving.doctor import findings
    from serving.doctor.checkup import check_up
    from serving.doctor.samples import read_request
    from serving.doctor.target import find_target
    from serving.errors import ServingError

    # What the gateway's probes would log is in the findings.
    logging.getLogger("gateway").setLevel(logging.ERROR)
    flags = {"replicas": replica, "data_dir": data_dir, "tokenizer": tokenizer}
    with reported("doctor", SettingsError, ServingError, exit_code=2):
        sample = read_request(request) if request else None
        target = find_target({name: value for name, value in flags.items() if value}, config, url, key)
    found = asyncio.run(check_up(target, sample))
    typer.echo(findings.as_json(found) if as_json else findings.as_text(found))
    raise typer.Exit(int(findings.has_fault(found)))
