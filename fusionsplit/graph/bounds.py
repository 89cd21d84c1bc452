"""The values that a dimension takes: at one set of input shapes, and over a whole profile."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from fusionsplit.graph.dims import MEANINGS, Dim, Expr, sub

_T = TypeVar("_T")
_Interval = tuple[float, float]
_ANYTHING = (-math.inf, math.inf)

#: The most sizes that are enumerated, and the most when multiplied by the depth of the expression.
_MAX_GRID = 4_500_000
_MAX_WORK = 32_000_000
#: Grids up to this size are remembered.
_SMALL_GRID = 4096


def fold(root: Expr, known: dict[Expr, _T], visit: Callable[[Expr], _T]) -> _T:
    """Fill `known` with `visit` of each sub-expression that it lacks, operands first."""
    pending = [root]
    while pending:
        top = pending[-1]
        if top in known:
            pending.pop()
        elif missing := [arg for arg in top.args if isinstance(arg, Expr) and arg not in known]:
            pending += missing
        else:
            known[top] = visit(top)
    return known[root]


class Point:
    """A value for each symbol."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self._values = values
        self._known: dict[Expr, Any] = {}

    def at(self, dim: Dim | None) -> int | None:
        """None where the dimension is unknown, or the model cannot run."""
        if not isinstance(dim, Expr):
            return dim
        if not dim.symbols <= self._values.keys():
            return None
        value = _evaluate(dim, self._values, self._known)
        return int(value) if math.isfinite(value) else None


class Box:
    """A range for each symbol. Bounds hold for every combination at which the model runs."""

    def __init__(self, ranges: Mapping[str, tuple[int, int]]) -> None:
        self._ranges = ranges
        self.lowest = Point({name: ends[0] for name, ends in ranges.items()})
        self.highest = Point({name: ends[1] for name, ends in ranges.items()})
        self._intervals: dict[Expr, _Interval] = {}
        self._grids: dict[frozenset[str], dict[Expr, Any]] = {}

    def bounds(self, dim: Dim | None) -> tuple[int, int] | None:
        if not isinstance(dim, Expr):
            return None if dim is None else (dim, dim)
        if not dim.symbols <= self._ranges.keys():
            return None
        least, most = fold(dim, self._intervals, self._interval)
        return (math.ceil(least), math.floor(most)) if math.isfinite(most - least) else None

    def always_equal(self, a: Expr, b: Expr) -> bool:
        if any(corner.at(a) != corner.at(b) for corner in (self.lowest, self.highest)):
            return False
        return self.bounds(sub(a, b)) == (0, 0)  # type: ignore[arg-type]

    def _interval(self, expr: Expr) -> _Interval:
        if expr.op == "symbol":
            return self._ranges[expr.text]
        operands = [self._intervals[arg] if isinstance(arg, Expr) else (arg, arg) for arg in expr.args]
        interval = _by_argument(expr.op, operands)
        if {self.lowest.at(expr), self.highest.at(expr)} == set(interval):
            return interval  # Both ends are reached, so there is nothing to gain.
        return self._by_enumeration(expr) or interval

    def _by_enumeration(self, expr: Expr) -> _Interval | None:
        names = sorted(expr.symbols)
        ranges = [self._ranges[name] for name in names]
        size = math.prod(most - least + 1 for least, most in ranges)
        remembered = size <= _SMALL_GRID
        if len(names) > 16 or size > _MAX_GRID or (not remembered and size * expr.depth > _MAX_WORK):
            return None
        axes = np.ix_(*(np.arange(least, most + 1, dtype=np.float64) for least, most in ranges))
        known = self._grids.setdefault(expr.symbols, {}) if remembered else {}
        values = _evaluate(expr, dict(zip(names, axes, strict=True)), known)
        values = values[~np.isnan(values)]
        return (float(values.min()), float(values.max())) if values.size else None


def _evaluate(root: Expr, symbols: Mapping[str, Any], known: dict[Expr, Any]) -> Any:
    def visit(expr: Expr) -> Any:
        if expr.op == "symbol":
            return np.asarray(symbols[expr.text], np.float64)
        return MEANINGS[expr.op](*(known[arg] if isinstance(arg, Expr) else float(arg) for arg in expr.args))

    if root in known:
        return known[root]
    with np.errstate(all="ignore"):
        return fold(root, known, visit)


def _by_argument(op: str, operands: list[_Interval]) -> _Interval:
    """Interval arithmetic."""
    first, last = operands[0], operands[-1]
    if op == "equal":
        return (0, 0) if first[1] < last[0] or last[1] < first[0] else (0, 1)
    if op == "where":
        options = operands[2:] if first == (0, 0) else operands[1:2] if first[0] > 0 else operands[1:]
        return min(ends[0] for ends in options), max(ends[1] for ends in options)
    if op == "mod":
        return min(0, last[0] + 1), max(0, last[1] - 1)
    if op in ("floordiv", "truncdiv", "exactdiv", "ratio") and last[0] <= 0 <= last[1]:
        return _ANYTHING
    # The rest are monotone in each operand while the others stay put, so their extremes lie at corners.
    meaning = MEANINGS["ratio" if op == "exactdiv" else op]
    if len(operands) == 1:
        return _hull(meaning, first)
    for operand in operands[1:]:
        first = _hull(meaning, first, operand)
    return first


def _hull(meaning: Callable[..., Any], *operands: _Interval) -> _Interval:
    with np.errstate(all="ignore"):
        corners = [float(meaning(*map(float, corner))) for corner in itertools.product(*operands)]
    return _ANYTHING if any(map(math.isnan, corners)) else (min(corners), max(corners))
