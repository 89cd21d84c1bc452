"""The barrier's copy beside cuMemcpyDtoDAsync, both inside a CUDA graph, and the host time of one enqueue.

Needs a GPU, tensorrt-lean-cu13 for the Python plugin, and TENSORRT_INCLUDE for the native one.
"""

import argparse
import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np

from fusionsplit.engine.cuda import Device, checked, driver

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "plugin"))
from front_ends import allocated, capture, fill_repeating, new_stream, open_front_end

MIB = 1 << 20
SIZES = [4096 << 2 * step for step in range(10)]


def label(size):
    return f"{size // MIB} MiB" if size >= MIB else f"{size // 1024} KiB"


def meets_target(size, ours, memcpy):
    """97% of memcpy's speed from 16 MiB up, and within a microsecond of it below."""
    return memcpy / ours >= 0.97 if size >= 16 * MIB else ours - memcpy <= 1


def time_in_graphs(copies, size, stream, rounds):
    """Median microseconds of each copy. They take turns, so that a drifting clock favours none."""
    cuda = driver()
    count = max(4, min(100, 2048 * MIB // size))
    graphs = [capture(stream, lambda copy=copy: [copy() for _ in range(count)]) for copy in copies]
    executables = [checked(cuda.cuGraphInstantiate(graph, 0)) for graph in graphs]
    start, end = (checked(cuda.cuEventCreate(0)) for _ in range(2))
    samples = [[] for _ in copies]
    for _ in range(rounds):
        for executable, times in zip(executables, samples, strict=True):
            # The first replay warms up, and keeps the GPU busy while the timed one is submitted.
            checked(cuda.cuGraphLaunch(executable, stream))
            checked(cuda.cuEventRecord(start, stream))
            checked(cuda.cuGraphLaunch(executable, stream))
            checked(cuda.cuEventRecord(end, stream))
            checked(cuda.cuEventSynchronize(end))
            times.append(checked(cuda.cuEventElapsedTime(start, end)) * 1000 / count)
    for graph, executable in zip(graphs, executables, strict=True):
        checked(cuda.cuGraphExecDestroy(executable))
        checked(cuda.cuGraphDestroy(graph))
    return [statistics.median(times) for times in samples]


def memcpy(destination, source, size, stream):
    checked(driver().cuMemcpyDtoDAsync(destination, source, size, stream))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--front-end", action="append", choices=["python", "native"], help="default: both")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    names = arguments.front_end or ["native", "python"]
    front_ends = [open_front_end(name) for name in names]
    device = Device()
    device.make_current()
    enqueues, stream = [each.attach() for each in front_ends], new_stream()
    print("; ".join([device.describe()["gpu"], *(each.name for each in front_ends)]))
    print(
        f"{'size':>9} {'memcpy us':>10}"
        + "".join(f" {name + ' us':>10} {'speed':>6}" for name in names)
        + "  target"
    )
    with allocated(SIZES[-1]) as source, allocated(SIZES[-1]) as destination:
        fill_repeating(source, SIZES[-1], np.random.default_rng(0).integers(0, 256, 16 * MIB, np.uint8))
        for size in SIZES:
            copies = [partial(memcpy, destination, source, size, stream)]
            copies += [partial(each, "FLOAT", (size // 4,), source, destination, stream) for each in enqueues]
            reference, *times = time_in_graphs(copies, size, stream, arguments.rounds)
            cells = "".join(f" {each:10.2f} {reference / each:6.1%}" for each in times)
            met = all(meets_target(size, each, reference) for each in times)
            print(f"{label(size):>9} {reference:10.2f}{cells}  {'met' if met else 'MISSED'}")
        for name, enqueue in zip(names, enqueues, strict=True):
            seconds = []
            for _ in range(arguments.rounds):
                seconds.append(enqueue("FLOAT", (2, 8, 64), source, destination, stream, 200))
                checked(driver().cuStreamSynchronize(stream))
            print(f"Host time of one {name} enqueue: {statistics.median(seconds) * 1e6:.1f} us")


if __name__ == "__main__":
    main()
