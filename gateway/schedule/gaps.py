"""How long to keep a conversation's memory for it while it runs a tool."""

from bisect import bisect_left

_EDGES_S = [0.05 * 1.4**step for step in range(27)]
_FORGETTING = 0.998
# Until gaps have been seen, each order of magnitude is as likely as another.
_PRIOR = 0.1


class Gaps:
    """A fading histogram of the time from an answer that calls a tool to the next call."""

    def __init__(self) -> None:
        self._counts = [0.0 for _ in _EDGES_S]
        # Those that have not come back, or came back after the last edge.
        self._missing = 0.0

    def lapsed(self) -> None:
        self._fade()
        self._missing += 1

    def returned(self, gap_s: float, had_lapsed: bool) -> None:
        if had_lapsed:
            self._missing = max(0.0, self._missing - 1)
        else:
            self._fade()
        if (bucket := bisect_left(_EDGES_S, gap_s)) < len(_EDGES_S):
            self._counts[bucket] += 1
        else:
            self._missing += 1

    def claim_s(self, miss_s: float, memory_share: float) -> float:
        """The time that gains most: a return saves `miss_s`, and each second held costs that share of one."""
        away = sum(self._counts) + _PRIOR * len(_EDGES_S) + self._missing
        gain = best_gain = best_s = start_s = 0.0
        for edge_s, seen in zip(_EDGES_S, self._counts, strict=True):
            back = seen + _PRIOR
            gain += back * miss_s - (away - back / 2) * (edge_s - start_s) * memory_share
            if gain > best_gain:
                best_gain, best_s = gain, edge_s
            away, start_s = away - back, edge_s
        return best_s

    def _fade(self) -> None:
        self._counts = [count * _FORGETTING for count in self._counts]
        self._missing *= _FORGETTING
