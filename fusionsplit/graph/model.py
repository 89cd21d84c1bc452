"""Loading and writing models. External data stays on disk throughout."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx

from fusionsplit.errors import BadInput
from fusionsplit.files import check_output_file, staging_beside
from fusionsplit.graph.limits import check_proto_size
from fusionsplit.graph.reader import read_proto
from fusionsplit.graph.validate import validate
from fusionsplit.graph.weights import (
    byte_count,
    extent_of,
    external_tensors,
    find_data_folder,
    move_external_data,
    stored_tensors,
)

DATA_SUFFIX = ".data"


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto
    #: None for a model that was given in memory.
    path: Path | None = None
    #: Where the external data lives.
    folder: Path | None = None


def load(source: str | os.PathLike[str] | onnx.ModelProto, *, to_write: bool = True) -> Model:
    """Read and validate a model. A proto is shared, not copied.

    A proto must fit one file and hold its own weights, unless `to_write` is false.
    """
    try:
        if isinstance(source, onnx.ModelProto):
            validate(source)
            if to_write:
                _check_self_contained(source)
            return Model(source)
        path = Path(source)
        proto = read_proto(path)
        validate(proto)
        return Model(proto, path, find_data_folder(proto, path))
    except BadInput as error:
        subject = "the model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
        raise BadInput(f"Cannot use {subject}. {error}") from None


def source_files(model: Model) -> list[Path]:
    """The model's file and its external data."""
    if model.path is None or model.folder is None:
        return []
    locations = {extent_of(tensor).location for tensor in external_tensors(model.proto)}
    return [model.path, *(model.folder / location for location in sorted(locations))]


def digest(model: Model) -> str:
    """The SHA-256 of the model's file, without its external data."""
    data = model.path.read_bytes() if model.path else model.proto.SerializeToString()
    return hashlib.sha256(data).hexdigest()


def copy_proto(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy


def write_models(protos: dict[str, onnx.ModelProto], source_folder: Path | None, into: Path) -> None:
    """Write each proto under its file name, with the external bytes that it uses in "<name>.data"."""
    for name, proto in protos.items():
        if source_folder is not None and external_tensors(proto):
            proto = copy_proto(proto)
            move_external_data(proto, source_folder, into / (name + DATA_SUFFIX))
        (into / name).write_bytes(proto.SerializeToString())


def check_model_output(model: Model, path: Path) -> None:
    """Refuse a path at which `save` would replace an input, or the weights of some other model."""
    path, sources = _plain(path), source_files(model)
    check_output_file(path, sources)
    if len(sources) > 1:
        data = _data_file(path)
        check_output_file(data, sources)
        if data.exists() and not path.exists():
            raise BadInput(f"{data} exists and may belong to another model; remove it or choose another.")


def save(model: Model, path: Path) -> None:
    """Write a model to a path that `check_model_output` accepted."""
    path = _plain(path)
    with staging_beside(path) as staging:
        write_models({path.name: model.proto}, model.folder, staging)
        if (data := _data_file(staging / path.name)).exists():
            # An earlier model must never be seen beside the new weights.
            path.unlink(missing_ok=True)
            data.replace(_data_file(path))
        (staging / path.name).replace(path)


def _plain(path: Path) -> Path:
    """Without "missing/..", which would hide an existing file."""
    return path.parent.resolve() / path.name


def _data_file(path: Path) -> Path:
    return path.with_name(path.name + DATA_SUFFIX)


def _check_self_contained(proto: onnx.ModelProto) -> None:
    if external_tensors(proto):
        raise BadInput("Its weights are external data, and a proto does not say where: give the file's path.")
    dense: Iterable[onnx.TensorProto] = (
        tensor for tensor in stored_tensors(proto) if isinstance(tensor, onnx.TensorProto)
    )
    check_proto_size(sum(byte_count(tensor.data_type, list(tensor.dims)) for tensor in dense))
