"""A worker process: each method is one step of a probe, so that a crash is known to belong to it.

Every crash costs a start, so the steps that need numpy are in `run_worker`.
"""

from __future__ import annotations

import platform
from pathlib import Path
from typing import Any

from fusionsplit.engine import build, compat, wire
from fusionsplit.engine.cuda import Device
from fusionsplit.errors import Unavailable


class BuildSteps:
    _network: build.Network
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


def main() -> None:
    wire.serve(BuildSteps())
