"""The user's own inputs and reference outputs: .npz files and Polygraphy's JSON. Nothing is unpickled."""

import base64
import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from fusionsplit.errors import BadInput
from fusionsplit.shapes.declared import MAX_INPUT_BYTES, Input, declared_inputs, unknown_input

Arrays = dict[str, np.ndarray]


def load_arrays(path: str | PathLike[str]) -> list[Arrays]:
    """One set of arrays, by tensor name, for each run that a file or a folder of Polygraphy's holds."""
    path = Path(path)
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    runs = [arrays for file in files for arrays in _load(file)]
    if not runs or not all(runs):
        raise BadInput(f"{path} holds no arrays.")
    return runs


def _load(path: Path) -> list[Arrays]:
    try:
        if path.suffix.lower() == ".npz":
            return [_read_npz(path)]
        if path.suffix.lower() == ".npy":
            raise ValueError("an .npy file has no tensor names; use numpy.savez(file, NAME=array)")
        return [{name: _decode(value) for name, value in run.items()} for run in _runs(path.read_bytes())]
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, MemoryError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"Cannot read {path} as .npz or Polygraphy's JSON: {error}.") from None
    except (KeyError, TypeError, AttributeError):
        raise BadInput(f"{path} is JSON, but not Polygraphy's saved inputs or outputs.") from None


def _read_npz(path: Path) -> Arrays:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.file_size > MAX_INPUT_BYTES:
                raise ValueError(f"{member.filename!r} is past the limit of {MAX_INPUT_BYTES >> 30} GiB")
            with archive.open(member) as file:
                arrays[member.filename.removesuffix(".npy")] = np.lib.format.read_array(
                    file, allow_pickle=False
                )
    return arrays


def _runs(text: bytes) -> list[dict[str, Any]]:
    data = json.loads(text)
    if isinstance(data, list):
        return data
    if data.get("polygraphy_class") != "RunResults":
        return [data]
    runners = dict(data["lst"])
    # A comparison saves TensorRT's outputs too, and those are what is in doubt.
    trusted = [name for name in runners if not name.startswith("trt")] or list(runners)
    if len(trusted) != 1:
        raise ValueError(f"it holds the outputs of {len(trusted)} runners, {trusted}; save those of one")
    return [iteration["outputs"] for iteration in runners[trusted[0]]]


def _decode(value: Any) -> np.ndarray:
    if not isinstance(value, dict):
        return np.asarray(value)
    value = value.get("values", value)
    if "tensor" in value:
        raise ValueError("it holds pickled PyTorch tensors; save NumPy arrays")
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(value["array"])), allow_pickle=False)


def check_inputs(graph: onnx.GraphProto, feeds: Iterable[Mapping[str, Any]]) -> list[Arrays]:
    """Each set of arrays in the model's order and types."""
    inputs = declared_inputs(graph)
    checked = []
    for feed in feeds:
        for name in feed:
            if name not in inputs:
                raise unknown_input(name, inputs, "--inputs")
        if missing := [each.describe() for name, each in inputs.items() if name not in feed]:
            raise BadInput(f"--inputs has no values for {', '.join(missing)}.")
        checked.append({name: _convert(np.asarray(feed[name]), each) for name, each in inputs.items()})
    return checked


def _convert(array: np.ndarray, declared: Input) -> np.ndarray:
    """Floats may be rounded; no other value may change."""
    declared.check_shape(array.shape, "--inputs")
    if array.dtype == declared.dtype or array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore", over="ignore"):
            converted = array.astype(declared.dtype, order="C", copy=False)
        if declared.dtype.kind in "biu":
            same = np.array_equal(converted, array)
        else:
            same = np.array_equal(np.isfinite(converted), np.isfinite(array))
        if same:
            return converted
    raise BadInput(
        f"--inputs: the {array.dtype} values of {declared.name!r} do not fit its type, {declared.dtype}."
    )
