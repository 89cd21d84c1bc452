"""The runtime that users deploy: a folder of engines, called as the original model."""

from __future__ import annotations

import json
import os
import threading
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from fusionsplit.engine import compat
from fusionsplit.engine.cuda import Device
from fusionsplit.engine.run import Pipeline, Tensor
from fusionsplit.engine.tensors import DeviceTensor, borrow, download
from fusionsplit.errors import BadInput


class Runtime:
    """Loads the engines in a folder that `auto` or `build` wrote, and the plugins that they need.

    Call it with the original model's inputs, as numpy arrays or anything with `__cuda_array_interface__`,
    to get the original's outputs as numpy arrays. Calls from several threads take turns.
    """

    def __init__(self, folder: str | os.PathLike[str], device: int = 0) -> None:
        folder = Path(folder).resolve()
        try:
            report = json.loads((folder / "report.json").read_bytes())
        except (OSError, ValueError) as error:
            raise BadInput(f"{folder} has no readable report.json: {error}") from None
        if not report["stages"] or not all(stage["engine"] for stage in report["stages"]):
            raise BadInput(f"{folder} holds no engines; make them with `fusionsplit build`.")
        self.inputs: list[str] = report["inputs"]
        self.outputs: list[str] = report["outputs"]
        self._output_types = report["output_types"]
        self._profiles = report["profiles"]
        self._shape_inputs = {name for stage in report["stages"] for name in stage["shape_inputs"]}
        self._lock = threading.Lock()
        self._device = Device(device)
        with self._device.current():
            for library in report["settings"]["static_plugins"]:
                compat.load_plugin(library)
            if report["plugin"]:
                library = report["plugin_library"]
                compat.load_plugin(str(folder / library) if library else "python")
            self._pipeline = Pipeline((folder / stage["engine"]).read_bytes() for stage in report["stages"])
            self._open = True
            self._pipeline.create_contexts()

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if set(inputs) != set(self.inputs):
            raise BadInput(f"The model's inputs are {self.inputs}, not {list(inputs)}.")
        with self._lock, self._device.current():
            if not self._open:
                raise BadInput("This Runtime is closed.")
            tensors = {name: self._tensor(name, value) for name, value in inputs.items()}
            results = self._pipeline.run(self._choose_profile(tensors), tensors, self.outputs)
        # TensorRT 8 gives INT64 outputs as INT32.
        return {
            name: array.astype(self._output_types.get(name, array.dtype), copy=False)
            for name, array in results.items()
        }

    def close(self) -> None:
        with self._lock, self._device.current():
            self._open = False
            self._pipeline.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if getattr(self, "_open", False):
            self.close()

    def _tensor(self, name: str, value: Any) -> Tensor:
        interface = getattr(value, "__cuda_array_interface__", None)
        return np.asarray(value) if interface is None else borrow(name, interface)

    def _extent(self, name: str, tensor: Tensor) -> list[int]:
        if name not in self._shape_inputs:
            return list(tensor.shape)
        values = download(tensor, self._pipeline.stream) if isinstance(tensor, DeviceTensor) else tensor
        return values.ravel().tolist()

    def _choose_profile(self, tensors: dict[str, Tensor]) -> int:
        """Of the profiles that hold these shapes, the one whose opt shapes are nearest."""
        shapes = {name: self._extent(name, tensor) for name, tensor in tensors.items()}
        distances = {}
        for index, profile in enumerate(self._profiles):
            if all(len(shapes[name]) == len(low) for name, (low, _, _) in profile.items()):
                axes = [axis for name, ranges in profile.items() for axis in zip(shapes[name], *ranges)]
                if all(low <= size <= high for size, low, _, high in axes):
                    distances[index] = sum(abs(size - opt) for size, _, opt, _ in axes)
        if not distances:
            raise BadInput(f"No profile holds the shapes {shapes}. The profiles are {self._profiles}.")
        return min(distances, key=distances.__getitem__)


def register_plugin() -> None:
    """Register the Python FusionBarrier plugin with TensorRT 10 or 11, before parsing or deserialising."""
    compat.load_plugin("python")
