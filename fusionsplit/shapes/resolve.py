"""Checking the user's shapes against the model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from fusionsplit.errors import BadInput
from fusionsplit.profiles import Profile, Shape, ShapeRange
from fusionsplit.shapes.declared import MAX_INPUT_BYTES, Input, declared_inputs, unknown_input
from fusionsplit.shapes.syntax import as_profiles, as_shape, format_shape, format_shapes


def needs_profiles(graph: onnx.GraphProto) -> bool:
    return any(each.dynamic for each in declared_inputs(graph).values())


def resolve_profiles(graph: onnx.GraphProto, profiles: Any) -> list[Profile]:
    """Check profiles, expand `*`, and list every input in the model's order. Plain lists are accepted."""
    inputs = declared_inputs(graph)
    given = as_profiles(profiles or [{}])
    return [_resolve(inputs, profile, f"Profile {number}") for number, profile in enumerate(given)]


def resolve_shapes(
    graph: onnx.GraphProto, profiles: Sequence[Profile], shapes: Sequence[Mapping[str, Sequence[int]]]
) -> list[tuple[int, dict[str, Shape]]]:
    """Complete each set of shapes to run, and pair it with every resolved profile that holds it."""
    inputs = declared_inputs(graph)
    pairs = []
    for given in shapes:
        static = {name: ShapeRange(*[as_shape(name, shape)] * 3) for name, shape in given.items()}
        complete = {name: each.opt for name, each in _resolve(inputs, static, "--shapes").items()}
        holders = [number for number, profile in enumerate(profiles) if holds(profile, complete)]
        if not holders:
            raise BadInput(
                f"The shapes {format_shapes(given)} are outside every profile. "
                "Widen --minShapes and --maxShapes, or change the shapes."
            )
        pairs += [(number, complete) for number in holders]
    return pairs


def holds(profile: Profile, shapes: Mapping[str, Shape]) -> bool:
    return all(
        _at_most(each.min, shapes[name]) and _at_most(shapes[name], each.max)
        for name, each in profile.items()
    )


def _at_most(low: Shape, high: Shape) -> bool:
    return len(low) == len(high) and all(a <= b for a, b in zip(low, high, strict=True))


def _resolve(inputs: dict[str, Input], given: Profile, where: str) -> Profile:
    given = _expand_wildcards(inputs, given, where)
    profile = {}
    for name, each in inputs.items():
        if name in given:
            profile[name] = given[name]
        elif each.fixed_shape is not None and not each.holds_shape:
            profile[name] = ShapeRange(*[each.fixed_shape] * 3)
        else:
            what = "values for the shape tensor" if each.holds_shape else "shape for the dynamic input"
            raise BadInput(
                f"{where} gives no {what} {each.describe()}. "
                "List all such inputs in each flag, with commas between them."
            )
        _check_range(each, profile[name], where)
    _check_shared_dimensions(inputs, profile, where)
    return profile


def _expand_wildcards(inputs: dict[str, Input], given: Profile, where: str) -> Profile:
    """An exact name wins over a pattern. A pattern that matches dynamic inputs skips static ones."""
    expanded: Profile = {}
    for pattern in [name for name in given if name not in inputs]:
        if pattern.count("*") > 1:
            raise BadInput(f"{where}: {pattern!r} has more than one *.")
        prefix, star, suffix = pattern.partition("*")
        names = [name for name in inputs if name.startswith(prefix) and name[len(prefix) :].endswith(suffix)]
        if not (star and names):
            raise unknown_input(pattern, inputs, where)
        for name in [name for name in names if inputs[name].dynamic] or names:
            if name not in given and expanded.setdefault(name, given[pattern]) != given[pattern]:
                raise BadInput(f"{where}: two patterns give {name!r} different shapes. Name it exactly.")
    return expanded | given


def _check_range(declared: Input, shapes: ShapeRange, where: str) -> None:
    for shape in shapes:
        if declared.holds_shape:
            _check_values(declared, shape, where)
        else:
            declared.check_shape(shape, where)
            _check_sizes(declared, shape, where)
    if not (_at_most(shapes.min, shapes.opt) and _at_most(shapes.opt, shapes.max)):
        low, opt, high = map(format_shape, shapes)
        raise BadInput(
            f"{where}: {declared.name!r} needs min <= opt <= max in every dimension, "
            f"but has min {low}, opt {opt} and max {high}."
        )


def _check_values(declared: Input, values: Shape, where: str) -> None:
    if declared.fixed_shape is not None and len(values) != (count := math.prod(declared.fixed_shape)):
        raise BadInput(
            f"{where}: {declared.describe()} is a shape tensor, so its numbers are its values. "
            f"Give {count} of them, not {format_shape(values)}."
        )


def _check_sizes(declared: Input, shape: Shape, where: str) -> None:
    given = f"{where}: {declared.name!r} at {format_shape(shape)}"
    if any(size < 0 for size in shape):
        raise BadInput(f"{given} has a negative dimension. Give the real sizes.")
    if math.prod(filter(None, shape)) * declared.dtype.itemsize > MAX_INPUT_BYTES:
        raise BadInput(f"{given} is past the limit of {MAX_INPUT_BYTES >> 30} GiB for one tensor.")


def _check_shared_dimensions(inputs: dict[str, Input], profile: Profile, where: str) -> None:
    first: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, each in inputs.items():
        for axis, dim in enumerate(() if each.holds_shape else each.dims or ()):
            if dim and isinstance(dim, str):
                sizes = tuple(shape[axis] for shape in profile[name])
                other, expected = first.setdefault(dim, (name, sizes))
                if sizes != expected:
                    raise BadInput(
                        f"{where}: dimension {dim!r} has min, opt and max {expected} in {other!r} but "
                        f"{sizes} in {name!r}. TensorRT requires dimensions of one name to be equal."
                    )
