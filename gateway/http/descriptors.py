"""Fit the process's limit on open files to its limit on open requests, or else the other way round."""

import logging
import resource
from contextlib import suppress

from gateway.pipeline.inflight import RESERVE

log = logging.getLogger(__name__)

# For each open request: its connection and an idle one. Then one to an engine, for the reserve too.
_CONNECTIONS_EACH = 2
_FILES_EACH = _CONNECTIONS_EACH + 1 + RESERVE
# For probes and scrapes; and for the store, the log and health checks.
_SPARE_CONNECTIONS = 64
_SPARE_FILES = _SPARE_CONNECTIONS + 256


def max_connections(max_requests: int) -> int:
    return _CONNECTIONS_EACH * max_requests + _SPARE_CONNECTIONS


def make_room_for(max_requests: int) -> int:
    """Raise the soft limit, often only 1,024. Gives how many open requests the process can then hold."""
    needed = round(max_requests * _FILES_EACH) + _SPARE_FILES
    allowed, most = (
        needed if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if allowed < min(needed, most):
        # macOS has a ceiling below the hard limit that it reports.
        with suppress(ValueError, OSError):
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, most), hard))
            allowed = min(needed, most)
    if allowed >= needed:
        return max_requests
    fitting = max(1, int((allowed - _SPARE_FILES) / _FILES_EACH))
    log.warning(
        "max_open_requests is lowered from %d to %d: `ulimit -Hn` allows %d open files, and it needs %d",
        *(max_requests, fitting, allowed, needed),
    )
    return fitting
