"""The sizes that dimensions take under the user's profiles."""

from collections.abc import Iterable, Sequence

from fusionsplit.graph.bounds import Box, Point
from fusionsplit.graph.dims import Dim, Expr, Scalar
from fusionsplit.graph.facts import Facts
from fusionsplit.profiles import Profile, ShapeRange

#: Min, opt and max, for each profile.
Extent = tuple[tuple[int, int, int], ...]


class Extents:
    def __init__(self, facts: Facts, profiles: Sequence[Profile]) -> None:
        corners = [
            [{name: entry[end] for name, entry in profile.items()} for end in range(3)]
            for profile in profiles
        ]
        self.facts = facts.valid_for(*(least for least, _, _ in corners))
        self._boxes, self._opts = [], []
        for least, opt, most in corners:
            ranges: dict[str, tuple[int, int]] = {}
            for name, size in (*facts.symbols(least), *facts.symbols(most)):
                ends = (size, *ranges.get(name, ()))
                ranges[name] = min(ends), max(ends)
            self._boxes.append(Box(ranges))
            self._opts.append(Point(dict(facts.symbols(opt))))
        self._extents: dict[Dim | None, Extent | None] = {None: None}

    def of(self, dim: Dim | None) -> Extent | None:
        """None when some profile does not bound the dimension."""
        if dim not in self._extents:
            found = []
            for box, point in zip(self._boxes, self._opts, strict=True):
                bounds, opt = box.bounds(dim), point.at(dim)
                if bounds and opt is not None and opt >= 0:
                    found.append((max(bounds[0], 0), opt, bounds[1]))
            self._extents[dim] = tuple(found) if len(found) == len(self._boxes) else None
        return self._extents[dim]

    def ranges(self, dims: Iterable[Dim | None]) -> list[ShapeRange]:
        """For each profile, of dimensions that are all bounded."""
        extents = [self.of(dim) or () for dim in dims]
        return [
            ShapeRange(*(tuple(extent[profile][end] for extent in extents) for end in range(3)))
            for profile in range(len(self._boxes))
        ]

    def largest(self, dims: Sequence[Dim | None]) -> list[tuple[int, ...]]:
        """The max shape in each profile, with 1 for a dimension that nothing bounds."""
        known = [dim if isinstance(dim, int) or self.of(dim) else 1 for dim in dims]
        return [entry.max for entry in self.ranges(known)] or [
            tuple(dim for dim in known if isinstance(dim, int))
        ]

    def follows_inputs(self, dim: Dim | None) -> bool:
        """Whether it is smallest at the min shapes and largest at the max shapes, unlike `H % 8`."""
        extent = self.of(dim)
        return extent is not None and all(
            (least, most) == (box.lowest.at(dim), box.highest.at(dim))
            for box, (least, _, most) in zip(self._boxes, extent, strict=True)
        )

    def equal(self, a: Expr, b: Expr) -> bool:
        """By their spelling, or at every size of every profile."""
        if a == b:
            return True
        if a.symbols.isdisjoint(b.symbols) or not self.of(a) or self.of(a) != self.of(b):
            return False
        return all(box.always_equal(a, b) for box in self._boxes)


class Axes:
    """The dynamic axes of a piece's inputs."""

    def __init__(self, extents: Extents, inputs: Iterable[str]) -> None:
        self._extents = extents
        self._places: dict[Expr, tuple[str, int]] = {}
        for name in inputs:
            for axis, dim in enumerate(extents.facts[name].dims or ()):
                if isinstance(dim, Expr):
                    self._places.setdefault(dim, (name, axis))
        # Only dimensions with the same bounds can be equal. The simplest spelling goes first.
        self._alike: dict[Extent | None, list[Expr]] = {}
        for dim in sorted(self._places, key=lambda dim: dim.depth):
            self._alike.setdefault(extents.of(dim), []).append(dim)

    def simplest(self, dim: Expr) -> Expr:
        """One spelling for all the dimensions that are equal to this one."""
        alike = self._alike.get(self._extents.of(dim), ())
        return next((other for other in alike if self._extents.equal(other, dim)), dim)

    def find(self, dim: Scalar) -> tuple[str, int] | None:
        """An input and its axis that have this size."""
        return self._places.get(self.simplest(dim)) if isinstance(dim, Expr) else None
