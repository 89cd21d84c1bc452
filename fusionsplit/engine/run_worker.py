"""A worker process that also runs engines."""

from __future__ import annotations

import statistics
import time
from pathlib import Path

import numpy as np

from fusionsplit.engine import wire
from fusionsplit.engine.cuda import Buffer, checked, driver
from fusionsplit.engine.run import Pipeline
from fusionsplit.engine.tensors import DeviceTensor, upload
from fusionsplit.engine.worker import BuildSteps


class Steps(BuildSteps):
    _pipeline: Pipeline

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
