"""A model's inputs, as it declares them."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx

from fusionsplit.errors import BadInput
from fusionsplit.graph.roles import shape_inputs
from fusionsplit.graph.walk import runtime_inputs
from fusionsplit.profiles import Shape
from fusionsplit.shapes.syntax import format_shape

#: The largest input tensor that is accepted.
MAX_INPUT_BYTES = 16 << 30


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype
    #: A size, a name, or "" for an unnamed dynamic dimension. None when even the rank is unknown.
    dims: tuple[int | str, ...] | None
    #: A shape tensor: profiles hold its values.
    holds_shape: bool

    @property
    def fixed_shape(self) -> Shape | None:
        sizes = tuple(dim for dim in self.dims or () if isinstance(dim, int))
        return sizes if sizes == self.dims else None

    @property
    def dynamic(self) -> bool:
        return self.holds_shape or self.fixed_shape is None

    def describe(self) -> str:
        if self.dims is None:
            return f"{self.name!r} (unknown rank)"
        dims = ", ".join(str(dim) or "?" for dim in self.dims)
        return f"{self.name!r} [{dims}]"

    def check_shape(self, shape: Shape, where: str) -> None:
        given = f"{where}: {format_shape(shape)}"
        if self.dims is not None and len(shape) != len(self.dims):
            raise BadInput(f"{given} has rank {len(shape)}, but {self.describe()} has rank {len(self.dims)}.")
        for axis, (size, dim) in enumerate(zip(shape, self.dims or (), strict=False)):
            if isinstance(dim, int) and size != dim:
                raise BadInput(f"{given} contradicts {self.describe()}: dimension {axis} is fixed at {dim}.")


def declared_inputs(graph: onnx.GraphProto) -> dict[str, Input]:
    holding_shapes = set(shape_inputs(graph))
    return {value.name: _declared(value, value.name in holding_shapes) for value in runtime_inputs(graph)}


def _declared(value: onnx.ValueInfoProto, holds_shape: bool) -> Input:
    tensor = value.type.tensor_type
    if (
        tensor.elem_type not in onnx.helper.get_all_tensor_dtypes()
        or tensor.elem_type == onnx.TensorProto.STRING
    ):
        raise BadInput(f"Input {value.name!r} is not a tensor of numbers, and TensorRT takes nothing else.")
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in tensor.shape.dim
    )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Input(value.name, dtype, dims if tensor.HasField("shape") else None, holds_shape)


def unknown_input(name: str, names: Collection[str], where: str) -> BadInput:
    if close := difflib.get_close_matches(name, names):
        hint = f"Did you mean {' or '.join(map(repr, close))}?"
    else:
        listed = ", ".join(map(repr, list(names)[:12])) + (", ..." if len(names) > 12 else "")
        hint = f"Its inputs are: {listed or 'none'}."
    return BadInput(f"{where}: the model has no input {name!r}. {hint}")
