"""Reading an ONNX file, and saying what a file is when it is not one."""

import mmap
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from fusionsplit.errors import BadInput
from fusionsplit.graph.limits import check_graph_size, check_proto_size

#: Other things that are found under an .onnx name, by their first bytes.
LOOKALIKES = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the model. Fetch the model with `git lfs pull`",
    (b"PK\x03\x04",): "a zip archive. Unpack it or, if it is a PyTorch checkpoint, export it to ONNX",
    (b"\x1f\x8b",): "a gzip archive. Unpack it first",
    (b"ptrt", b"ftrt", b"vtrt"): "a TensorRT engine. Give the ONNX model that it was built from",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page. Download the raw file instead",
}
NOT_ONNX = "It is not an ONNX model, or it is corrupt."
TRUNCATED = "It is truncated: the file ends in the middle of the model. Copy or download it again."

#: The fields of onnx.proto that lead to nodes: message -> field number -> message.
_HOLDS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph", 11: "graph"},
}
_VARINT, _FIXED_64, _SIZED, _FIXED_32 = 0, 1, 2, 5
_IR_VERSION_TAG = 1 << 3


def read_proto(path: Path) -> onnx.ModelProto:
    """Parse a model file, leaving its external data where it is."""
    try:
        if not path.is_file():
            raise BadInput("It is not a file." if path.exists() else "The file does not exist.")
        if not path.stat().st_size:
            raise BadInput("The file is empty.")
        with path.open("rb") as file:
            head = file.read(32)
            for starts, what in LOOKALIKES.items():
                if head.startswith(starts):
                    raise BadInput(f"It is {what}.")
            check_proto_size(path.stat().st_size)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped, memoryview(mapped) as data:
                return _parse(data)
    except OSError as error:
        raise BadInput(f"{error.strerror}.") from None


def _parse(data: memoryview) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    try:
        _measure(data)
        proto.ParseFromString(data)
    except EOFError:
        raise BadInput(TRUNCATED if data[0] == _IR_VERSION_TAG else NOT_ONNX) from None
    except DecodeError:
        raise BadInput(NOT_ONNX) from None
    if not proto.HasField("graph"):
        raise BadInput(NOT_ONNX)
    return proto


def _measure(data: memoryview) -> None:
    """Count nodes and nesting in the encoded model, since a parsed node takes up to 100 times its bytes."""
    nodes = position = 0
    open_messages = [("model", len(data), -1)]
    while open_messages:
        message, end, nesting = open_messages[-1]
        if position == end:
            open_messages.pop()
            continue
        tag, position = _varint(data, position)
        encoding, inner, size = tag & 7, None, 0
        if tag < 8 or encoding not in (_VARINT, _FIXED_64, _SIZED, _FIXED_32):
            raise DecodeError
        if encoding == _SIZED:
            size, position = _varint(data, position)
            inner = _HOLDS[message].get(tag >> 3)
        elif encoding == _VARINT:
            _, position = _varint(data, position)
        else:
            size = 8 if encoding == _FIXED_64 else 4
        if position + size > end:
            raise EOFError if message == "model" else DecodeError
        if inner is None:
            position += size
        else:
            nodes += inner == "node"
            nesting += inner in ("graph", "function")
            check_graph_size(nodes, nesting)
            open_messages.append((inner, position + size, nesting))


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while shift < 70:
        if position == len(data):
            raise EOFError
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError
