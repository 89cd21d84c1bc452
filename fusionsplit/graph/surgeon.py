"""To and from graphsurgeon's Graph. Only a caller who has one pays for importing it."""

import sys
from typing import TYPE_CHECKING

import onnx

from fusionsplit.errors import BadInput
from fusionsplit.graph import marks

if TYPE_CHECKING:
    from onnx_graphsurgeon import Graph


def is_graph(value: object) -> bool:
    module = sys.modules.get("onnx_graphsurgeon")
    return module is not None and isinstance(value, module.Graph)


def to_proto(graph: "Graph") -> onnx.ModelProto:
    import onnx_graphsurgeon as gs

    domains = graph.import_domains
    try:
        # Exporting adds to a graph's list of domains, so it gets a list of its own meanwhile.
        graph.import_domains = None if domains is None else list(domains)
        return gs.export_onnx(graph)
    except Exception as error:  # graphsurgeon raises its own, onnx's and built-in errors.
        raise BadInput(f"graphsurgeon cannot export this graph: {error}") from None
    finally:
        graph.import_domains = domains


def to_graph(proto: onnx.ModelProto) -> "Graph":
    import onnx_graphsurgeon as gs

    graph = gs.import_onnx(proto)
    graph.doc_string = marks.doc_with_marks(proto.graph)
    return graph
