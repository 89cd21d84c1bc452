"""Which steps of a model differ only in names and weights, as those of its repeated blocks do."""

from collections.abc import Hashable

from fusionsplit.graph.cut import Cutter

#: Beyond this, distances are all alike: a mask is a little further from each block that reads it.
NEAR = 16


def step_likeness(cutter: Cutter) -> list[int]:
    """A number for each position, equal where the op, attributes, types, shapes and nearby wiring are."""
    nodes = cutter.proto.graph.node
    made_at: dict[str, int] = {}
    numbers: dict[Hashable, int] = {}

    def operand(name: str, position: int) -> Hashable:
        fact = cutter.facts.get(name)
        distance = min(NEAR, position - made_at[name]) if name in made_at else NEAR
        return distance, name in cutter.roles.constant, fact and fact.key

    likeness = []
    for position, index in enumerate(cutter.steps):
        node = nodes[index]
        made_at.update(dict.fromkeys(filter(None, node.output), position))
        attributes = tuple(each.SerializeToString() for each in node.attribute)
        operands = tuple(operand(name, position) for name in (*node.input, *node.output))
        likeness.append(numbers.setdefault((node.domain, node.op_type, attributes, operands), len(numbers)))
    return likeness
