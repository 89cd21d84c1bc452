"""A worker process: each method is one step of a probe, so that a crash is known to belong to it."""

from __future__ import annotations

import platform
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np

from fusionsplit.engine import build, compat, wire
from fusionsplit.engine.cuda import Buffer, Device, checked, driver
from fusionsplit.engine.run import Pipeline
from fusionsplit.engine.tensors import DeviceTensor, upload
from fusionsplit.errors import Unavailable


class Steps:
    _network: build.Network
    _pipeline: Pipeline
    #: Kept from build to build, since TensorRT 8.6.0 cannot read back a cache that holds Myelin's timings.
    _cache: Any = None

    def start(self, settings: dict[str, Any], build_only: bool, verbose: bool) -> dict[str, Any]:
        trt = compat.tensorrt()
        self._settings = settings
        environment = {
            "tensorrt": compat.release(),
            "gpu": None,
            "python": platform.python_version(),
            "builds_on_gpu": not compat.is_rtx(),
            "plugin_types": compat.plugin_types(),
        }
        if not (build_only and compat.is_rtx()):
            try:
                device = Device()
            except Unavailable as error:
                raise Unavailable(
                    f"{error} Without a GPU, TensorRT-RTX can still build: "
                    f"{'' if compat.is_rtx() else 'install the `rtx` extra and '}pass --build-only."
                ) from None
            device.make_current()
            environment.update(device.describe())
        if verbose:
            compat.logger().min_severity = trt.Logger.INFO
        for library in settings["static_plugins"]:
            compat.load_plugin(library)
        return environment

    def prepare(self) -> None:
        """Pay for the builder, and refuse settings that this release lacks."""
        build.create_config(self._settings)
        compat.create_network(build.builder(), self._settings["strongly_typed"])

    def load_plugin(self, library: str) -> None:
        compat.load_plugin(library)

    def parse(self, model: bytes, path: str, settings: dict[str, Any], barrier_nodes: list[str]) -> None:
        self._network = build.Network(model, path, settings)
        self._network.require_plugin_layers(barrier_nodes)

    def build(
        self, profiles: list[Any], engine: str | None, caches: list[bytes], calibration: bytes | None
    ) -> bytes:
        """Write the engine, and give the timing cache: `caches` and what this process has timed."""
        cache = self._cache = build.timing_cache(caches, self._cache)
        try:
            serialized = self._network.build(profiles, cache, calibration)
        finally:
            del self._network
        if engine:
            Path(engine).write_bytes(serialized)
        return bytes(cache.serialize())

    def merge_caches(self, caches: list[bytes]) -> bytes:
        return bytes(build.timing_cache(caches).serialize())

    def deserialize(self, engines: list[str]) -> None:
        if hasattr(self, "_pipeline"):  # left by a probe that ended at wrong numbers
            self.teardown()
        self._pipeline = Pipeline(Path(path).read_bytes() for path in engines)

    def context(self, user_memory: bool) -> None:
        self._pipeline.create_contexts(user_memory)

    def run(self, profile: int, inputs: dict[str, np.ndarray], outputs: list[str]) -> dict[str, np.ndarray]:
        return self._pipeline.run(profile, inputs, outputs, poison=True)

    def latency(self, inputs: dict[str, np.ndarray], shape_inputs: list[str]) -> float:
        """The median milliseconds of one call on profile 0, with float inputs already on the GPU."""
        stream, buffers = self._pipeline.stream, {name: Buffer() for name in inputs}
        tensors: dict[str, np.ndarray | DeviceTensor] = dict(inputs)
        for name, array in inputs.items():
            if array.dtype.kind == "f" and name not in shape_inputs:
                tensors[name] = upload(name, array, array.dtype, buffers[name], stream)
        seconds: list[float] = []
        while len(seconds) < 5 or (sum(seconds) < 0.2 and len(seconds) < 200):
            started = time.perf_counter()
            self._pipeline.enqueue(0, tensors)
            checked(driver().cuStreamSynchronize(stream))
            seconds.append(time.perf_counter() - started)
        for buffer in buffers.values():
            buffer.free()
        return 1000 * statistics.median(seconds)

    def teardown(self) -> None:
        self._pipeline.close()
        del self._pipeline
        checked(driver().cuCtxSynchronize())


def main() -> None:
    wire.serve(Steps())
