"""What one barrier of each kind adds to the latency of BERT-base's encoder, in FP16.

    python benchmarks/latency.py

Needs a GPU, a TensorRT that takes plugins, and its headers. All engines are built with one timing cache, so
that they differ in the barrier and not in the luck of tactic selection.
"""

import statistics
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import models
import numpy as np

import fusionsplit
from fusionsplit.engine import build, compat
from fusionsplit.engine.cuda import Buffer, Device, checked, driver
from fusionsplit.engine.run import Pipeline
from fusionsplit.engine.tensors import upload
from fusionsplit.native import LIBRARY_NAME, build_library

BLOCKS, WIDTH, HEADS = 12, 768, 12
SHAPES = [(1, 128), (8, 128), (32, 128)]
ROUNDS, CALLS = 15, 20
SETTINGS = fusionsplit.Settings(
    fp16=True, tactic_sources=dict.fromkeys(["CUBLAS", "CUBLAS_LT", "CUDNN"], False)
)


def variants(scratch):
    """Each as its stages, (bytes, profiles), with the barrier after the middle block."""
    model, profiles = models.transformer(BLOCKS, WIDTH, HEADS, shapes=SHAPES)
    middle = [node.name for node in model.graph.node if node.name.startswith(f"/layers.{BLOCKS // 2 - 1}/")][
        -1
    ]
    yield "unpatched", [(model.SerializeToString(), profiles)]
    for kind in ("plugin", "output"):
        yield kind, [(fusionsplit.insert(model, after=middle, kind=kind).SerializeToString(), profiles)]
    report = fusionsplit.split(model, after=middle, profiles=profiles, output=scratch / "stages")
    yield (
        "split",
        [((scratch / "stages" / stage.model).read_bytes(), stage.profiles) for stage in report.stages],
    )


def pipelines(scratch):
    compat.load_plugin(str(build_library(scratch / LIBRARY_NAME, release=compat.tensorrt().__version__)))
    cache = build.timing_cache()
    for name, stages in variants(scratch):
        started = time.perf_counter()
        pipeline = Pipeline(
            [
                build.Network(model, "", asdict(SETTINGS)).build(profiles, cache, None)
                for model, profiles in stages
            ]
        )
        pipeline.create_contexts()
        print(f"built {name} in {time.perf_counter() - started:.0f} s", flush=True)
        yield name, pipeline


def milliseconds(pipeline, inputs):
    """From the call to the result on the GPU. Copies to and from the host would only dilute the ratio."""
    started = time.perf_counter()
    pipeline.enqueue(0, inputs)
    checked(driver().cuStreamSynchronize(pipeline.stream))
    return 1000 * (time.perf_counter() - started)


def measure(built):
    print(f"| Batch x tokens | {' | '.join(built)} |")
    for shape in SHAPES:
        x = np.random.default_rng(0).standard_normal((*shape, WIDTH), np.float32)
        inputs = {"x": upload("x", x, x.dtype, Buffer(), 0)}
        checked(driver().cuCtxSynchronize())
        times = {name: [] for name in built}
        for _ in range(ROUNDS):  # in turns, so that a drifting clock treats all alike
            for name, pipeline in built.items():
                times[name] += [milliseconds(pipeline, inputs) for _ in range(CALLS)]
        plain, *patched = map(statistics.median, times.values())
        costs = " | ".join(f"{each / plain - 1:+.1%}" for each in patched)
        print(f"| {shape[0]} x {shape[1]} | {plain:.3f} ms | {costs} |")


if __name__ == "__main__":
    device = Device()
    device.make_current()
    print(f"{compat.release()}, {device.describe()['gpu']}")
    with tempfile.TemporaryDirectory() as scratch:
        built = dict(pipelines(Path(scratch)))
    measure(built)
    for pipeline in built.values():
        pipeline.close()
