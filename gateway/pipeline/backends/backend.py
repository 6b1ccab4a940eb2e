"""What the retry loop needs of a model's servers, be they replicas or a provider's."""

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol

from gateway.prompt.composer import Prompt
from gateway.protocol.errors import ApiError, ReplicaFailed
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import Response

# The answer as the client asked for it, or whole, or whole and with the model kept from calling a tool.
# Or the rest of a stream that broke off.
Wanted = Literal["as_asked", "whole", "text", "rest"]


class Backend(Protocol):
    """For one call. Each attempt is begun, posted and ended, in that order."""

    # How an answer that is wanted as text is begun for the model.
    opening: str
    # The names of what the request gave and the server is not sent.
    ignored: set[str]

    @property
    def can_force_text(self) -> bool: ...

    @property
    def waited_s(self) -> float: ...

    async def begin(self, prompt: Prompt, wanted: Wanted, fits_output: bool) -> Attempt:
        """With `fits_output`, the answer's limit is what the context leaves."""

    def post(self, attempt: Attempt, changes: Mapping[str, Any]) -> AbstractAsyncContextManager[Response]:
        """`changes` are fields for the rest of an answer, which only a replica is asked for."""

    def on_first_token(self) -> None: ...

    def end(self, attempt: Attempt, failure: BaseException | None) -> None: ...

    async def recovers(self, failure: ApiError | ReplicaFailed, is_streaming: bool) -> bool:
        """Whether another attempt could go better."""
