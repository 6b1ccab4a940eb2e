"""A provider's errors. Only a refusal of the request keeps its words, since the others name the account."""

import re

import msgspec
from msgspec import Struct

from gateway.protocol.errors import ApiError, ContextOverflow
from gateway.protocol.jsontext import UNREADABLE

_OVERFLOW = re.compile(
    r"prompt is too long|exceeds? (the )?context (window|limit)|maximum (context|model) length"
    r"|max_tokens must be at least 1, got 0|cannot be greater than max_model_len"
)
_COUNTS_OUTPUT = re.compile(r"max_tokens`? exceed|in the completion|greater than max_model_len")
_SPENT = re.compile(
    r"credit balance is too low|reached your specified .{0,40}usage limits|insufficient_quota"
)
_BOUND = "bound to a different conversation"
_STALE = re.compile(
    rf"{_BOUND}|invalid `?(signature|data)`? in `?(redacted_)?thinking|thinking.{{0,80}}cannot be modified"
)
# For an error inside a stream, by its code or else its type.
_STATUSES = {
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "insufficient_quota": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "overloaded_error": 529,
}
_ADVICE = {401: "check its key", 402: "its account has no credit", 403: "check its key's rights"}


class Problem(Struct):
    message: str | None = None
    type: str | None = None
    code: str | int | None = None
    param: str | None = None


class _ErrorBody(Struct):
    error: Problem


class ProviderError(ApiError):
    """Not the request's fault."""

    def __init__(self, status: int, code: str, fault: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(status, f"The model's provider {fault}.", code=code, headers=headers)
        self.fault = fault


class ProviderFailed(ProviderError):
    def __init__(self, fault: str, may_retry: bool = True) -> None:
        super().__init__(502, "provider_failed", fault)
        self.may_retry = may_retry


class StaleThinking(ApiError):
    """Thinking that was sent back is refused."""

    @property
    def is_bound(self) -> bool:
        return _BOUND in self.message


def problem_in(body: bytes) -> Problem:
    try:
        return msgspec.json.decode(body, type=_ErrorBody).error
    except UNREADABLE:
        return Problem()


def error_of(problem: Problem, status: int | None = None, retry_after: str = "") -> ApiError:
    """An error inside a stream has no status."""
    if status is None:
        named = _STATUSES.get(str(problem.code)) or _STATUSES.get(problem.type or "", 500)
        status = problem.code if isinstance(problem.code, int) else named
    message = problem.message or f"The provider refused the request with status {status}."
    words = f"{problem.code} {message[:500]}".lower()
    if status in (400, 429) and _SPENT.search(words):
        status = 402
    if status in (400, 413, 415, 422):
        return _refusal(problem, status, message, words)
    if status == 429:
        headers = {"retry-after": retry_after if re.fullmatch(r"[0-9]{1,6}", retry_after) else "1"}
        return ProviderError(429, "provider_rate_limited", "is limiting the rate of calls", headers)
    if status >= 500 or status in (408, 409):
        return ProviderFailed(f"answered with status {status}")
    advice = _ADVICE.get(status, "check its `base_url` and `model`")
    fault = f"answered with status {status}; for the operator: {advice}"
    # Both SDKs would otherwise retry a 502.
    return ProviderError(502, "provider_refused", fault, {"x-should-retry": "false"})


def _refusal(problem: Problem, status: int, message: str, words: str) -> ApiError:
    if problem.code == "context_length_exceeded" or _OVERFLOW.search(words):
        overflow = ContextOverflow(message, "messages")
        overflow.counts_output |= bool(_COUNTS_OUTPUT.search(words))
        return overflow
    kind = StaleThinking if _STALE.search(words) else ApiError
    return kind(400 if status == 422 else status, message, param=problem.param)
