"""Reading a GraphProto: subgraphs, captured tensors, labels and order."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator

import onnx

from fusionsplit.errors import BadInput


def subgraphs(node: onnx.NodeProto) -> Iterator[tuple[str, onnx.GraphProto]]:
    """The bodies of a node, each with the name of its attribute."""
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.name, attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            for index, graph in enumerate(attribute.graphs):
                yield f"{attribute.name}[{index}]", graph


def constant_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {
        tensor.values.name for tensor in graph.sparse_initializer
    }


def runtime_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller must feed: older exporters list the initializers too."""
    constants = constant_names(graph)
    return [value for value in graph.input if value.name not in constants]


def reads(node: onnx.NodeProto) -> list[str]:
    """Every tensor that a node needs from its own graph, those that its bodies capture included."""
    names = [name for name in node.input if name]
    for _, body in subgraphs(node):
        names += captures(body)
    return names


def captures(body: onnx.GraphProto) -> list[str]:
    """The tensors that a subgraph takes from the graphs around it."""
    local = constant_names(body) | {value.name for value in body.input}
    local.update(name for node in body.node for name in node.output)
    used = [name for node in body.node for name in reads(node)] + [value.name for value in body.output]
    return [name for name in dict.fromkeys(used) if name not in local]


def node_labels(graph: onnx.GraphProto) -> list[str]:
    """A unique label per node: its name, or "name#index" when shared, or "Op#index" when it has none."""
    counts = Counter(node.name for node in graph.node)
    return [
        node.name if node.name and counts[node.name] == 1 else f"{node.name or node.op_type}#{index}"
        for index, node in enumerate(graph.node)
    ]


def topological_order(graph: onnx.GraphProto) -> list[int]:
    """Node indices with producers first. A list that is already sorted keeps its order."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needs = [{producers[name] for name in reads(node) if name in producers} for node in graph.node]
    readers = defaultdict(list)
    for index, sources in enumerate(needs):
        for source in sources:
            readers[source].append(index)
    ready = [index for index, sources in enumerate(needs) if not sources]
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for reader in readers[done]:
            needs[reader].remove(done)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(needs):
        raise BadInput(f"The graph has a cycle through node {node_labels(graph)[_on_cycle(needs)]!r}.")
    return order


def _on_cycle(needs: list[set[int]]) -> int:
    index = next(index for index, sources in enumerate(needs) if sources)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(needs[index])
    return index
