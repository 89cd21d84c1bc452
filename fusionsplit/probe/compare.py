"""How far an output is from its reference, and how far it may be."""

import math
from typing import NamedTuple

import numpy as np
import onnx

from fusionsplit.engine.run import OTHER_POISON
from fusionsplit.settings import Settings

FP16_MAX = 65504.0
#: At or below this a value is an attention mask. It would drown the norm, and FP16 saturates it.
MASKED = -1e9
#: Masks of -10000 are common too, but could be real values.
SMALLEST_MASK = -5e3
#: Rounding is harder on single small values than on the norm.
ELEMENTWISE_LENIENCE = 10


class Precision(NamedTuple):
    #: The relative L2 error above which an output is wrong.
    tolerance: float
    #: The relative size of the rounding that reaches a tensor.
    rounding: float


FP32, TF32 = Precision(5e-3, 1e-5), Precision(1e-2, 1e-3)
FP16, BF16 = Precision(5e-2, 5e-3), Precision(1e-1, 2e-2)
QUANTISED, CALIBRATED = Precision(1e-1, 1e-2), Precision(2.5e-1, 2e-2)


def precision_of(settings: Settings, types: set[int], ops: set[str]) -> Precision:
    """The coarsest that the builder's flags or the model's own types and ops allow."""
    allowed = {
        FP32: True,
        TF32: settings.tf32,
        FP16: settings.fp16 or onnx.TensorProto.FLOAT16 in types,
        BF16: settings.bf16 or onnx.TensorProto.BFLOAT16 in types,
        QUANTISED: "QuantizeLinear" in ops,
        CALIBRATED: settings.calib is not None,
    }
    return max(precision for precision, applies in allowed.items() if applies)


class Envelope(NamedTuple):
    """Per element, the values that the reference takes when rounding is simulated."""

    low: np.ndarray
    high: np.ndarray


def relative_error(actual: np.ndarray, expected: np.ndarray, envelope: Envelope | None = None) -> float:
    """The L2 distance from `expected`, or from its envelope, over its norm.

    Each wrong integer or bool counts as much as a float that is 100% off.
    """
    low, high = envelope or (expected, expected)
    if not actual.shape == expected.shape == low.shape:
        return math.inf
    if expected.dtype.kind != "f":
        wrong = (actual < low) | (actual > high)
        if actual.dtype == bool:
            raw = actual.view(np.uint8)
            wrong = (raw == OTHER_POISON) | (((raw != 0) != low) & ((raw != 0) != high))
        return math.sqrt(np.count_nonzero(wrong) / max(1, expected.size))

    actual, expected, low, high = (each.astype(np.float64).ravel() for each in (actual, expected, low, high))
    with np.errstate(invalid="ignore", over="ignore"):
        extreme = (expected <= MASKED) | np.isposinf(expected)
        saturated = (expected <= MASKED) & ((actual == -FP16_MAX) | np.isneginf(actual))
        if not (saturated | np.isclose(actual, expected, rtol=FP32.tolerance))[extreme].all():
            return math.inf
        ordinary = ~extreme & ~np.isnan(expected)
        actual, expected, low, high = (each[ordinary] for each in (actual, expected, low, high))
        if not np.isfinite(actual).all():
            return math.inf
        # Where terms cancel, the reference is itself only rounding noise, which a few draws do not span.
        width = np.where(np.isfinite(high - low), high - low, 0)
        slack = np.where((low < 0) & (high > 0), 2 * width, 0)
        distance = actual - np.clip(actual, low - slack, high + slack)
        if not distance.any():
            return 0.0
        overall = _norm(distance) / max(_norm(expected), 1e-30)
        return max(overall, _elementwise_error(distance, expected) / ELEMENTWISE_LENIENCE)


def _norm(values: np.ndarray) -> float:
    """Not `np.linalg.norm`, whose BLAS threads then spin on every core."""
    return float(np.sqrt(np.square(values).sum()))


def _elementwise_error(distance: np.ndarray, expected: np.ndarray) -> float:
    """Large values that are right, such as a detector's boxes, must not hide small ones that are wrong."""
    sizes = np.abs(expected[(expected > SMALLEST_MASK) & (expected != 0)])
    if not sizes.size:
        return 0.0
    # Far below the rest, a value is mostly rounding or underflow.
    typical = max(np.median(sizes), 1e-3 * np.sqrt(np.mean(sizes**2)))
    return float(np.sqrt(np.mean((distance / (np.abs(expected) + typical)) ** 2)))
