"""The requests that are open in this process, and the bytes of their bodies. No I/O."""

from collections import defaultdict

from gateway.protocol.errors import ApiError

# Beyond a limit, this much more is kept for tenants that hold little, so that no one tenant shuts them out.
RESERVE = 1 / 4
_LITTLE = 1 / 8


class _Pool:
    def __init__(self, limit: int, refusal: str) -> None:
        self._limit, self._refusal = limit, refusal
        self.total = 0
        self._by_tenant: defaultdict[str, int] = defaultdict(int)

    def check(self, tenant: str, amount: int) -> None:
        total, own = self.total + amount, self._by_tenant[tenant] + amount
        if total > self._limit and (own > self._limit * _LITTLE or total > self._limit * (1 + RESERVE)):
            raise ApiError(429, self._refusal, code="overloaded", headers={"retry-after": "1"})

    def take(self, tenant: str, amount: int) -> None:
        self.check(tenant, amount)
        self.total += amount
        self._by_tenant[tenant] += amount

    def give(self, tenant: str, amount: int) -> None:
        self.total -= amount
        self._by_tenant[tenant] -= amount


class InflightLimiter:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.requests = _Pool(max_requests, f"The gateway is at its limit of {max_requests:,} open requests.")
        self.body_bytes = _Pool(
            max_bytes, f"The gateway is at its limit of {max_bytes:,} bytes in the bodies of open requests."
        )


class Hold:
    """One request's part of those limits. Making or growing one raises `ApiError` if there is no room."""

    __slots__ = ("_bytes", "_inflight", "_tenant")

    def __init__(self, inflight: InflightLimiter, tenant: str) -> None:
        inflight.requests.take(tenant, 1)
        self._inflight, self._tenant, self._bytes = inflight, tenant, 0

    def expect(self, size_bytes: int) -> None:
        """Refuse early, but take nothing: bytes that are only announced must keep no other request out."""
        self._inflight.body_bytes.check(self._tenant, size_bytes)

    def grow_to(self, size_bytes: int) -> None:
        if size_bytes > self._bytes:
            self._inflight.body_bytes.take(self._tenant, size_bytes - self._bytes)
            self._bytes = size_bytes

    def release(self) -> None:
        self._inflight.requests.give(self._tenant, 1)
        if self._bytes:
            self._inflight.body_bytes.give(self._tenant, self._bytes)
