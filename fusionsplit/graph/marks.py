"""How barriers look in a model. A patched model holds all that is needed to take them out again."""

import json
import re

import onnx

OP_TYPE = "FusionBarrier"
DOMAIN = "trt.plugins"

#: The end of the name that a barrier node shares with the one tensor that it adds. That is its output, read
#: by every reader or by one; or its input, where the guarded tensor is a graph output and keeps its name.
ALL_READERS, ONE_READER, UNGUARDED = "__barrier", "__edge_barrier", "__unguarded"

#: The doc string of an extra output.
EXTRA_OUTPUT = "fusionsplit barrier"
#: The doc string of barrier nodes in a model that imported their domain by itself.
KEEP_OPSET = f"The model imported {DOMAIN} before it had barriers."
#: graphsurgeon keeps only the graph's doc string, so there a last line of it lists the extra outputs.
_LISTED_OUTPUTS = re.compile(r'\nfusionsplit barriers: (\["[^\n]*"\])\Z')


def is_barrier(node: onnx.NodeProto) -> bool:
    return node.op_type == OP_TYPE and node.domain == DOMAIN and len(node.input) == len(node.output) == 1


def has_suffix(node: onnx.NodeProto, suffix: str) -> bool:
    return node.name.rstrip("0123456789").endswith(suffix)


def extra_outputs(graph: onnx.GraphProto) -> list[str]:
    listed = _LISTED_OUTPUTS.search(str(graph.doc_string))
    names = set(json.loads(listed[1]) if listed else ())
    return [value.name for value in graph.output if value.doc_string == EXTRA_OUTPUT or value.name in names]


def doc_without_marks(graph: onnx.GraphProto) -> str:
    return _LISTED_OUTPUTS.sub("", str(graph.doc_string))


def doc_with_marks(graph: onnx.GraphProto) -> str:
    names = extra_outputs(graph)
    return doc_without_marks(graph) + (f"\nfusionsplit barriers: {json.dumps(names)}" if names else "")
