"""Which inputs the probes run, and how closely they look. Each failed confirmation sharpens that."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from fusionsplit.probe.reference import Reference
from fusionsplit.probe.samples import Sample, sample_from_json
from fusionsplit.verdict import Verdict

#: A cure must cut the baseline's error this many times, not just cross the tolerance.
IMPROVEMENT = 4
SEARCH_SEED = 0


@dataclass(frozen=True)
class Rigour:
    #: The samples at which a confirmation failed, the baseline's first. Every probe starts with them.
    failing: tuple[Sample, ...] = ()
    output_limit: float = math.inf
    user_memory: bool = False

    def samples(self, reference: Reference, confirming: bool) -> list[Sample]:
        searched = [*self.failing, *reference.samples(SEARCH_SEED)]
        if not confirming:
            return list(dict.fromkeys(searched))
        # Once a sample has failed the search uses it, so the next confirmation draws anew.
        seed = 1 + max(sample.seed for sample in searched)
        reseeded = [sample if sample.given is not None else replace(sample, seed=seed) for sample in searched]
        return list(
            dict.fromkeys([*self.failing, *filter(reference.may_run, reseeded), *reference.samples(seed)])
        )

    def after(self, failure: Verdict, reference: Reference, is_baseline: bool) -> "Rigour":
        if failure.sample is None:
            return self
        failing = tuple(dict.fromkeys([*self.failing, sample_from_json(failure.sample)]))
        limit = failure.error / IMPROVEMENT if is_baseline and failure.error else math.inf
        limit = min(self.output_limit, limit if limit < reference.tolerance else math.inf)
        return Rigour(failing, limit, self.user_memory or failure.user_memory)

    def key(self) -> Any:
        """Equal for two rigours under which the same candidates pass: the order of samples is left out."""
        unsearched = [asdict(sample) for sample in self.failing if sample.seed != SEARCH_SEED]
        return unsearched, self.output_limit, self.user_memory
