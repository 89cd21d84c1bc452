"""Which inputs the probes run, and how closely they look. Each failed confirmation sharpens that."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusionsplit.probe.reference import HOLDS_NAN, Reference
from fusionsplit.probe.samples import Sample, sample_from_json
from fusionsplit.verdict import Verdict

#: A cure must cut the baseline's error this many times, not just cross the tolerance.
IMPROVEMENT = 4
SEARCH_SEED = 0


@dataclass(frozen=True)
class Rigour:
    #: The runs up to each failed confirmation, the baseline's first. Each list ends at the one that failed.
    histories: tuple[tuple[Sample, ...], ...] = ()
    #: Whether a failure showed only in some order of the shapes, so that probes must repeat that order.
    order_matters: bool = False
    output_limit: float = math.inf
    user_memory: bool = False

    def samples(self, reference: Reference, confirming: bool) -> list[Sample]:
        """What failed comes first."""
        replayed = [sample for history in reversed(self.histories) for sample in history]
        usual = reference.samples(SEARCH_SEED)
        if not confirming:
            return [
                *(replayed if self.order_matters else [history[-1] for history in self.histories]),
                *usual,
            ]
        # Once a sample has failed the search uses it, so the next confirmation draws anew.
        seed = 1 + max(sample.seed for sample in (*replayed, *usual))
        reseeded = [sample if sample.given is not None else replace(sample, seed=seed) for sample in usual]
        return [*replayed, *dict.fromkeys([*filter(reference.may_run, reseeded), *reference.samples(seed)])]

    def after(self, failure: Verdict, reference: Reference, is_baseline: bool) -> "Rigour":
        if not failure.history:
            return self
        history = tuple(map(sample_from_json, failure.history))
        if (
            failure.step == "compare"
            and not failure.message.endswith(HOLDS_NAN)
            and history[-1].given is None
        ):
            reference.insist_on(history[-1])
        usual = self.samples(reference, confirming=not is_baseline)
        reordered = list(history) != usual[: len(history)]
        known = not reordered and any(history[-1] in each for each in self.histories)
        limit = failure.error / IMPROVEMENT if is_baseline and failure.error else math.inf
        return Rigour(
            self.histories if known else (*self.histories, history),
            self.order_matters or reordered or known,
            min(self.output_limit, limit if limit < reference.tolerance else math.inf),
            self.user_memory or failure.user_memory,
        )

    def key(self) -> Any:
        """Equal for two rigours under which the same candidates pass."""
        unusual = [
            history for history in self.histories if self.order_matters or history[-1].seed != SEARCH_SEED
        ]
        return unusual, self.output_limit, self.user_memory


def shuffled(samples: Sequence[Sample], seed: int) -> list[Sample]:
    """Some faults show only when one shape follows another."""
    distinct = list(dict.fromkeys(samples))
    return random.Random(seed).sample(distinct, len(distinct))
