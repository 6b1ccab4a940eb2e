"""Limits on a tenant's calls and tokens. No I/O; the clock is an argument."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from msgspec import Struct

from gateway.config.tenant import Tenant
from gateway.ledger.entry import Entry
from gateway.protocol.errors import ApiError

# Nobody knows when a running call will end.
_SLOT_WAIT_S = 1.0


def charged_tokens(entry: Entry) -> int:
    """What the engine computed. Cached tokens cost it next to nothing, and are free."""
    return max(0, entry.input_tokens - entry.cached_tokens) + entry.output_tokens


class Spent(Struct, array_like=True):
    """What a gateway has just taken from a tenant's allowance, and how many of its calls it now has."""

    tenant: str
    requests: int
    tokens: int
    running_calls: int


class Balances(Struct, array_like=True):
    """By tenant: the requests and tokens that are left, and the sender's calls."""

    tenants: dict[str, tuple[float, float, int]]


class _Bucket:
    """Holds a minute's allowance and refills evenly. It can be overdrawn."""

    def __init__(self, per_minute: int, now_s: float) -> None:
        self.per_minute = per_minute
        self._level, self._at_s = float(per_minute), now_s

    def wait_s(self, now_s: float) -> float:
        """Until it holds one unit."""
        self.take(0, now_s)
        # The margin absorbs rounding, which would refuse a client that waited just as it was told.
        missing = 1 - self._level
        return missing * 60 / self.per_minute if self.per_minute and missing > 1e-6 else 0.0

    def level(self, now_s: float) -> float:
        self.take(0, now_s)
        return self._level

    def take(self, amount: float, now_s: float) -> None:
        refilled = min(self.per_minute, self._level + (now_s - self._at_s) * self.per_minute / 60)
        self._level, self._at_s = min(self.per_minute, refilled - amount), now_s


@dataclass(slots=True)
class _Account:
    tenant: str
    tell: Callable[[Spent], None]
    requests: _Bucket
    tokens: _Bucket
    concurrency: int
    running_calls: int = 0
    # By gateway.
    calls_elsewhere: dict[str, int] = field(default_factory=dict)

    @property
    def is_limited(self) -> bool:
        return bool(self.requests.per_minute or self.tokens.per_minute or self.concurrency)

    def spend(self, now_s: float, requests: int = 0, tokens: int = 0, calls: int = 0) -> None:
        if self.is_limited:
            self.requests.take(requests, now_s)
            self.tokens.take(tokens, now_s)
            self.running_calls += calls
            self.tell(Spent(self.tenant, requests, tokens, self.running_calls))

    def check(self, now_s: float, silent: Collection[str]) -> None:
        elsewhere = sum(calls for gateway, calls in self.calls_elsewhere.items() if gateway not in silent)
        full = 0 < self.concurrency <= self.running_calls + elsewhere
        _refuse_for_longest(
            (self.requests.wait_s(now_s), "rate", self.requests.per_minute, "requests a minute"),
            (_SLOT_WAIT_S if full else 0.0, "concurrency", self.concurrency, "concurrent calls"),
            self.token_wait(now_s),
        )

    def token_wait(self, now_s: float) -> tuple[float, str, int, str]:
        # Any balance admits any prompt. Waiting for room for all of a large one, small ones would starve it.
        return self.tokens.wait_s(now_s), "token", self.tokens.per_minute, "tokens a minute"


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

    def __init__(self, account: _Account) -> None:
        self._account, self._reserved_tokens, self._open = account, 0, True

    @property
    def counts_tokens(self) -> bool:
        return bool(self._account.tokens.per_minute)

    def reserve(self, tokens: int, now_s: float) -> None:
        """Set aside what the call is expected to prefill. Raises 429 if others took the balance meanwhile."""
        try:
            _refuse_for_longest(self._account.token_wait(now_s))
        except ApiError:
            self._account.spend(now_s, requests=-1)
            raise
        self._account.spend(now_s, tokens=tokens)
        self._reserved_tokens += tokens

    def close(self, used_tokens: int, now_s: float) -> None:
        """Free the slot, and charge what was used in place of what was reserved. Only the first counts."""
        if self._open:
            self._open = False
            self._account.spend(now_s, tokens=used_tokens - self._reserved_tokens, calls=-1)


class Limiter:
    def __init__(self, tenants: Callable[[str], Tenant]) -> None:
        self._tenants = tenants
        self._accounts: dict[str, _Account] = {}
        # For the other gateways.
        self.tell: Callable[[Spent], None] = lambda _: None

    def admit(self, tenant: str, now_s: float, silent: Collection[str] = ()) -> Reservation:
        """Raises 429, which costs the tenant nothing. The ticket must be closed.

        Calls at `silent` gateways may have ended, and refuse nobody.
        """
        account = self._account(tenant, now_s)
        account.check(now_s, silent)
        account.spend(now_s, requests=1, calls=1)
        return Reservation(account)

    def limits(self, tenant: str, now_s: float) -> bool:
        return self._account(tenant, now_s).is_limited

    def balances(self, now_s: float) -> Balances:
        limited = (account for account in self._accounts.values() if account.is_limited)
        return Balances(
            {a.tenant: (a.requests.level(now_s), a.tokens.level(now_s), a.running_calls) for a in limited}
        )

    def hear_spent(self, gateway: str, spent: Spent, now_s: float) -> None:
        account = self._account(spent.tenant, now_s)
        account.requests.take(spent.requests, now_s)
        account.tokens.take(spent.tokens, now_s)
        account.calls_elsewhere[gateway] = spent.running_calls

    def hear_balances(self, gateway: str, balances: Balances, now_s: float) -> None:
        """The lower balance holds, so that a new gateway brings no new allowance."""
        for tenant, (requests, tokens, calls) in balances.tenants.items():
            account = self._account(tenant, now_s)
            for bucket, level in ((account.requests, requests), (account.tokens, tokens)):
                bucket.take(max(0.0, bucket.level(now_s) - level), now_s)
            account.calls_elsewhere[gateway] = calls

    def forget_gateway(self, gateway: str) -> None:
        for account in self._accounts.values():
            account.calls_elsewhere.pop(gateway, None)

    def _account(self, tenant: str, now_s: float) -> _Account:
        if not (account := self._accounts.get(tenant)):
            limits = self._tenants(tenant)
            account = self._accounts[tenant] = _Account(
                tenant,
                lambda spent: self.tell(spent),
                _Bucket(limits.requests_per_minute, now_s),
                _Bucket(limits.tokens_per_minute, now_s),
                limits.concurrency,
            )
        return account
