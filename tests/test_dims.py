import itertools
import math
import operator
import random

import pytest

from fusionsplit.graph import dims as d
from fusionsplit.graph.bounds import Box, Point

H, W = d.symbol("H"), d.symbol("W")

OPERATIONS = [
    (d.add, operator.add),
    (d.sub, operator.sub),
    (d.mul, operator.mul),
    (d.minimum, min),
    (d.maximum, max),
    (d.less, lambda a, b: int(a < b)),
    (d.equal, lambda a, b: int(a == b)),
    (lambda a, b: d.where(d.less(a, 3), a, b), lambda a, b: a if a < 3 else b),
]
DIVISIONS = [
    (d.floordiv, operator.floordiv),
    (d.mod, operator.mod),
    (d.truncdiv, lambda a, b: math.trunc(a / b)),
]


@pytest.mark.parametrize("enumerated", [True, False])
def test_random_expressions_keep_their_values_and_stay_in_their_bounds(enumerated, monkeypatch):
    if not enumerated:
        monkeypatch.setattr(Box, "_by_enumeration", lambda self, expr: None)
    grid = list(itertools.product(range(1, 10), range(4)))
    points = [Point({"H": h, "P": p}) for h, p in grid]
    box = Box({"H": (1, 9), "P": (0, 3)})
    for seed in range(100):
        choose = random.Random(seed).choice
        pool = [(H, [h for h, _ in grid]), (d.symbol("P", 0), [p for _, p in grid])] * 3
        pool += [(number, [number] * len(grid)) for number in (-3, -1, 0, 2, 4)]
        for _ in range(12):
            (a, lefts), (b, rights) = choose(pool), choose(pool)
            symbolic, plain = choose(OPERATIONS if 0 in rights else OPERATIONS + DIVISIONS * 2)
            result, values = symbolic(a, b), list(map(plain, lefts, rights))
            assert [point.at(result) for point in points] == values, (seed, result)
            assert d.low(result) <= min(values), (seed, result)
            bounds = box.bounds(result)
            if enumerated:
                assert bounds == (min(values), max(values)), (seed, result)
            elif bounds:
                assert bounds[0] <= min(values) and max(values) <= bounds[1], (seed, result)
            pool += [(result, values)] * 2


def test_products_cancel():
    padded = d.mul(d.add(H, 2), d.add(W, 2))
    assert d.exactdiv([padded, 12], [d.add(W, 2), 4]) == d.add(d.mul(3, H), 6)


def test_sizes_that_a_reshape_rejects_do_not_widen_bounds():
    side = d.apply("trunc", d.apply("sqrt", H))
    assert Box({"H": (9, 16)}).bounds(d.exactdiv([H], [side, side])) == (1, 1)


def test_a_grid_too_large_to_enumerate_is_bounded_by_its_parts():
    rounded = [d.sub(size, d.mod(size, 8)) for size in (H, W)]
    area = d.apply("times", *rounded)
    assert Box({"H": (9, 100_001), "W": (17, 100_007)}).bounds(area) == (8 * 16, 10**10)


def test_a_deep_expression_needs_no_recursion():
    size = H
    for _ in range(1500):
        size = d.apply("max", size, 3)
    assert Box({"H": (1, 9)}).bounds(size) == (3, 9)
