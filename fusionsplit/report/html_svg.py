"""Draws a small acyclic graph as SVG, in rows from top to bottom."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Collection
from html import escape
from statistics import fmean
from typing import NamedTuple

WIDTH, HEIGHT, GAP, PITCH, MARGIN = 196, 40, 18, 66, 12
#: Characters that fit in a box.
FITS = 28


class Box(NamedTuple):
    title: str
    name: str
    style: str = ""


class Edge(NamedTuple):
    source: object
    target: object
    tensor: str
    style: str = ""


def draw(boxes: dict[object, Box], edges: list[Edge], below_cut: Collection[object] = ()) -> str:
    """A dashed line is drawn above the boxes in `below_cut`, and below those that lead to them."""
    if not boxes:
        return ""
    rows = _assign_rows(boxes, edges, below_cut)
    # An edge holds a place in each row that it passes, so that it never runs behind a box.
    routes = []
    for edge in edges:
        passed = {(edge, row): row for row in range(rows[edge.source] + 1, rows[edge.target])}
        rows.update(passed.items())
        routes.append([edge.source, *passed, edge.target])
    widths = {key: WIDTH if key in boxes else 0 for key in rows}
    xs = _assign_columns(rows, routes, widths)
    tops = {key: MARGIN + row * PITCH for key, row in rows.items()}
    width = max(xs[key] + widths[key] / 2 for key in rows) + MARGIN
    height = max(tops.values()) + HEIGHT + MARGIN
    parts = [
        _edge(edge, [(xs[key], tops[key]) for key in route])
        for edge, route in zip(edges, routes, strict=True)
    ]
    if below_cut:
        y = min(tops[key] for key in below_cut) - (PITCH - HEIGHT) / 2 - 3
        width += 44
        parts.append(
            f'<g class="cut"><path d="M0 {y}H{width - 44:.0f}"/>'
            f'<text x="{width - 38:.0f}" y="{y + 4}">split</text></g>'
        )
    parts += [_box(box, xs[key], tops[key]) for key, box in boxes.items()]
    return (
        f'<svg role="img" aria-label="Part of the graph" width="{width:.0f}" '
        f'viewBox="0 0 {width:.0f} {height}">{"".join(parts)}</svg>'
    )


def _assign_rows(
    keys: Collection[object], edges: list[Edge], below_cut: Collection[object]
) -> dict[object, int]:
    parents = {key: [edge.source for edge in edges if edge.target == key] for key in keys}
    fed = {edge.source for edge in edges} | {key for key in keys if isinstance(key, int)}
    above_cut = [key for key in keys if key in fed and key not in below_cut]
    for key in below_cut:
        parents[key] = parents[key] + above_cut
    order = list(graphlib.TopologicalSorter(parents).static_order())
    rows: dict[object, int] = {}
    for key in order:
        rows[key] = max((rows[parent] + 1 for parent in parents[key]), default=0)
    # Side branches start just above where they join.
    for key in reversed(order):
        rows[key] = min((rows[child] - 1 for child in keys if key in parents[child]), default=rows[key])
    return rows


def _assign_columns(
    rows: dict[object, int], routes: list[list[object]], widths: dict[object, int]
) -> dict[object, float]:
    """Sweep down, up and down, moving each row towards its neighbours in the row just placed."""
    above, below = defaultdict(list), defaultdict(list)
    for upper, lower in itertools.chain.from_iterable(map(itertools.pairwise, routes)):
        above[lower].append(upper)
        below[upper].append(lower)
    levels = [[key for key in rows if rows[key] == row] for row in sorted(set(rows.values()))]
    xs = dict.fromkeys(rows, 0.0)
    for linked, sweep in ((above, levels), (below, levels[::-1]), (above, levels)):
        for level in sweep:
            wanted = {key: fmean(xs[other] for other in linked[key] or [key]) for key in level}
            right = float("-inf")
            for key in sorted(level, key=wanted.__getitem__):
                xs[key] = max(wanted[key], right + GAP + widths[key] / 2)
                right = xs[key] + widths[key] / 2
            drift = fmean(xs[key] - wanted[key] for key in level)
            xs.update({key: xs[key] - drift for key in level})
    left = min(xs[key] - widths[key] / 2 for key in rows)
    return {key: round(x - left + MARGIN) for key, x in xs.items()}


def _edge(edge: Edge, stops: list[tuple[float, int]]) -> str:
    path = f"M{stops[0][0]} {stops[0][1] + HEIGHT}"
    for (from_x, from_top), (x, top) in itertools.pairwise(stops):
        middle = (from_top + HEIGHT + top - 6) / 2
        path += f"V{from_top + HEIGHT}C{from_x} {middle} {x} {middle} {x} {top - 6}"
    return (
        f'<g class="edge {edge.style}"><title>{escape(edge.tensor)}</title><path d="{path}"/>'
        f'<polygon points="{x - 4},{top - 7} {x + 4},{top - 7} {x},{top}"/></g>'
    )


def _box(box: Box, x: float, top: int) -> str:
    return (
        f'<g class="box {box.style}"><title>{escape(box.name)}</title>'
        f'<rect x="{x - WIDTH / 2}" y="{top}" width="{WIDTH}" height="{HEIGHT}" rx="7"/>'
        f'<text class="op" x="{x}" y="{top + 17}">{escape(_shorten(box.title))}</text>'
        f'<text class="name" x="{x}" y="{top + 32}">{escape(_shorten(box.name))}</text></g>'
    )


def _shorten(text: str) -> str:
    """Exporters put what tells names apart at their end."""
    return text if len(text) <= FITS else "\u2026" + text[1 - FITS :]
