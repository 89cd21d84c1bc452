"""How long a step may take before it counts as a hang."""

from collections import defaultdict

from fusionsplit.verdict import Step

#: Until a step has been seen to finish on a model this large, nothing says how long it needs.
UNTRIED = 3600.0
UNTRIED_SMALL, SMALL_NODES = 600.0, 256
SHORTEST, SLOWDOWN = 60.0, 10
#: A barrier on every site makes a build this much slower than it is without any.
BUILD_SLOWDOWN = 20


class HangLimits:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._longest: dict[Step, float] = defaultdict(float)
        self._largest: dict[Step, int] = {}

    def observe(self, step: Step, nodes: int, seconds: float) -> None:
        self._longest[step] = max(self._longest[step], seconds)
        self._largest[step] = max(self._largest.get(step, 0), nodes)

    def limit(self, step: Step, nodes: int) -> float:
        if self._timeout:
            return self._timeout
        scaled = max(SHORTEST, self._longest[step] * (BUILD_SLOWDOWN if step == "build" else SLOWDOWN))
        if step in self._largest and nodes <= 2 * self._largest[step]:
            return scaled
        return max(scaled, UNTRIED_SMALL if nodes <= SMALL_NODES else UNTRIED)
