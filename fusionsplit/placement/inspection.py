"""`inspect`, and what it tells as plain data."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from fusionsplit.barrier import Barrier, Kind
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.facts import Facts
from fusionsplit.graph.select import Selector
from fusionsplit.graph.sites import Site, type_name
from fusionsplit.graph.splits import label_at
from fusionsplit.placement.arguments import (
    InGraphKind,
    Patterns,
    Profiles,
    Source,
    check_kind,
    listed,
    open_model,
    optional_profiles,
    unpatch,
)
from fusionsplit.profiles import Profile


@dataclass(frozen=True)
class TensorInfo:
    tensor: str
    #: The producer's label and op.
    node: str
    op: str
    scope: tuple[str, ...]
    #: None where it is unknown.
    type: str | None
    shape: tuple[int | str | None, ...] | None
    #: At the largest max shape of the profiles.
    bytes: int | None
    kinds: tuple[Kind, ...]
    #: Why each of the other kinds is refused.
    refused: dict[Kind, str]


@dataclass(frozen=True)
class SplitInfo:
    after: str
    #: The tensors that the next stage takes over.
    crossing: tuple[str, ...]
    bytes: int | None


@dataclass(frozen=True)
class Inspection:
    sites: list[TensorInfo]
    #: The tensors that a filter named and that are not sites.
    not_sites: list[TensorInfo]
    barriers: list[Barrier]
    #: Narrowest first.
    splits: list[SplitInfo]


def inspect(
    model: Source,
    *,
    node: Patterns = (),
    tensor: Patterns = (),
    op: Patterns = (),
    kind: InGraphKind | None = None,
    profiles: Profiles = (),
    splits: int = 5,
) -> Inspection:
    """List a model's sites, its barriers, and its `splits` narrowest places to split.

    With `node`, `tensor` or `op`, only the tensors that they name are listed, sites or not.
    """
    if kind is not None:
        check_kind(kind)
    proto, barriers = unpatch(open_model(model, to_write=False).proto)
    resolved = optional_profiles(proto, profiles)
    cutter = Cutter(proto, resolved)
    selector = Selector(proto, cutter.facts)
    named = {
        site
        for find, patterns in (
            (selector.outputs_of_node, node),
            (selector.named, tensor),
            (selector.outputs_of_op, op),
        )
        for pattern in listed(patterns)
        for site in find(pattern)
    }
    sites, not_sites = [], []
    for site in selector.tensors:
        if (kind in site.kinds) if kind else site.kinds:
            sites += [site] if site in named or not named else []
        elif site in named:
            not_sites.append(site)
    return Inspection(
        sites=_describe(sites, cutter.facts, resolved),
        not_sites=_describe(not_sites, cutter.facts, resolved),
        barriers=barriers,
        splits=_narrowest_splits(cutter, splits),
    )


def _describe(sites: Sequence[Site], facts: Facts, profiles: list[Profile]) -> list[TensorInfo]:
    views = {scope: facts.within(scope) for scope in {site.scope for site in sites}}
    largest = [{name: shapes.max for name, shapes in profile.items()} for profile in profiles or [{}]]
    by_profile = [[views[site.scope].nbytes(site.tensor, shapes) for site in sites] for shapes in largest]
    described = []
    for site, *sizes in zip(sites, *by_profile, strict=True):
        declared = views[site.scope].value_info(site.tensor).type.tensor_type
        described.append(
            TensorInfo(
                site.tensor,
                site.node,
                site.op,
                site.scope,
                type=type_name(declared.elem_type) if declared.elem_type else None,
                shape=_shape(declared),
                bytes=None if None in sizes else max(sizes),
                kinds=site.kinds,
                refused=dict(site.refusals),
            )
        )
    return described


def _shape(declared: onnx.TypeProto.Tensor) -> tuple[int | str | None, ...] | None:
    if not declared.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in declared.shape.dim
    )


def _narrowest_splits(cutter: Cutter, count: int) -> list[SplitInfo]:
    """By the bytes that cross; among equals, those nearest the middle, which leave the smallest stages."""
    steps = len(cutter.steps)
    possible = filter(cutter.can_split, range(steps) if count else ())
    narrowest = heapq.nsmallest(
        count, possible, key=lambda at: (cutter.crossing_bytes(at), abs(2 * at - steps))
    )
    return [
        SplitInfo(
            after=label_at(cutter, position),
            crossing=tuple(cutter.crossing(position)),
            bytes=cutter.crossing_bytes(position) if cutter.profiles else None,
        )
        for position in narrowest
    ]
