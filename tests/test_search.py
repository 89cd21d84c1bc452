import math
import random

import pytest
from simulated import Fault, Flaky, Simulated, assert_minimal_cure, barrier, fault_at, solve, spread

from fusionsplit.barrier import NONE
from fusionsplit.search.parallel import least
from fusionsplit.search.scan import Scan
from fusionsplit.search.shrink import shrink
from fusionsplit.verdict import Verdict


@pytest.mark.parametrize("seed", range(30))
def test_windows_keep_whole_builds_few(seed):
    rng = random.Random(seed)
    count = 1 + seed % 3
    kinds = [rng.choice(["plugin", "output", "split"]) for _ in range(count)]
    faults = [
        fault_at(at, kind, signature=str(at))
        for at, kind in zip(spread(rng, 1000, count), kinds, strict=True)
    ]
    problem = Simulated(1000, faults, jobs=1 + seed % 2)
    search = solve(problem)
    assert_minimal_cure(problem, search)
    assert sorted(each.kind for each in search.confirmed) == sorted(kinds)
    assert problem.whole_builds <= 3 + count
    assert problem.work <= 5 + count


@pytest.mark.parametrize("size", [100, 1000, 100_000])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_fallback_stays_within_its_probe_count(size, count):
    places = random.Random(size + count).sample(range(size - 1), count)
    faults = [Fault(range(size), {barrier("output", at)}) for at in places]
    problem = Simulated(size, faults, kinds=["output"], windows=False)
    assert solve(problem).confirmed == {barrier("output", at) for at in places}
    assert problem.whole_builds <= count * (math.ceil(math.log2(size)) + 2) + 3


def test_the_first_kind_that_cures_wins_and_then_the_cheapest_barrier():
    cures = {barrier("output", 500), barrier("output", 504), barrier("plugin", 502), barrier("plugin", 505)}
    assert solve(Simulated(1000, [Fault(range(500, 507), cures)])).confirmed == {barrier("plugin", 505)}


@pytest.mark.parametrize("length", [60, 200, 700, 1000])
def test_faults_wider_than_a_window_are_found(length):
    start = (1000 - length) // 2
    problem = Simulated(1000, [Fault(range(start, start + length), {barrier("output", 490)})])
    assert solve(problem).confirmed == {barrier("output", 490)}


def test_a_wide_fault_that_only_a_split_cures():
    problem = Simulated(1000, [Fault(range(200, 900))])
    search = solve(problem)
    assert_minimal_cure(problem, search)
    assert [each.kind for each in search.confirmed] == ["split"]


@pytest.mark.parametrize("gap", range(1, 10))
@pytest.mark.parametrize("kinds", [("output", "output"), ("plugin", "output"), ("output", "split")])
def test_faults_next_to_each_other(gap, kinds):
    problem = Simulated(500, [fault_at(200, kinds[0]), fault_at(200 + gap, kinds[1])])
    assert_minimal_cure(problem, solve(problem))


@pytest.mark.parametrize("windows", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_barriers_that_cause_another_failure_are_avoided(windows, seed):
    harmful = {barrier("output", at) for at in random.Random(seed).sample([*range(150), 199, 200, 202], 3)}
    problem = Simulated(400, [fault_at(200)], harmful=harmful, kinds=["output"], windows=windows)
    assert solve(problem).confirmed == {barrier("output", 201)}


@pytest.mark.parametrize("second", ["one", "two"])
def test_kinds_are_mixed_without_windows(second):
    faults = [fault_at(50, "output", signature="one"), fault_at(300, "plugin", signature=second)]
    problem = Simulated(400, faults, kinds=["plugin", "output"], windows=False)
    assert solve(problem).confirmed == {barrier("output", 51), barrier("plugin", 301)}


@pytest.mark.parametrize("size", [40, 1000])
@pytest.mark.parametrize("cure", ["output", "split"])
def test_a_fault_that_only_windows_have_does_not_end_the_search(size, cure):
    herring = Fault(range(5, 6), step="compare", only_in_windows=True)
    problem = Simulated(size, [herring, fault_at(30, cure, step="compare")])
    assert [each.kind for each in solve(problem).confirmed] == [cure]


@pytest.mark.parametrize("step", ["build", "compare"])
def test_a_node_that_fails_alone_is_named_cheaply(step):
    problem = Simulated(1000, [fault_at(100), Fault(range(600, 601), signature="alone", step=step)])
    search = solve(problem)
    assert (search.confirmed, search.uncured) == (None, range(600, 601))
    assert problem.work <= 6


class Erratic(Simulated):
    """Probes answer at random; only the confirmation knows the truth, which is itself not monotone."""

    def __init__(self, seed):
        super().__init__(random.Random(seed).choice([10, 80, 300]), [], windows=seed % 2)
        self.seed = seed

    def draw(self, *key, passing):
        rng = random.Random(repr((self.seed, *key)))
        return (
            Verdict("pass")
            if rng.random() < passing
            else Verdict(rng.choice(["fail"] * 4 + ["skip"]), "build", signature=rng.choice("ab"))
        )

    def judge(self, window, placement):
        return self.draw(window, sorted(placement), passing=0.5)

    def prove(self, placement):
        return (
            self.draw(sorted(placement), passing=0.3)
            if placement
            else Verdict("fail", "build", signature="a")
        )


def test_an_erratic_oracle_never_yields_a_false_fix():
    fixed = 0
    for seed in range(150):
        problem = Erratic(seed)
        confirmed = solve(problem).confirmed
        if confirmed is not None:
            fixed += 1
            assert problem.prove(confirmed).passed
    assert 10 < fixed < 150


def test_a_fault_that_shows_in_half_of_the_runs_fools_no_search():
    fixed = 0
    for seed in range(1000):
        start = random.Random(seed).randrange(70)
        curable = seed % 4 != 0
        fault = fault_at(start, step="run") if curable else Fault(range(start, start + 1), step="run")
        problem = Flaky(80, [fault], rate=0.5, seed=seed)
        search = solve(problem)
        assert search is not None, "called healthy"
        if search.confirmed is not None:
            fixed += 1
            assert problem.truth(problem.whole, search.confirmed).passed
    assert fixed >= 700  # of 750 that can be


def test_flakiness_raises_the_bar():
    problem = Flaky(10, [fault_at(2)], rate=0.2, seed=1)
    assert (problem.flakiness.probe_passes(), problem.flakiness.proof_passes()) == (1, 20)
    assert problem.confirm(NONE).failed
    assert problem.flakiness.probe_passes() > 5
    assert problem.flakiness.proof_passes() > 40


@pytest.mark.parametrize("jobs", [1, 2, 5])
def test_least_finds_every_threshold(jobs):
    assert [least(lambda n, t=t: n >= t, 0, 40, jobs) for t in range(1, 41)] == list(range(1, 41))


@pytest.mark.parametrize("seed", range(20))
def test_least_gives_one_answer_however_many_jobs_ask(seed):
    holding = {40, *random.Random(seed).sample(range(1, 40), 20)}
    assert len({least(holding.__contains__, 0, 40, jobs) for jobs in (1, 2, 3, 7)}) == 1


@pytest.mark.parametrize("jobs", [1, 3])
def test_shrink_drops_all_between_distant_culprits(jobs):
    assert shrink(lambda kept: {3, 40, 97} <= set(kept), range(100), jobs) == [3, 40, 97]


def test_repeated_blocks_are_scanned_once():
    problem = Simulated(2000, [fault_at(1500)], period=33)
    assert_minimal_cure(problem, solve(problem))
    assert (problem.whole_builds, problem.work < 2.2) == (2, True)


@pytest.mark.parametrize("in_weights", [False, True])
def test_a_fault_in_every_block_takes_one_confirmation(in_weights):
    faults = [fault_at(start, in_weights=in_weights) for start in range(20, 990, 40)]
    problem = Simulated(1000, faults, period=40)
    assert len(solve(problem).confirmed) == len(faults)
    assert len(problem.confirmed) == 2


def test_a_fault_in_every_block_is_located_once():
    def trimming_probes(count):
        problem = Simulated(1000, [fault_at(20 + 40 * block) for block in range(count)], period=40)
        assert_minimal_cure(problem, solve(problem))
        return sum(len(window) < 4 for window, _ in problem.verdicts)

    assert 0 < trimming_probes(24) == trimming_probes(12)


def test_a_place_that_only_looks_like_a_fault_gets_no_barrier():
    faults = [fault_at(start, in_weights=True) for start in (20, 100, 110, 500)]
    problem = Simulated(1000, faults, period=20)
    assert solve(problem).confirmed == {cure for fault in faults for cure in fault.cures}


@pytest.mark.parametrize("others", [[], [fault_at(200, signature="other")]])
def test_faults_that_only_some_blocks_have_in_their_weights_are_found(others):
    faults = [*others, *(fault_at(start, in_weights=True) for start in (500, 700, 900))]
    problem = Simulated(1000, faults, period=33)
    assert_minimal_cure(problem, solve(problem))
    assert problem.whole_builds <= 3 + len(faults)


@pytest.mark.parametrize("seed", range(40))
def test_a_scan_holds_every_kind_of_run_and_every_copy_of_one_that_fails(seed):
    rng = random.Random(seed)
    size, period = rng.randrange(65, 1500), rng.randrange(1, 200)
    likeness = [-at if rng.random() < 0.01 else at % period for at in range(size)]
    runs = [tuple(likeness[at : at + 9]) for at in range(size - 8)]
    faulty, scan, held = rng.choice(runs), Scan(likeness), set()
    while windows := scan.next_windows():
        for window in windows:
            assert len(window) <= 128
            held.update(window[:-8])
            if faulty not in runs[window.start : window.stop - 8]:
                scan.clear(window)
    assert {runs[at] for at in held} == set(runs)
    assert held >= {at for at, run in enumerate(runs) if run == faulty}
