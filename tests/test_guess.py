"""Confirming before the scan is over, against the simulated oracle."""

import random
import threading

import pytest
from simulated import Simulated, assert_minimal_cure, fault_at, solve, spread


class Straggling(Simulated):
    """The last window gives no answer until a confirmation has been started."""

    def __init__(self, faults):
        super().__init__(600, faults, jobs=4)
        self.anticipated = threading.Event()

    def anticipate(self, placement):
        self.anticipated.set()

    def judge(self, window, placement):
        assert window.stop < 600 or self.anticipated.wait(30)
        return super().judge(window, placement)


@pytest.mark.parametrize("in_the_last", [[], [fault_at(590, signature="late")]])
def test_the_confirmation_does_not_wait_for_the_last_window(in_the_last):
    problem = Straggling([fault_at(480), *in_the_last])
    search = solve(problem)
    assert_minimal_cure(problem, search)
    assert len(problem.confirmed) == 2 + len(in_the_last)


class Stalling(Simulated):
    """The first block's window gives no answer until the test is over."""

    def __init__(self, faults):
        super().__init__(2000, faults, jobs=2, period=33)
        self.over, self.gave_up = threading.Event(), False

    def judge(self, window, placement):
        if window.start == 0:
            self.gave_up = not self.over.wait(30)
        return super().judge(window, placement)


def test_a_guess_that_passes_ends_the_scan():
    problem = Stalling([fault_at(1500, length=8)])
    search = solve(problem)
    assert not problem.gave_up
    problem.over.set()
    assert_minimal_cure(problem, search)
    assert problem.whole_builds == 2


class OneAtATime(Simulated):
    """No later window's failure is known in time to forestall a guess."""

    def free_jobs(self):
        return 1


def test_a_guess_that_misses_one_fault_is_the_build_that_leaves_its_barrier_out():
    first, second = fault_at(500, length=12), fault_at(1500, signature="second")
    problem = OneAtATime(2000, [first, second], jobs=2, period=33)
    assert_minimal_cure(problem, solve(problem))
    assert frozenset(first.cures) in problem.confirmed
    assert problem.whole_builds == 4


def test_no_guess_is_made_while_copies_of_the_fault_are_left():
    problem = OneAtATime(4000, [fault_at(at, length=12) for at in (500, 1490, 2480)], jobs=2, period=33)
    assert len(solve(problem).confirmed) == 3
    assert len(problem.confirmed) == 2


@pytest.mark.parametrize("seed", range(60))
def test_a_wrong_guess_is_not_what_breaks_a_budget(seed):
    rng = random.Random(seed)
    count, size, period = 1 + seed % 3, rng.choice([1000, 2000, 4000]), rng.choice([0, 33, 70])
    faults = [
        fault_at(at, rng.choice(["plugin", "output", "split"]), rng.choice([3, 12]), signature=str(at))
        for at in spread(rng, size, count)
    ]
    problem = OneAtATime(size, faults, jobs=2, period=period)
    assert_minimal_cure(problem, solve(problem))
    assert problem.whole_builds <= 3 + count
    solve(without_guess := Simulated(size, faults, period=period))
    assert problem.work <= max(5 + count, without_guess.work)
