"""Dimensions as expressions over those of the model's inputs.

Sums and products are kept as polynomials, so that equal dimensions mostly look equal and Reshape's -1
cancels. None stands for a value that is not known, and spreads through every operation.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

# Beyond these a polynomial is kept unexpanded and an expression is given up, which keeps the work linear.
_MAX_TERMS = 32
_MAX_DEGREE = 12
_MAX_DEPTH = 2000
_MAX_SHOWN = 60


@dataclass(frozen=True, slots=True, repr=False)
class Expr:
    #: A digest of the structure: comparing never walks a deep expression, and the order is repeatable.
    key: bytes
    op: str = field(compare=False)
    args: tuple[Any, ...] = field(compare=False)
    #: No less than this whenever the model runs.
    low: float = field(compare=False)
    symbols: frozenset[str] = field(compare=False)
    depth: int = field(compare=False)
    #: Readable, and usable as a dim_param: a symbol's name, a short formula, or a name made from `key`.
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


Dim = int | Expr
#: An element of a shape tensor. A bool is 0 or 1.
Scalar = int | float | Expr | None

#: What each operation means, on float64 arrays. NaN marks sizes at which the model cannot run.
MEANINGS: dict[str, Callable[..., Any]] = {
    "sum": lambda *terms: reduce(np.add, terms),
    "product": lambda *factors: reduce(np.multiply, factors),
    "plus": np.add,
    "times": np.multiply,
    "floordiv": lambda a, b: np.floor(np.divide(a, b)),
    "truncdiv": lambda a, b: np.trunc(np.divide(a, b)),
    "exactdiv": lambda a, b: np.where(np.mod(a, b) == 0, np.divide(a, b), np.nan),
    "mod": np.mod,
    "min": lambda *options: reduce(np.minimum, options),
    "max": lambda *options: reduce(np.maximum, options),
    "equal": lambda a, b: np.equal(a, b) * 1.0,
    "less": lambda a, b: np.less(a, b) * 1.0,
    "where": np.where,
    "ratio": np.divide,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "float32": lambda a: np.asarray(a, np.float32).astype(np.float64),
    "float64": lambda a: a,
}
_INFIX = {
    "sum": "+",
    "plus": "+",
    "product": "*",
    "times": "*",
    "floordiv": "//",
    "exactdiv": "/",
    "mod": "%",
}

_Terms = dict[tuple[Expr, ...], int]


def symbol(name: str, low: float = 1) -> Expr:
    return Expr(_digest(b"symbol " + name.encode()), "symbol", (), low, frozenset([name]), 0, name)


def low(value: Scalar) -> float:
    return -math.inf if value is None else value.low if isinstance(value, Expr) else value


def at_least(value: Scalar, bound: float) -> Scalar:
    """The same value, with the knowledge that the model only runs when it reaches `bound`."""
    return replace(value, low=bound) if isinstance(value, Expr) and value.low < bound else value


def apply(op: str, *args: Scalar, bound: float = -math.inf) -> Scalar:
    """An operation of `MEANINGS`, not simplified."""
    if None in args:
        return None
    parts = [arg for arg in args if isinstance(arg, Expr)]
    if not parts:
        with np.errstate(all="ignore"):
            result = float(MEANINGS[op](*map(float, args)))  # type: ignore[arg-type]
        return None if math.isnan(result) else int(result) if result.is_integer() else result
    depth = 1 + max(part.depth for part in parts)
    if depth > _MAX_DEPTH:
        return None
    words = [arg.key.hex() if isinstance(arg, Expr) else repr(arg) for arg in args]
    key = _digest(" ".join([op, *words]).encode())
    text = _show(op, args)
    symbols = frozenset().union(*(part.symbols for part in parts))
    return Expr(key, op, args, bound, symbols, depth, text if len(text) <= _MAX_SHOWN else f"dim_{key.hex()}")


def add(a: Scalar, b: Scalar) -> Scalar:
    if a is None or b is None:
        return None
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a + b
    terms = _terms(a)
    for factors, count in _terms(b).items():
        terms[factors] = terms.get(factors, 0) + count
    return at_least(_polynomial(terms) if len(terms) <= _MAX_TERMS else apply("plus", a, b), low(a) + low(b))


def sub(a: Scalar, b: Scalar) -> Scalar:
    return add(a, mul(b, -1))


def mul(a: Scalar, b: Scalar) -> Scalar:
    if a is None or b is None:
        return None
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a * b
    terms: _Terms = {}
    for left, left_count in _terms(a).items():
        for right, right_count in _terms(b).items():
            factors = tuple(sorted(left + right, key=_key))
            terms[factors] = terms.get(factors, 0) + left_count * right_count
    small = len(terms) <= _MAX_TERMS and all(len(factors) <= _MAX_DEGREE for factors in terms)
    return at_least(_polynomial(terms) if small else apply("times", a, b), _low_of_product([a, b]))


def total(values: Iterable[Scalar]) -> Scalar:
    return reduce(add, values, 0)  # type: ignore[arg-type]


def product(values: Iterable[Scalar]) -> Scalar:
    return reduce(mul, values, 1)  # type: ignore[arg-type]


def floordiv(a: Scalar, b: Scalar) -> Scalar:
    if a is None or b is None or b == 0:
        return None
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a // b
    if (exact := _quotient(a, b)) is not None:
        return at_least(exact, 0) if low(a) >= 0 and low(b) >= 0 else exact
    if not isinstance(b, int) or b < 0:
        return apply("floordiv", a, b, bound=0 if low(a) >= 0 and low(b) >= 0 else -math.inf)
    # Whole multiples of the divisor move outside, so that one dimension has one spelling.
    terms = _terms(a)
    whole = {factors: count // b for factors, count in terms.items() if not factors or count % b == 0}
    rest = _polynomial({factors: count - b * whole.get(factors, 0) for factors, count in terms.items()})
    part = apply("floordiv", rest, b, bound=_low_of_quotient(rest, b))
    return at_least(add(_polynomial(whole), part), _low_of_quotient(a, b))


def ceildiv(a: Scalar, b: int) -> Scalar:
    return floordiv(add(a, b - 1), b)


def truncdiv(a: Scalar, b: Scalar) -> Scalar:
    """ONNX's Div on integers."""
    return floordiv(a, b) if low(a) >= 0 and low(b) >= 0 else apply("truncdiv", a, b)


def exactdiv(above: Iterable[Scalar], below: Iterable[Scalar]) -> Scalar:
    """The quotient of two products of dimensions, where the model only runs if nothing remains."""
    tops, bottoms = Counter(above), Counter(below)
    if None in tops or None in bottoms:
        return None
    a, b = product((tops - bottoms).elements()), product((bottoms - tops).elements())
    if b == 0:
        return None
    exact = _quotient(a, b)
    return at_least(apply("exactdiv", a, b) if exact is None else exact, 1 if low(a) >= 1 else 0)


def mod(a: Scalar, b: Scalar) -> Scalar:
    """With the sign of the divisor."""
    if isinstance(a, Expr) and isinstance(b, int) and b > 0:
        a = _polynomial({factors: count for factors, count in _terms(a).items() if count % b})
    return apply("mod", a, b, bound=0 if low(b) >= 0 else -math.inf)


def minimum(a: Scalar, b: Scalar) -> Scalar:
    if _no_less(a, b) or _no_less(b, a):
        return at_least(b if _no_less(a, b) else a, min(low(a), low(b)))
    return _extreme("min", a, b, min(low(a), low(b)))


def maximum(a: Scalar, b: Scalar) -> Scalar:
    if _no_less(a, b) or _no_less(b, a):
        return at_least(a if _no_less(a, b) else b, max(low(a), low(b)))
    return _extreme("max", a, b, max(low(a), low(b)))


def less(a: Scalar, b: Scalar) -> Scalar:
    if _no_less(a, b):
        return 0
    return 1 if _no_less(b, add(a, 1)) else apply("less", a, b, bound=0)


def equal(a: Scalar, b: Scalar) -> Scalar:
    if a is not None and a == b:
        return 1
    return 0 if _no_less(a, add(b, 1)) or _no_less(b, add(a, 1)) else apply("equal", a, b, bound=0)


def where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(condition, int):
        return a if condition else b
    return min(a, b, key=low) if a == b else apply("where", condition, a, b, bound=min(low(a), low(b)))


def broadcast(a: Scalar, b: Scalar) -> Scalar:
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    for side in sorted((a, b), key=lambda side: not isinstance(side, int)):
        if isinstance(side, int) or low(side) > 1:
            return side
    # The larger one wins, except that 0 wins over 1.
    return maximum(a, b) if min(low(a), low(b)) >= 1 else at_least(where(equal(a, 1), b, a), 0)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=10).digest()


def _key(value: Expr) -> bytes:
    return value.key


def _show(op: str, args: tuple[Scalar, ...]) -> str:
    if op not in _INFIX:
        return f"{op}({','.join(map(str, args))})"
    loose = () if op == "sum" else _INFIX
    words = [f"({arg})" if isinstance(arg, Expr) and arg.op in loose else str(arg) for arg in args]
    return _INFIX[op].join(words).replace("+-1*", "-").replace("+-", "-")


def _terms(value: Any) -> _Terms:
    terms: _Terms = {}
    for term in value.args if isinstance(value, Expr) and value.op == "sum" else [value]:
        parts = term.args if isinstance(term, Expr) and term.op == "product" else [term]
        factors = tuple(part for part in parts if isinstance(part, Expr))
        terms[factors] = math.prod(part for part in parts if not isinstance(part, Expr))
    return terms


def _polynomial(terms: _Terms) -> Scalar:
    parts: list[Scalar] = []
    for factors in sorted(terms, key=lambda factors: (-len(factors), [factor.key for factor in factors])):
        if count := terms[factors]:
            args: list[Scalar] = [*factors] if count == 1 and factors else [count, *factors]
            parts.append(args[0] if len(args) == 1 else apply("product", *args, bound=_low_of_product(args)))
    if len(parts) < 2:
        return parts[0] if parts else 0
    return apply("sum", *parts, bound=sum(map(low, parts)))


def _low_of_product(factors: list[Scalar]) -> float:
    lows = [low(factor) for factor in factors]
    return min(math.prod(lows), 2**62) if min(lows) >= 0 else -math.inf


def _low_of_quotient(a: Scalar, b: int) -> float:
    return low(a) // b if math.isfinite(low(a)) else -math.inf


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    """The polynomial that gives `a` when multiplied by `b`, if long division finds one."""
    if a is None or b is None:
        return None
    leading, leading_count = next(iter(_terms(b).items()))
    result: Scalar = 0
    for _ in range(_MAX_TERMS):
        if a == 0 or a is None:
            break
        factors, count = next(iter(_terms(a).items()))
        if count % leading_count or Counter(leading) - Counter(factors):
            break
        term = _polynomial({tuple((Counter(factors) - Counter(leading)).elements()): count // leading_count})
        result, a = add(result, term), sub(a, mul(term, b))
    return result if a == 0 else None


def _no_less(a: Scalar, b: Scalar) -> bool:
    if a is None or b is None:
        return False
    if (isinstance(a, Expr) and a.op == "max" and b in a.args) or (
        isinstance(b, Expr) and b.op == "min" and a in b.args
    ):
        return True
    return low(sub(a, b)) >= 0 if isinstance(b, Expr) else low(a) >= b


def _extreme(op: str, a: Scalar, b: Scalar, bound: float) -> Scalar:
    """Nested ones are flattened, so that a dimension met again adds nothing."""
    options: set[Scalar] = set()
    for side in (a, b):
        nested = isinstance(side, Expr) and side.op == op and len(side.args) < _MAX_TERMS
        options.update(side.args if nested else [side])  # type: ignore[union-attr]
    ordered = sorted(
        options, key=lambda option: option.key.hex() if isinstance(option, Expr) else str(option)
    )
    return apply(op, *ordered, bound=bound)
