"""What the retry loop needs of a model's servers, be they replicas or a provider's."""

from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from gateway.protocol.errors import ApiError, ReplicaFailed
from gateway.upstream.client import Response

# The answer as the client asked for it, or whole, or whole and with the model kept from calling a tool.
Wanted = Literal["as_asked", "whole", "text"]


class Backend(Protocol):
    """For one call."""

    # How an answer that is wanted as text is begun for the model.
    opening: str

    @property
    def can_force_text(self) -> bool: ...

    def attempt(self, wanted: Wanted) -> AbstractAsyncContextManager[Response]:
        """Make one try, and add it to the call's attempts."""

    def on_first_token(self) -> None: ...

    async def recovers(self, failure: ApiError | ReplicaFailed) -> bool:
        """Whether another try could go better."""
