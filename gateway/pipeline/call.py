"""A client's call, as the decode stage found it."""

from collections.abc import Mapping

from msgspec import Raw, Struct

from gateway.prompt.edits import Edits
from gateway.protocol.passthrough import Passthrough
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

    def with_left_out(self, edits: Edits) -> Edits:
        """A prompt's edits, and what was left out before it was shaped."""
        if not (left_out := self.request.left_out):
            return edits
        return edits._replace(unreadable=left_out.unreadable_parts, hosted_tools=len(left_out.hosted_tools))


class PassthroughCall(Struct, frozen=True):
    tenant: str
    request: Passthrough
    # The served model, and the request's fields as they were scoped to the tenant.
    model: str
    fields: Mapping[str, Raw]
    # Whether it may only go where a `cache_salt` keeps its tenant apart.
    salted: bool
    batch: bool
    # An estimate, until a server has counted.
    tokens: int
    # The same for each sending of the request.
    key: bytes
