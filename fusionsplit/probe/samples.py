"""The shapes at which a profile is run."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import onnx

from fusionsplit.graph.walk import runtime_inputs
from fusionsplit.profiles import Profile, Shape

Shapes = dict[str, Shape]
Axis = tuple[str, int]


@dataclass(frozen=True)
class Sample:
    """One set of inputs for the original model."""

    profile: int
    label: str
    shapes: tuple[tuple[str, Shape], ...]
    seed: int
    #: Which of the user's own inputs these are.
    given: int | None = None


def sample_from_json(data: dict[str, Any]) -> Sample:
    return Sample(**{**data, "shapes": tuple((name, tuple(shape)) for name, shape in data["shapes"])})


def profile_samples(
    graph: onnx.GraphProto,
    shape_inputs: Collection[str],
    index: int,
    profile: Profile,
    seed: int,
    accepts: Callable[[Sample], bool | None],
) -> list[Sample]:
    """Opt, min, max, two mixed corners and two interior shapes, where the model accepts them.

    `accepts` says None when it cannot tell. The seed chooses the data, the corners and the interior.
    """
    taken: dict[tuple[tuple[str, Shape], ...], Sample] = {}

    def take(label: str, alternatives: list[Shapes]) -> None:
        for shapes in alternatives:
            sample = Sample(index, label, tuple(shapes.items()), seed)
            if sample.shapes in taken:
                return
            accepted = accepts(sample)
            if accepted or (accepted is None and shapes is alternatives[-1]):
                taken[sample.shapes] = sample
                return

    bounds = {
        label: {name: getattr(each, label) for name, each in profile.items()}
        for label in ("opt", "min", "max")
    }
    for label, shapes in bounds.items():
        take(label, [shapes])
    # From the boldest choice to the safest: odd sizes, then equal ranges moving together, then even steps.
    by_name, by_range = _groups(graph, shape_inputs, profile)
    ways = [(by_name, False), (by_range, False), (by_name, True), (by_range, True)]
    mixed = [list(_mixed(profile, groups, stepped, random.Random(seed))) for groups, stepped in ways]
    for label, alternatives in zip(
        ("corner", "corner", "interior", "interior"), zip(*mixed, strict=True), strict=True
    ):
        take(label, list(alternatives))

    # A dynamic profile has not passed unless a shape other than opt ran, whatever onnxruntime makes of it.
    if all(sample.label == "opt" for sample in taken.values()):
        for label, shapes in bounds.items():
            taken.setdefault(tuple(shapes.items()), Sample(index, label, tuple(shapes.items()), seed))
    return list(taken.values())


def _groups(
    graph: onnx.GraphProto, shape_inputs: Collection[str], profile: Profile
) -> tuple[list[list[Axis]], list[list[Axis]]]:
    """The dynamic axes, grouped by their name and by their range."""
    by_name: dict[Hashable, list[Axis]] = defaultdict(list)
    by_range: dict[Hashable, list[Axis]] = defaultdict(list)
    for value in runtime_inputs(graph):
        dims = () if value.name in shape_inputs else value.type.tensor_type.shape.dim
        for axis, sizes in enumerate(zip(*profile[value.name], strict=True)):
            if sizes[0] != sizes[2]:
                name = dims[axis].dim_param if axis < len(dims) else ""
                by_name[(name, sizes) if name else (value.name, axis)].append((value.name, axis))
                by_range[sizes].append((value.name, axis))
    return list(by_name.values()), list(by_range.values())


def _mixed(profile: Profile, groups: list[list[Axis]], stepped: bool, rng: random.Random) -> Iterator[Shapes]:
    ranges = [[shape[axis] for shape in profile[name]] for (name, axis), *_ in groups]
    high = [order % 2 == 0 for order in range(len(groups))]
    rng.shuffle(high)
    choices = [
        [sizes[2 * (up == side)] for sizes, up in zip(ranges, high, strict=True)] for side in (True, False)
    ]
    choices += [[_interior(sizes, stepped, above, rng) for sizes in ranges] for above in (False, True)]
    for choice in choices:
        shapes = {name: list(each.opt) for name, each in profile.items()}
        for group, size in zip(groups, choice, strict=True):
            for name, axis in group:
                shapes[name][axis] = size
        yield {name: tuple(shape) for name, shape in shapes.items()}


def _interior(sizes: list[int], stepped: bool, above_opt: bool, rng: random.Random) -> int:
    """A size on one side of opt, or else on the other; odd where it may be, since kernels favour even."""
    low, opt, high = sizes
    step = math.gcd(*sizes) if stepped else 1
    below, above = range(low + step, opt, step), range(opt + step, high, step)
    side = (above or below) if above_opt else (below or above)
    if not side:
        return high if above_opt else low
    size = rng.choice(side)
    return size | 1 if not stepped and size | 1 in side else size
