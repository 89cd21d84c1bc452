"""Optimization profiles, as plain data."""

from typing import NamedTuple

Shape = tuple[int, ...]


class ShapeRange(NamedTuple):
    """One input's shapes in one profile. For a shape-tensor input these are its values."""

    min: Shape
    opt: Shape
    max: Shape


Profile = dict[str, ShapeRange]
