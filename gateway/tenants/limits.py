"""Limits on a tenant's calls and tokens. No I/O; the clock is an argument."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gateway.config.tenant import Tenant
from gateway.protocol.errors import ApiError
from gateway.store.entry import Entry

# Nobody knows when a running call will end.
_SLOT_WAIT_S, _RESERVED_WAIT_S = 1.0, 15.0
# What an answer is expected to take: before a tenant has had any, and at least. The expectation follows a
# longer answer at once, and a shorter one by this share.
_FIRST_OUTPUT_TOKENS, _LEAST_OUTPUT_TOKENS, _OUTPUT_FADING = 4096, 256, 0.1


class Cost(NamedTuple):
    """What is known of a call's cost before it runs."""

    prefill_tokens: int
    # Each prompt counts as a request.
    prompts: int = 1
    sequences: int = 1
    max_output_tokens: int | None = None


def charged_tokens(entry: Entry) -> int:
    """What the engine computed. Cached tokens cost it next to nothing, and are free."""
    return max(0, entry.input_tokens - entry.cached_tokens) + entry.output_tokens


# By tenant, the requests and the tokens that are left. A tenant that has all of both is left out.
Balances = dict[str, tuple[float, float]]


class _Bucket:
    """Holds a minute's allowance and refills evenly. It can be overdrawn. An allowance of 0 is no limit."""

    def __init__(self, per_minute: int, now_s: float) -> None:
        self.per_minute = per_minute
        self._level, self._at_s = float(per_minute), now_s

    def wait_s(self, now_s: float) -> float:
        """Until it holds one unit."""
        # The margin absorbs rounding, which would refuse a client that waited just as it was told.
        missing = 1 - self.level(now_s)
        return missing * 60 / self.per_minute if self.per_minute and missing > 1e-6 else 0.0

    def level(self, now_s: float) -> float:
        return min(self.per_minute, self._level + (now_s - self._at_s) * self.per_minute / 60)

    def take(self, amount: float, now_s: float) -> None:
        if self.per_minute:
            self._level, self._at_s = min(self.per_minute, self.level(now_s) - amount), now_s

    def resize(self, per_minute: int, now_s: float) -> None:
        """What was used stays used: a higher allowance adds the difference, and a lower one caps the rest."""
        level = self.level(now_s) + max(0, per_minute - self.per_minute)
        self.per_minute, self._level, self._at_s = per_minute, level if per_minute else 0.0, now_s


@dataclass(slots=True)
class _Account:
    tenant: str
    requests: _Bucket
    tokens: _Bucket
    concurrency: int
    running_calls: int = 0
    # Expected of one answer, and set aside for all that are in progress.
    output_tokens: float = _FIRST_OUTPUT_TOKENS
    reserved_output_tokens: int = 0

    def check(self, now_s: float) -> None:
        full = 0 < self.concurrency <= self.running_calls
        _refuse_for_longest(
            (self.requests.wait_s(now_s), "rate", self.requests.per_minute, "requests a minute"),
            (_SLOT_WAIT_S if full else 0.0, "concurrency", self.concurrency, "concurrent calls"),
            self.token_wait(now_s),
        )

    def token_wait(self, now_s: float) -> tuple[float, str, int, str]:
        # Any balance admits any prompt. Waiting for room for all of a large one, small ones would starve it.
        if wait_s := self.tokens.wait_s(now_s):
            # What is set aside for answers may come back, but nobody knows when.
            unreserved_s = wait_s - self.reserved_output_tokens * 60 / self.tokens.per_minute
            wait_s = max(min(wait_s, _RESERVED_WAIT_S), unreserved_s)
        return wait_s, "token", self.tokens.per_minute, "tokens a minute"


def _refuse_for_longest(*waits: tuple[float, str, int, str]) -> None:
    wait_s, kind, limit, unit = max(waits)
    if wait_s:
        seconds = math.ceil(wait_s)
        raise ApiError(
            429,
            f"This key's tenant is at its limit of {limit:,} {unit}. Try again in {seconds} s.",
            code=f"{kind}_limit_exceeded",
            headers={"retry-after": str(seconds), "retry-after-ms": str(math.ceil(wait_s * 1000))},
        )


class Reservation:
    """One admitted call's slot, and the tokens set aside for it."""

    def __init__(self, account: _Account, reserved_tokens: int = 0) -> None:
        account.running_calls += 1
        self._account, self._open, self._cost, self._output_tokens = account, True, Cost(0), 0
        self.tenant, self.reserved_tokens = account.tenant, reserved_tokens

    @property
    def prefill_tokens(self) -> int:
        """What a call is charged if its end is never told."""
        return self.reserved_tokens - self._output_tokens

    def reserve(self, cost: Cost, now_s: float) -> None:
        """Set aside what the call is expected to use. Raises 429 if others took the balance meanwhile."""
        account = self._account
        try:
            _refuse_for_longest(account.token_wait(now_s))
        except ApiError:
            account.requests.take(-1, now_s)
            raise
        output_tokens = round(min(account.output_tokens, cost.max_output_tokens or math.inf)) * cost.sequences
        self._cost, self._output_tokens = cost, output_tokens
        self.reserved_tokens = cost.prefill_tokens + output_tokens
        account.reserved_output_tokens += output_tokens
        account.requests.take(cost.prompts - 1, now_s)
        account.tokens.take(self.reserved_tokens, now_s)

    def close(self, used_tokens: int, now_s: float, output_tokens: int = 0) -> None:
        """Free the slot, and charge what was used in place of what was reserved. Only the first counts."""
        if not self._open:
            return
        self._open, account = False, self._account
        account.running_calls -= 1
        account.reserved_output_tokens -= self._output_tokens
        account.tokens.take(used_tokens - self.reserved_tokens, now_s)
        if each_tokens := output_tokens / self._cost.sequences:
            faded = account.output_tokens + _OUTPUT_FADING * (each_tokens - account.output_tokens)
            account.output_tokens = max(each_tokens, faded, _LEAST_OUTPUT_TOKENS)


class Limiter:
    def __init__(self, tenants: Callable[[str], Tenant]) -> None:
        self._tenants = tenants
        self._accounts: dict[str, _Account] = {}

    def admit(self, tenant: str, now_s: float) -> Reservation:
        """Raises 429, which costs the tenant nothing. The reservation must be closed."""
        account = self._account(tenant, now_s)
        account.check(now_s)
        account.requests.take(1, now_s)
        return Reservation(account)

    def resume(self, tenant: str, reserved_tokens: int, now_s: float) -> Reservation:
        """Count a call that another limiter admitted and charged."""
        return Reservation(self._account(tenant, now_s), reserved_tokens)

    def balances(self, now_s: float) -> Balances:
        return {
            tenant: levels
            for tenant, each in self._accounts.items()
            if (levels := (each.requests.level(now_s), each.tokens.level(now_s)))
            != (each.requests.per_minute, each.tokens.per_minute)
        }

    def adopt(self, balances: Balances, now_s: float, only_lower: bool) -> None:
        for tenant in {*balances, *self._accounts}:
            account, levels = self._account(tenant, now_s), balances.get(tenant, (math.inf, math.inf))
            for bucket, level in zip((account.requests, account.tokens), levels, strict=True):
                excess = bucket.level(now_s) - level
                if excess > 0 or not only_lower:
                    bucket.take(excess, now_s)

    def follow_limits(self, now_s: float) -> None:
        """Call it when tenants' limits have changed."""
        for tenant, account in self._accounts.items():
            limits = self._tenants(tenant)
            account.requests.resize(limits.requests_per_minute, now_s)
            account.tokens.resize(limits.tokens_per_minute, now_s)
            account.concurrency = limits.concurrency

    def _account(self, tenant: str, now_s: float) -> _Account:
        if not (account := self._accounts.get(tenant)):
            limits = self._tenants(tenant)
            account = self._accounts[tenant] = _Account(
                tenant,
                _Bucket(limits.requests_per_minute, now_s),
                _Bucket(limits.tokens_per_minute, now_s),
                limits.concurrency,
            )
        return account
