"""From the nodes that a user names to splits."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from fusionsplit.barrier import Barrier
from fusionsplit.errors import BadInput
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.scopes import qualified
from fusionsplit.graph.select import list_nodes, name_nodes

_node_indices: WeakKeyDictionary[Cutter, dict[str, int]] = WeakKeyDictionary()


def position_after(cutter: Cutter, label: str) -> int:
    """The position of a split after the node with this label."""
    if cutter not in _node_indices:
        _node_indices[cutter] = {each: index for index, each in enumerate(cutter.labels)}
    if (index := _node_indices[cutter].get(label)) is None:
        raise BadInput(f"The main graph has no node {label!r} to split after.")
    return cutter.position_of(index)


def label_at(cutter: Cutter, position: int) -> str:
    return cutter.labels[cutter.steps[position]]


def choose_splits(cutter: Cutter, patterns: Iterable[str]) -> list[Barrier]:
    """A name or a glob stands for the splits that can be made after its nodes, and is refused if none can.

    Shape arithmetic and constants go wherever they are needed, so a split after them is one after the last
    node before them that works on data.
    """
    names = name_nodes(list_nodes(cutter.proto.graph))
    chosen = set()
    for pattern in patterns:
        nodes = names.match(pattern)
        positions = [cutter.position_of(node.top_index) for node in nodes if not node.scope]
        if not (possible := set(filter(cutter.can_split, positions))):
            first = nodes[0]
            position = cutter.position_of(first.top_index)
            reason = "it is inside a subgraph" if first.scope else cutter.why_not_split(position)
            raise _refusal(cutter, qualified(first.scope, first.label), position, reason)
        chosen |= possible
    return [Barrier("split", after=label_at(cutter, position)) for position in sorted(chosen)]


def check_split(cutter: Cutter, label: str) -> None:
    if reason := cutter.why_not_split(position := position_after(cutter, label)):
        raise _refusal(cutter, label, position, reason)


def _refusal(cutter: Cutter, label: str, position: int, reason: str | None) -> BadInput:
    possible = filter(cutter.can_split, range(len(cutter.steps)))
    nearest = min(possible, key=lambda other: abs(other - position), default=None)
    advice = "" if nearest is None else f" The nearest place is --after {label_at(cutter, nearest)!r}."
    return BadInput(f"Cannot split after {label!r}: {reason}.{advice}")
