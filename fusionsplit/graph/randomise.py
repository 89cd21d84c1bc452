"""Replacing a model's weights, so that it can be shared."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import numpy_helper

from fusionsplit.graph.model import Model, copy_proto
from fusionsplit.graph.weights import stored_tensors

#: Fewer values than this are a scale, an epsilon or a bound, on which the meaning of the graph rests.
FEWEST_WEIGHTS = 2


def with_random_weights(model: Model, feeds_shape: Collection[str]) -> onnx.ModelProto:
    """A copy in which float and 8-bit weights are redrawn, keeping only the range of each tensor."""
    proto, rng = copy_proto(model.proto), np.random.default_rng(0)
    for node in proto.graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            node.attribute[0].t.name = node.output[0]
    for stored in stored_tensors(proto):
        tensor = stored if isinstance(stored, onnx.TensorProto) else stored.values
        if tensor.name in feeds_shape or np.prod(tensor.dims) < FEWEST_WEIGHTS:
            continue
        type_name = onnx.TensorProto.DataType.Name(tensor.data_type)
        if "FLOAT" in type_name or type_name in ("DOUBLE", "INT8", "UINT8", "INT4", "UINT4"):
            values = numpy_helper.to_array(tensor, str(model.folder or ""))
            wide = values.astype(np.float64)
            finite = np.isfinite(wide)
            if finite.any():
                drawn = np.where(
                    finite, rng.uniform(wide[finite].min(), wide[finite].max(), wide.shape), wide
                )
                tensor.CopyFrom(numpy_helper.from_array(drawn.astype(values.dtype), tensor.name))
    return proto
