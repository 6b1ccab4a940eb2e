"""`python -m serving.cpu MODEL`: one replica of the CPU engine."""

import logging
import os
import signal
import sys

from serving.cpu.settings import SettingsError, parse_settings


def main() -> None:
    settings = parse_settings(sys.argv[1:])
    # This runs at once while the model loads; later uvicorn drains first and raises the signal again.
    # A normal exit would tear torch down under the generation thread, and there is nothing to save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))

    logging.basicConfig(format="%(levelname)s %(asctime)s %(message)s", datefmt="%H:%M:%S")
    log = logging.getLogger("serving.cpu")
    log.setLevel(logging.INFO)
    log.warning("The CPU engine is for trying and testing Warmline. Serve real traffic with vLLM on a GPU.")

    # By default an OpenMP thread spins for milliseconds while it waits for its peer. When another process
    # has the peer's core, that is paid at every operation, and a prefill takes ten times as long.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # torch takes seconds to import, which `--help` and a mistyped flag should not wait for.
    from serving.cpu.server import create_server

    try:
        create_server(settings).run()
    except SettingsError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
