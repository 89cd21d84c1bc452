"""How often a candidate must pass before luck is out of the question."""

import math
import threading
from collections import Counter
from collections.abc import Callable

from fusionsplit.search.parallel import ordered
from fusionsplit.verdict import Verdict

#: Runs an engine that is already built once more; the number tells the repeats apart.
Rerun = Callable[[int], Verdict]

#: The chance of a lucky pass that is accepted from a probe, and from a confirmation.
PROBE_LUCK, PROOF_LUCK = 0.02, 1e-6
MOST_PROBE_PASSES, MOST_PROOF_PASSES = 16, 200
#: Reruns of a candidate known to be flaky, to learn how often it fails.
RATE_SAMPLE = 8


class Flakiness:
    """The lowest failure rate seen in a candidate that does fail, and the passes that follow from it."""

    def __init__(self, proof_passes: int, failure_checks: int, jobs: int) -> None:
        """Until flakiness is seen, a cure must pass `proof_passes` times and a failure is rerun
        `failure_checks` times."""
        self._proof_passes = proof_passes
        self._failure_checks = failure_checks
        self._jobs = jobs
        self._lock = threading.Lock()
        self.failures = self.runs = 1

    @property
    def seen(self) -> bool:
        return self.failures < self.runs

    def probe_passes(self) -> int:
        return min(MOST_PROBE_PASSES, _passes(self.failures / self.runs, PROBE_LUCK)) if self.seen else 1

    def proof_passes(self) -> int:
        if not self.seen:
            return self._proof_passes
        # Halved, because the sample is small and a barrier may only make the fault rarer.
        passes = _passes(self.failures / self.runs / 2, PROOF_LUCK)
        return min(MOST_PROOF_PASSES, max(2 * self._proof_passes, passes))

    def record(self, failures: int, runs: int) -> None:
        with self._lock:
            if failures and failures * self.runs < self.failures * runs:
                self.failures, self.runs = failures, runs

    def probe(self, first: Verdict, rerun: Rerun) -> Verdict:
        """The first verdict that is not a pass, or else `first`."""
        return self._insist(first, rerun, self.probe_passes())[0]

    def prove(self, first: Verdict, rerun: Rerun, passes: int) -> Verdict:
        """Like `probe`, and a failure that came after passes raises the bar for all later candidates."""
        verdict, passed = self._insist(first, rerun, passes)
        if verdict.failed and passed:
            self._measure(rerun, passed, RATE_SAMPLE)
        return verdict

    def measure_failure(self, rerun: Rerun) -> None:
        """Learn how often a candidate that failed at once does so."""
        self._measure(rerun, 0, self._failure_checks)

    def _insist(self, first: Verdict, rerun: Rerun, passes: int) -> tuple[Verdict, int]:
        if not first.passed:
            return first, 0
        for index, verdict in ordered(rerun, range(1, passes), self._jobs):
            if not verdict.passed:
                return verdict, index
        return first, passes

    def _measure(self, rerun: Rerun, passed: int, checks: int) -> None:
        """After `passed` passes and one failure."""
        again = ordered(rerun, range(passed + 1, passed + 1 + checks), self._jobs)
        statuses = Counter(verdict.status for _, verdict in again)
        if statuses["pass"] and checks < RATE_SAMPLE:
            again = ordered(rerun, range(passed + 1 + checks, passed + 1 + RATE_SAMPLE), self._jobs)
            statuses.update(verdict.status for _, verdict in again)
        self.record(1 + statuses["fail"], 1 + passed + statuses["fail"] + statuses["pass"])


def _passes(failure_rate: float, luck: float) -> int:
    return math.ceil(math.log(luck) / math.log(1 - failure_rate))
