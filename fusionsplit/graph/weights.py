"""A model's stored tensors, and the external data behind them, which is only ever streamed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import onnx

from fusionsplit.errors import BadInput
from fusionsplit.graph.walk import subgraphs

#: Types that are packed, by the end of their name.
_PACKED_BITS = {"INT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
_CHUNK_BYTES = 4 << 20
#: Runtimes map large tensors into memory, which on Windows needs this alignment.
_MAPPED_BYTES, _MAPPED_ALIGNMENT, _ALIGNMENT = 1 << 20, 1 << 16, 64


@dataclass(frozen=True)
class Extent:
    """Where an external tensor's bytes are."""

    location: str
    offset: int
    length: int


def stored_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto | onnx.SparseTensorProto]:
    """Initializers and tensor attributes, in subgraphs and functions too. A sparse one precedes its parts."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [*proto.functions, proto.graph]
    while pending:
        holder = pending.pop()
        sparse: list[onnx.SparseTensorProto] = []
        if isinstance(holder, onnx.GraphProto):
            yield from holder.initializer
            sparse += holder.sparse_initializer
        for node in holder.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                elif attribute.HasField("sparse_tensor"):
                    sparse.append(attribute.sparse_tensor)
                elif attribute.type in (attribute.TENSORS, attribute.SPARSE_TENSORS):
                    yield from attribute.tensors
                    sparse += attribute.sparse_tensors
            pending += [body for _, body in subgraphs(node)]
        for each in sparse:
            yield from (each, each.values, each.indices)


def external_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [
        tensor
        for tensor in stored_tensors(proto)
        if isinstance(tensor, onnx.TensorProto) and tensor.data_location == tensor.EXTERNAL
    ]


def byte_count(elem_type: int, dims: list[int]) -> int:
    """The bytes of a dense tensor. KeyError for a type that onnx does not know."""
    size = onnx.helper.tensor_dtype_to_np_dtype(elem_type).itemsize
    name = onnx.TensorProto.DataType.Name(elem_type).removeprefix("U")
    return -(-math.prod(dims) * _PACKED_BITS.get(name, 8 * size) // 8)


def extent_of(tensor: onnx.TensorProto) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    # Windows' rules know both separators, drives and roots, so they are the stricter on every system.
    path = PureWindowsPath(str(location))
    if path.anchor or ".." in path.parts:
        raise BadInput(f"The external data of {tensor.name!r} is outside the model's folder: {location!r}.")
    offset, length = entries.get("offset") or "0", entries.get("length") or "0"
    if not (path.parts and "\0" not in str(path) and str(offset).isdecimal() and str(length).isdecimal()):
        raise BadInput(f"The external data of {tensor.name!r} has no valid place: {entries}.")
    needed = byte_count(tensor.data_type, list(tensor.dims))
    if 0 < int(length) < needed:
        raise BadInput(f"The external data of {tensor.name!r} has {length} bytes; its shape needs {needed}.")
    return Extent(path.as_posix(), int(offset), needed)


def find_data_folder(proto: onnx.ModelProto, path: Path) -> Path:
    """The folder that holds all the external data of the model at `path`, checked to be complete."""
    ends: dict[str, int] = {}
    for extent in map(extent_of, external_tensors(proto)):
        ends[extent.location] = max(ends.get(extent.location, 0), extent.offset + extent.length)
    # A model that is a link has two folders. Hugging Face's cache links the data beside the link to a file
    # beside the target; a link made by hand leaves the data beside the target.
    homes = [path.parent.resolve(), path.resolve().parent]
    folder = next((home for home in homes if all((home / name).exists() for name in ends)), homes[0])
    for name, end in ends.items():
        file = folder / name
        if not file.is_file():
            raise BadInput(f"Its external data {name!r} is missing from {folder}.")
        if not any(file.resolve().is_relative_to(home) for home in homes):
            raise BadInput(f"Its external data {name!r} links outside the model's folder; copy it there.")
        if (size := file.stat().st_size) < end:
            raise BadInput(f"Its external data {name!r} is truncated: it has {size:,} of {end:,} bytes.")
    return folder


def move_external_data(proto: onnx.ModelProto, source_folder: Path, target: Path) -> None:
    """Stream the external bytes that `proto` uses into one new file, and point `proto` at it."""
    offsets: dict[Extent, int] = {}
    with target.open("wb") as writer:
        for tensor in external_tensors(proto):
            extent = extent_of(tensor)
            if extent not in offsets:
                alignment = _MAPPED_ALIGNMENT if extent.length >= _MAPPED_BYTES else _ALIGNMENT
                writer.write(bytes(-writer.tell() % alignment))
                offsets[extent] = writer.tell()
                writer.writelines(_chunks(source_folder, extent))
            del tensor.external_data[:]
            place = {"location": target.name, "offset": offsets[extent], "length": extent.length}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))


def _chunks(folder: Path, extent: Extent) -> Iterator[bytes]:
    with (folder / extent.location).open("rb") as reader:
        reader.seek(extent.offset)
        left = extent.length
        while left:
            chunk = reader.read(min(left, _CHUNK_BYTES))
            if not chunk:
                raise BadInput(f"The external data {extent.location!r} was cut short while it was read.")
            left -= len(chunk)
            yield chunk
