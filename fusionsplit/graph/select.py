"""From the nodes, tensors and ops that a user names to barriers.

A name or a glob stands for the sites among its tensors. It is refused only when there are none.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import onnx

from fusionsplit.barrier import Barrier, Kind
from fusionsplit.errors import BadInput
from fusionsplit.graph.facts import Facts
from fusionsplit.graph.patterns import Names
from fusionsplit.graph.scopes import Scope, qualified, scoped_graphs
from fusionsplit.graph.sites import INITIALIZER, INPUT, Site, survey_tensors
from fusionsplit.graph.walk import reads


class NodePlace(NamedTuple):
    scope: Scope
    label: str
    node: onnx.NodeProto
    #: In the main graph's node list: the node, or the one around its subgraph.
    top_index: int


def list_nodes(graph: onnx.GraphProto) -> list[NodePlace]:
    return [
        NodePlace(scoped.scope, label, node, (*scoped.path, index)[0])
        for scoped in scoped_graphs(graph)
        for index, (label, node) in enumerate(zip(scoped.labels, scoped.graph.node, strict=True))
    ]


def name_nodes(nodes: list[NodePlace]) -> Names[NodePlace]:
    return Names("node", (((qualified(n.scope, n.label), n.label, n.node.name), n) for n in nodes))


class Selector:
    """Finds tensors in a model that has no barriers."""

    def __init__(self, proto: onnx.ModelProto, facts: Facts) -> None:
        self.tensors = survey_tensors(proto, facts=facts)
        self._by_name = {(site.scope, site.tensor): site for site in self.tensors}
        self._nodes = list_nodes(proto.graph)

    def named(self, pattern: str) -> list[Site]:
        return self._tensor_names.match(pattern)

    def outputs_of_node(self, pattern: str) -> list[Site]:
        return self._outputs(self._node_names.match(pattern))

    def outputs_of_op(self, pattern: str) -> list[Site]:
        return self._outputs(
            Names("op", (([each.node.op_type], each) for each in self._nodes)).match(pattern)
        )

    def barriers(
        self, kind: Kind, after: list[str], before: list[str], tensors: list[str], ops: list[str]
    ) -> list[Barrier]:
        if before and kind != "plugin":
            raise BadInput("A single edge takes only a plugin; name the tensor, to guard all its readers.")
        groups = [(f"after {each!r}", self.outputs_of_node(each)) for each in after]
        groups += [(f"on {each!r}", self.named(each)) for each in tensors]
        groups += [(f"after any {each!r}", self.outputs_of_op(each)) for each in ops]
        chosen = []
        for where, group in groups:
            self._require_site(kind, where, group)
            chosen += [Barrier(kind, site.tensor, scope=site.scope) for site in group if kind in site.kinds]
        for pattern in before:
            nodes = self._node_names.match(pattern)
            edges = [(each, self._visible(each.scope, name)) for each in nodes for name in reads(each.node)]
            self._require_site(kind, f"before {pattern!r}", [site for _, site in edges])
            chosen += [
                Barrier(kind, site.tensor, scope=reader.scope, before=reader.label)
                for reader, site in edges
                if kind in site.kinds
            ]
        return chosen

    def check(self, barrier: Barrier) -> None:
        """Refuse a plugin or output barrier that is not on a site."""
        site = self._visible(barrier.scope, barrier.tensor)
        self._require_site(barrier.kind, f"on {barrier.tensor!r}", [site])

    def _require_site(self, kind: Kind, where: str, group: list[Site]) -> None:
        if any(kind in site.kinds for site in group):
            return
        message = f"No {kind} barrier can go {where}: "
        if not group:
            raise BadInput(message + "there is no tensor there.")
        group = sorted(group, key=lambda site: site.op == INITIALIZER)
        reasons = [f"{site.tensor!r} is not a site, as {dict(site.refusals)[kind]}" for site in group[:3]]
        message += "; ".join(reasons) + "."
        if group[0].kinds:
            message += f" It can take --kind {group[0].kinds[0]}."
        if nearest := self._nearest(group[0], kind):
            message += f" The nearest {kind} site is --tensor {qualified(nearest.scope, nearest.tensor)!r}."
        raise BadInput(message)

    def _nearest(self, start: Site, kind: Kind) -> Site | None:
        """By the fewest nodes between; where no path leads to a site, by place in the node list."""
        touching: dict[Site, list[list[Site]]] = defaultdict(list)
        for each in self._nodes:
            group = self._outputs([each]) + [self._visible(each.scope, name) for name in reads(each.node)]
            for site in group:
                touching[site].append(group)
        seen, queue = {start}, deque([start])
        while queue:
            if kind in (site := queue.popleft()).kinds and site.op != INPUT:
                return site
            for group in touching[site]:
                queue.extend(other for other in group if other not in seen)
                seen.update(group)
                group.clear()  # Each node is crossed once.
        sites = (site for site in self.tensors if kind in site.kinds)
        return min(sites, key=lambda site: abs(site.index - start.index), default=None)

    def _outputs(self, nodes: Iterable[NodePlace]) -> list[Site]:
        return [self._by_name[each.scope, name] for each in nodes for name in each.node.output if name]

    def _visible(self, scope: Scope, name: str) -> Site:
        keys = ((scope[:depth], name) for depth in range(len(scope), -1, -1))
        return next(self._by_name[key] for key in keys if key in self._by_name)

    @cached_property
    def _node_names(self) -> Names[NodePlace]:
        return name_nodes(self._nodes)

    @cached_property
    def _tensor_names(self) -> Names[Site]:
        return Names("tensor", (((qualified(s.scope, s.tensor), s.tensor), s) for s in self.tensors))
