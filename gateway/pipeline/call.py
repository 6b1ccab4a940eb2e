"""A client's call, as the decode stage found it."""

from msgspec import Struct

from gateway.protocol.request import Request
from gateway.upstream.model import ServedModel


class Call(Struct, frozen=True):
    tenant: str
    # Before and after it was scoped to its tenant and fitted to its model.
    as_sent: Request
    request: Request
    model: ServedModel
    policy_name: str
    # Whether it goes after interactive calls.
    batch: bool
    # When it came, by the wall clock and by the monotonic one.
    at_s: float
    started_s: float
