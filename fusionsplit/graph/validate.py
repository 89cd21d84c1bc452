"""What the rest of the package relies on in a model.

`onnx.checker` asks for more than TensorRT does (sorted nodes, known ops, a shape on every output), copies the
weights, and cannot take a model over 2 GiB.
"""

from collections import ChainMap

import onnx

from fusionsplit.errors import BadInput
from fusionsplit.graph.limits import check_graph_size, check_tensor_size
from fusionsplit.graph.walk import constant_names, node_labels, subgraphs, topological_order
from fusionsplit.graph.weights import byte_count, stored_tensors

_CONSTANT_TYPES = {
    "value": onnx.AttributeProto.TENSOR,
    "sparse_value": onnx.AttributeProto.SPARSE_TENSOR,
    **{
        f"value_{name}": onnx.AttributeProto.AttributeType.Value(name.upper())
        for name in ("float", "floats", "int", "ints", "string", "strings")
    },
}


def validate(proto: onnx.ModelProto) -> None:
    if not proto.graph.output:
        raise BadInput("Its graph has no outputs.")
    if not proto.opset_import:
        raise BadInput("It imports no opset, so it is probably truncated.")
    _check_text([each.domain for each in (*proto.opset_import, *proto.functions)])
    for graph in _check_names(proto.graph):
        topological_order(graph)
    for tensor in stored_tensors(proto):
        if isinstance(tensor, onnx.SparseTensorProto):
            _checked_size(tensor.values.name, tensor.values.data_type, list(tensor.dims))
        else:
            _check_data(tensor)
    for value in proto.graph.input:
        declared = value.type.tensor_type
        if declared.elem_type:
            dims = [max(dim.dim_value, 1) for dim in declared.shape.dim]
            _checked_size(value.name, declared.elem_type, dims)


def _check_names(main: onnx.GraphProto) -> list[onnx.GraphProto]:
    """Check that each tensor is defined once. Returns the graphs whose nodes are not in order."""
    nodes = 0
    unsorted = []
    # Each visible tensor maps to the index of its producer in its own graph.
    pending: list[tuple[onnx.GraphProto, ChainMap[str, int]]] = [(main, ChainMap())]
    while pending:
        graph, outer = pending.pop()
        nodes += len(graph.node)
        check_graph_size(nodes, nesting=len(outer.maps) - 1)
        local = _definitions(graph)
        visible = outer.new_child(local)
        in_order = True
        for index, node in enumerate(graph.node):
            for name in node.input:
                if name in local:
                    in_order &= local[name] < index
                elif name and name not in outer:
                    label = node_labels(graph)[index]
                    raise BadInput(f"Node {label!r} reads the undefined tensor {name!r}.")
            for _, body in subgraphs(node):
                pending.append((body, visible))
                in_order = False  # Unknown: a body may capture a later tensor.
        for value in graph.output:
            if value.name not in visible:
                raise BadInput(f"The output {value.name!r} is an undefined tensor.")
        if not in_order:
            unsorted.append(graph)
    return unsorted


def _definitions(graph: onnx.GraphProto) -> dict[str, int]:
    defined = dict.fromkeys([*constant_names(graph), *(value.name for value in graph.input)], -1)
    values = (*graph.input, *graph.output, *graph.value_info)
    words = [graph.name, *(dim.dim_param for value in values for dim in value.type.tensor_type.shape.dim)]
    for index, node in enumerate(graph.node):
        words += [node.name, node.op_type, node.domain, *(attribute.name for attribute in node.attribute)]
        if node.op_type == "Constant" and not node.domain:
            _check_constant(node)
        for name in filter(None, node.output):
            if name in defined:
                raise BadInput(f"Tensor {name!r} is defined twice.")
            defined[name] = index
    _check_text([*words, *defined])
    return defined


def _check_constant(node: onnx.NodeProto) -> None:
    if len(node.attribute) != 1 or node.attribute[0].type != _CONSTANT_TYPES.get(node.attribute[0].name):
        raise BadInput(f"It is corrupt: the Constant node {node.name!r} does not hold one value.")


def _check_text(words: list[str]) -> None:
    # Protobuf hands over bytes where a string is not UTF-8.
    if any(isinstance(word, bytes) for word in words):
        raise BadInput("It is corrupt: a name in it is not text.")


def _check_data(tensor: onnx.TensorProto) -> None:
    size = _checked_size(tensor.name, tensor.data_type, list(tensor.dims))
    if tensor.data_location == tensor.EXTERNAL or not size:
        return
    if tensor.HasField("raw_data"):
        if (stored := len(tensor.raw_data)) < size:
            raise BadInput(f"Tensor {tensor.name!r} holds {stored:,} bytes; its shape needs {size:,}.")
    elif not getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)):
        raise BadInput(f"Tensor {tensor.name!r} holds no data.")


def _checked_size(name: str, elem_type: int, dims: list[int]) -> int:
    if any(dim < 0 for dim in dims):
        raise BadInput(f"Tensor {name!r} has a negative dimension.")
    try:
        size = byte_count(elem_type, dims)
    except KeyError:
        raise BadInput(f"Tensor {name!r} has type {elem_type}, unknown to onnx {onnx.__version__}.") from None
    check_tensor_size(name, size)
    return size
