"""Errors, in OpenAI's shape and in Anthropic's."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

_OVERFLOW = re.compile(r"maximum (context|model) length")
# vLLM's words for a prompt that is exactly as long as the context.
_NO_ROOM = "max_tokens must be at least 1, got 0"
_REQUESTED_OUTPUT = re.compile(r"you requested [1-9]\d* output tokens")
_KINDS = {
    401: "authentication_error",
    402: "insufficient_quota",
    403: "permission_error",
    429: "rate_limit_error",
}
_ANTHROPIC_KINDS = _KINDS | {
    402: "billing_error",
    404: "not_found_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param
        self.headers = headers or {}
        self.details: Mapping[str, str] = {}

    def body(self) -> bytes:
        return msgspec.json.encode(self.for_openai())

    def body_for(self, path: str, request_headers: Mapping[str, str], request_id: str | None = None) -> bytes:
        """Both APIs have `/v1/models`, where only the headers tell who asks."""
        is_anthropic = path.startswith("/v1/messages") or (
            path.startswith("/v1/models") and "anthropic-version" in request_headers
        )
        return msgspec.json.encode(self.for_anthropic(request_id) if is_anthropic else self.for_openai())

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self, request_id: str | None) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        error = {"type": kind, "message": self._anthropic_message(), "code": self.code}
        details = {"details": self.details} if self.details else {}
        return {"type": "error", "error": error | details, "request_id": request_id}

    def _anthropic_message(self) -> str:
        return self.message


class ContextOverflow(ApiError):
    def __init__(self, message: str, param: str) -> None:
        super().__init__(400, message, code="context_length_exceeded", param=param)
        # Older vLLM refuses a prompt that fits if `max_tokens` does not fit after it.
        self.counts_output = bool(_REQUESTED_OUTPUT.search(message))
        self.sizes = ""

    def _anthropic_message(self) -> str:
        # At these words Claude Code compacts its history, and the sizes tell it by how much.
        return f"prompt is too long: {self.sizes}{self.message}"


class ClientLeft(Exception):
    pass


class ReplicaFailed(Exception):
    """A replica could not answer a call that another one might."""


class ReplicaUnreachable(ReplicaFailed):
    """The call never reached the replica."""


class ReplicaStopped(ReplicaFailed):
    """It ended the call as vLLM does when it is told to stop, which is no crash."""


class ReplicaDeclined(ReplicaFailed):
    """The replica is sound, but full, or no longer has the adapter."""


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, code="invalid_value", param=param)


def too_large(message: str, param: str | None = None) -> ApiError:
    return ApiError(413, message, code="request_too_large", param=param)


def too_deep() -> ApiError:
    return ApiError(400, "The body's JSON is nested too deeply.", code="invalid_json")


def internal_error() -> ApiError:
    return ApiError(500, "The gateway failed; its log has the cause.", code="internal_error")


def unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="no_replica_available", headers={"retry-after": "1"})


class EngineError(msgspec.Struct):
    message: str = ""
    param: str | None = None
    code: int | str | None = None


def from_engine(status: int, error: EngineError | str | None, prompt_field: str) -> ApiError | ReplicaFailed:
    """Tell a refusal that is the client's to fix from a failure that is the replica's."""
    # 401 and 403 are about the gateway's own key, and 404 about a model that the replica had listed.
    if status not in (400, 413, 415, 422):
        return ReplicaFailed(f"answered with status {status}")
    if not isinstance(error, EngineError):
        error = EngineError(error or f"The engine refused the request with status {status}.")
    if _NO_ROOM in error.message[:200]:
        return ContextOverflow("The prompt fills the model's maximum context length.", prompt_field)
    if error.code == "context_length_exceeded" or _OVERFLOW.search(error.message[:200]):
        return ContextOverflow(error.message, prompt_field)
    return ApiError(400 if status == 422 else status, error.message, param=error.param)
