"""The barriers that a model can take, and what each costs its user."""

import functools
from collections import defaultdict
from collections.abc import Collection

from onnx import TensorProto

from fusionsplit.barrier import KINDS, Barrier, Kind, Placement
from fusionsplit.diagnose import named_nodes
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.fingerprint import in_words
from fusionsplit.graph.sites import PLUGIN_TYPES, Site, find_sites
from fusionsplit.verdict import Verdict

#: Stands in for the size of a tensor that depends on the data.
UNKNOWN_BYTES = 1 << 62


class Menu:
    def __init__(self, cutter: Cutter, plugin_types: Collection[str] | None = None) -> None:
        self.cutter = cutter
        self.whole = range(len(cutter.steps))
        self._plugin_types = (
            set(map(TensorProto.DataType.Value, plugin_types)) if plugin_types else PLUGIN_TYPES
        )
        self._positions = {cutter.labels[index]: position for position, index in enumerate(cutter.steps)}

    @functools.cached_property
    def _sites(self) -> dict[int, list[Site]]:
        sites = defaultdict(list)
        for site in find_sites(self.cutter.proto, self.cutter.roles, self.cutter.facts):
            sites[site.index].append(site)
        return dict(sites)

    def barriers(self, window: range, kind: Kind) -> list[Barrier]:
        """In graph order, but for tensors computed from constants, which come last."""
        cutter = self.cutter
        if kind == "split":
            cuts = filter(cutter.can_split, window[:-1])
            return [Barrier(kind, after=cutter.labels[cutter.steps[position]]) for position in cuts]
        sites = [
            site
            for piece in cutter.pieces(window)
            for index in piece.nodes
            for site in self._sites.get(index, ())
            if kind in site.kinds
            and (self._plugin_carries(site) if kind == "plugin" else site.tensor not in piece.outputs)
        ]
        sites.sort(key=lambda site: site.constant)
        return [Barrier(kind, site.tensor, scope=site.scope) for site in sites]

    def cost(self, barrier: Barrier) -> tuple[int, ...]:
        """By kind, then constants last, then bytes at the max shape, then batch-first tensors."""
        cutter, rank = self.cutter, KINDS.index(barrier.kind)
        if barrier.kind == "split":
            return rank, 0, cutter.crossing_bytes(self._positions[barrier.after]), 0
        facts = cutter.facts.within(barrier.scope)
        largest = [{name: each.max for name, each in profile.items()} for profile in cutter.profiles]
        sizes = [facts.nbytes(barrier.tensor, shapes) for shapes in largest]
        size = max(UNKNOWN_BYTES if size is None else size for size in sizes)
        batches = {fact.dims[0] for fact in facts.inputs.values() if fact.dims}
        dims = facts[barrier.tensor].dims if barrier.tensor in facts else None
        return rank, barrier.tensor in cutter.roles.constant, size, not (dims and dims[0] in batches)

    def suspects(self, failure: Verdict) -> list[int]:
        """The nodes that an error names, or the one that makes the first tensor to diverge."""
        if failure.tensor is None:
            return [self._positions[label] for label in named_nodes(failure.message, self._positions)]
        nodes = self.cutter.proto.graph.node
        if any(value.name == failure.tensor for value in self.cutter.proto.graph.output):
            return []  # every fault shows there
        return [
            position
            for position, index in enumerate(self.cutter.steps)
            if failure.tensor in nodes[index].output
        ]

    def labels(self, window: range) -> list[str]:
        return [self.cutter.labels[self.cutter.steps[position]] for position in window]

    def stage_of(self, barrier: Barrier, placement: Placement) -> int:
        """The index of the placement's stage in which the barrier would lie."""
        splits = (self._position(each) for each in placement if each.kind == "split")
        return sum(split < self._position(barrier) for split in splits)

    def in_words(self, window: range, placement: Placement) -> str:
        steps, copied = self.cutter.steps, self.cutter.roles.derived
        subject = (
            "the model" if window == self.whole else f"nodes {steps[window[0]] + 1}-{steps[window[-1]] + 1}"
        )
        placement = frozenset(
            each for each in placement if each.tensor in copied or self._position(each) in window
        )
        if len(placement) > 2:
            return f"{subject} with {len(placement)} barriers"
        return " with ".join(filter(None, [subject, " and ".join(map(in_words, sorted(placement)))]))

    def _position(self, barrier: Barrier) -> int:
        return (
            self._positions[barrier.after]
            if barrier.after
            else self._site_positions[barrier.scope, barrier.tensor]
        )

    @functools.cached_property
    def _site_positions(self) -> dict[tuple[tuple[str, ...], str], int]:
        sites = (site for sites in self._sites.values() for site in sites)
        return {(site.scope, site.tensor): self.cutter.position_of(site.index) for site in sites}

    def _plugin_carries(self, site: Site) -> bool:
        fact = self.cutter.facts.within(site.scope).get(site.tensor)
        return not fact or not fact.elem_type or fact.elem_type in self._plugin_types
