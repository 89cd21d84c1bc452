"""What the original model computes, by onnxruntime: worked out once, and only when needed."""

import math
import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from fusionsplit.errors import Unavailable
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.model import Model
from fusionsplit.graph.walk import topological_order
from fusionsplit.probe.compare import FP16_MAX, MASKED, Envelope, precision_of, relative_error
from fusionsplit.probe.inputs import InputMaker
from fusionsplit.probe.samples import Sample, Shapes, profile_samples
from fusionsplit.probe.traced import add_rounding, all_nodes, exposing, random_tensors
from fusionsplit.settings import Settings
from fusionsplit.shapes.resolve import holds
from fusionsplit.trace import Arrays, CannotLoad, GaveUp, Rejected, Tracer

#: When all of a sample's tensors fit in this, one run fetches them all, for every window to come.
SMALL_SAMPLE = 128 << 20
CACHE_BYTES = 2 << 30
#: A sample with a larger tensor is run on TensorRT, but not compared.
LARGEST_TENSOR = 2 << 30
ROUNDING_DRAWS = 16
#: The one wrong result that shows without a reference.
HOLDS_NAN = "holds NaN"


@dataclass(frozen=True)
class Given:
    """The user's own shapes and data."""

    shapes: Sequence[Shapes] = ()
    inputs: Sequence[Arrays] = ()
    #: One for each of `inputs`, or none.
    outputs: Sequence[Arrays] = ()
    tolerance: float | None = None


@dataclass(frozen=True)
class Comparison:
    passed: bool
    #: None when nothing was compared.
    error: float | None = None
    tensor: str | None = None
    note: str = ""


@dataclass
class _Traced:
    values: Arrays = field(default_factory=dict)
    envelopes: dict[str, Envelope] = field(default_factory=dict)


class Reference:
    def __init__(
        self, model: Model, cutter: Cutter, settings: Settings, given: Given, tracer: Tracer
    ) -> None:
        proto = model.proto
        self._model, self._cutter, self._given, self._tracer = model, cutter, given, tracer
        self._maker = InputMaker(proto)
        self._shape_inputs = cutter.facts.shape_inputs
        # numpy has none of the types from BFLOAT16 on.
        self._unfetchable = {
            name for name, fact in cutter.facts.items() if fact.elem_type >= TensorProto.BFLOAT16
        }
        self._outputs = [value.name for value in proto.graph.output if value.name not in self._unfetchable]
        self._activations = [
            name
            for index in cutter.steps
            for name in proto.graph.node[index].output
            if name and name not in cutter.roles.constant and name not in self._unfetchable
        ]
        self._random = random_tensors(proto, topological_order(proto.graph))
        ops = {node.op_type for node in all_nodes(proto.graph.node)}
        types = {fact.elem_type for name, fact in cutter.facts.items() if name not in cutter.roles.constant}
        self._precision = precision_of(settings, types, ops)
        self.tolerance = given.tolerance or self._precision.tolerance
        self._scaleless_int8 = settings.int8 and not settings.calib and "DequantizeLinear" not in ops
        self._calibrated = settings.calib is not None
        self._lock = threading.RLock()
        self._cache: OrderedDict[Sample, _Traced] = OrderedDict()
        self._untraceable: dict[Sample, Exception] = {}
        self._traceable: set[Sample] = set()
        self._samples: dict[int, list[Sample]] = {}

    def samples(self, seed: int) -> list[Sample]:
        """The user's own first, then each profile's."""
        with self._lock:
            if seed not in self._samples:
                samples = self._given_samples(seed)
                for index, profile in enumerate(self._cutter.profiles):
                    graph = self._model.proto.graph
                    samples += profile_samples(graph, self._shape_inputs, index, profile, seed, self._accepts)
                self._samples[seed] = samples
            return self._samples[seed]

    def insist_on(self, sample: Sample) -> None:
        """A failure was found by comparing this sample, so no candidate may pass it uncompared."""
        with self._lock:
            self._traceable.add(sample)
            self._untraceable.pop(sample, None)

    def may_run(self, sample: Sample) -> bool:
        return self._accepts(sample) is not False

    def inputs(self, sample: Sample, names: Collection[str]) -> Arrays | None:
        """The real values of these tensors; None when they are not known."""
        feeds = self._feeds(sample)
        inner = [name for name in names if name not in feeds]
        values = self._values(sample, inner) if inner else {}
        if values is None or not values.keys() >= set(inner):
            return None
        return {name: feeds[name] if name in feeds else values[name] for name in names}

    def compare(self, sample: Sample, results: Arrays, output_limit: float = math.inf) -> Comparison:
        """`output_limit` lowers the tolerance for the model's own outputs."""
        expected, note = self._expected(sample, results)
        worst = Comparison(True, note=note)
        for name, actual in results.items():
            if name not in expected:
                if (
                    actual.dtype.kind == "f"
                    and np.isnan(actual).any()
                    and not self._nan_is_right(sample, name)
                ):
                    return Comparison(False, math.inf, name, f"{name} {HOLDS_NAN}")
                continue
            limit = min(self.tolerance, output_limit if name in self._outputs else math.inf)
            error = relative_error(actual, expected[name])
            if error > limit:
                envelope = self._envelope(sample, name, results)
                # The user's own reference may disagree with onnxruntime, whose envelope then excuses nothing.
                if envelope and relative_error(expected[name], expected[name], envelope) > limit:
                    envelope = None
                excused = relative_error(actual, expected[name], envelope)
                if excused > limit:
                    return Comparison(False, error, name, _mismatch(name, actual, expected[name], error))
                error, note = (
                    excused,
                    note or f"{name} differs only as far as rounding moves it in onnxruntime",
                )
            worst = Comparison(True, max(error, worst.error or 0), note=note)
        return worst

    def overflowing(self, sample: Sample, masks_too: bool) -> str | None:
        """The first tensor whose true values FP16 cannot hold."""
        for name, value in (self._values(sample, self._activations) or {}).items():
            if value.dtype.kind == "f":
                large = np.isfinite(value) & (np.abs(value) > FP16_MAX)
                if (large if masks_too else large & (value > MASKED)).any():
                    return name
        return None

    def _given_samples(self, seed: int) -> list[Sample]:
        asked: list[tuple[Shapes, int | None]] = [(shapes, None) for shapes in self._given.shapes]
        asked += [
            (shapes_of(feeds, self._shape_inputs), index) for index, feeds in enumerate(self._given.inputs)
        ]
        return [
            Sample(index, "given", tuple(shapes.items()), seed if given is None else 0, given)
            for shapes, given in asked
            for index, profile in enumerate(self._cutter.profiles)
            if holds(profile, shapes)
        ]

    def _feeds(self, sample: Sample) -> Arrays:
        if sample.given is not None:
            return self._given.inputs[sample.given]
        return self._maker.make(dict(sample.shapes), sample.seed)

    def _accepts(self, sample: Sample) -> bool | None:
        if not self._outputs:
            return None
        if self._values(sample, self._outputs) is not None:
            return True
        return False if isinstance(self._untraceable[sample], Rejected) else None

    def _nan_is_right(self, sample: Sample, name: str) -> bool:
        value = (self._values(sample, [name]) or {}).get(name)
        return value is not None and bool(np.isnan(value).any())

    def _expected(self, sample: Sample, names: Collection[str]) -> tuple[Arrays, str]:
        """The values to compare with, and why any are missing."""
        if self._scaleless_int8:
            return {}, "not compared: INT8 without scales gives meaningless numbers"
        if self._calibrated and sample.given is None:
            return {}, "not compared: calibrated INT8 is accurate only on real data, given by --inputs"
        own = self._given.outputs[sample.given] if self._given.outputs and sample.given is not None else {}
        wanted = [name for name in names if name not in own and name not in self._random]
        traced = self._values(sample, wanted) if wanted else {}
        expected = {**(traced or {}), **{name: own[name] for name in names if name in own}}
        if traced is None:
            return (
                expected,
                f"not compared: {_why(self._untraceable.get(sample, GaveUp('on inner tensors')))}",
            )
        if missing := [name for name in names if name not in expected]:
            return expected, f"not compared: {missing[0]} depends on a random op, or numpy cannot hold it"
        if blank := [name for name, value in expected.items() if value.size and (value != value).all()]:
            return expected, f"not compared: {blank[0]} is all NaN in onnxruntime too; give --inputs"
        return expected, ""

    def _values(self, sample: Sample, names: Collection[str]) -> Arrays | None:
        with self._lock:
            if sample in self._untraceable:
                return None
            traced = self._cache.setdefault(sample, _Traced())
            self._cache.move_to_end(sample)
            if missing := [
                name for name in names if name not in traced.values and name not in self._unfetchable
            ]:
                try:
                    traced.values.update(self._trace(sample, missing))
                except (CannotLoad, Rejected, GaveUp) as error:
                    if not set(missing) <= set(self._outputs):
                        return None  # only a window goes without
                    if sample in self._traceable:  # going on would let a cure pass by not being compared
                        raise Unavailable(
                            f"onnxruntime failed on inputs that it ran before: {error}"
                        ) from None
                    self._untraceable[sample] = error
                    return None
                self._traceable.add(sample)
            values = {name: traced.values[name] for name in names if name in traced.values}
            while sum(v.nbytes for each in self._cache.values() for v in each.values.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
            return values

    def _trace(self, sample: Sample, names: list[str]) -> Arrays:
        shapes = dict(sample.shapes)
        sizes = [self._cutter.facts.nbytes(name, shapes) or 0 for name in self._activations]
        if max(sizes, default=0) > LARGEST_TENSOR:
            raise GaveUp("the shape is too large for it")
        if set(names) <= set(self._outputs):
            names = self._outputs
        elif sum(sizes) <= SMALL_SAMPLE:
            names = list(dict.fromkeys(self._activations + names))
        return self._run(names, self._feeds(sample), rounding=0)

    def _run(self, names: list[str], feeds: Arrays, rounding: float) -> Arrays:
        def model() -> bytes:
            proto = exposing(self._model.proto, names)
            if rounding:
                add_rounding(proto, self._cutter.facts, self._cutter.roles.derived, rounding)
            return proto.SerializeToString()

        return self._tracer.run((id(self._model), rounding, *names), model, self._model.folder, feeds)

    def _envelope(self, sample: Sample, name: str, beside: Collection[str]) -> Envelope | None:
        """Rounding can flip an argmax, or be amplified, without any fusion being wrong."""
        with self._lock:
            exact = self._values(sample, beside)
            if exact is None or name not in exact:
                return None
            envelopes = self._cache.setdefault(sample, _Traced()).envelopes
            if name not in envelopes:
                found = {each: Envelope(value, value) for each, value in exact.items()}
                rng, rounding = np.random.default_rng(0), self._precision.rounding
                for _ in range(ROUNDING_DRAWS):
                    feeds = {
                        each: _jittered(value, rounding, rng) for each, value in self._feeds(sample).items()
                    }
                    try:
                        draw = self._run(list(exact), feeds, rounding)
                    except (CannotLoad, Rejected, GaveUp):
                        break
                    for each, (low, high) in found.items():
                        if draw[each].shape == low.shape:
                            found[each] = Envelope(np.fmin(low, draw[each]), np.fmax(high, draw[each]))
                envelopes.update(found)
            return envelopes[name]


def shapes_of(feeds: Arrays, shape_tensors: Collection[str]) -> Shapes:
    return {
        name: tuple(value.ravel().tolist()) if name in shape_tensors else value.shape
        for name, value in feeds.items()
    }


def _jittered(value: np.ndarray, rounding: float, rng: np.random.Generator) -> np.ndarray:
    if value.dtype.kind != "f":
        return value
    noisy = value * (1 + rounding * rng.standard_normal(value.shape))
    return np.where(value == np.floor(value), value, noisy).astype(value.dtype)


def _why(error: Exception) -> str:
    verb = {CannotLoad: "cannot load the model", Rejected: "rejects these inputs", GaveUp: "gave up"}[
        type(error)
    ]
    return f"onnxruntime {verb} ({' '.join(str(error).split())[:300]})"


def _mismatch(name: str, actual: np.ndarray, expected: np.ndarray, error: float) -> str:
    if actual.shape != expected.shape:
        return f"{name} has the shape {list(actual.shape)}, and should have {list(expected.shape)}"
    if math.isinf(error):
        return f"{name} holds NaN or infinity where the reference does not"
    return f"{name} is off by {error:.1%} (relative L2 error)"
