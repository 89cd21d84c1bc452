"""Checks on a GPU that one front end copies bit for bit. A program, so that compute-sanitizer can run it."""

import argparse
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
from front_ends import allocated, capture, fill_repeating, new_stream, open_front_end

from fusionsplit.engine.cuda import Device, checked, device_count, driver

GUARD = 64
POISON = 0xA5
SHAPES = [(), (0,), (3, 0, 5), (1,), (7,), (3, 5, 7), (1, 2, 1, 3, 1, 2, 1, 5), (4096,), (257, 1031)]
# Signalling and negative NaNs with payloads, in FP32, FP16 and BF16, then negative zero and a subnormal.
SPECIAL = np.array([0x7F800001, 0xFFC12345, 0x7C01FE55, 0x7F81FFC5, 0x80000000, 1], np.uint32).view(np.uint8)
random = np.random.default_rng(0)


def download(address, size):
    array = np.empty(size, np.uint8)
    checked(driver().cuMemcpyDtoH(array.ctypes.data, address, size))
    return array


class Buffers:
    """A source that ends with its allocation, and a destination between two guards."""

    def __init__(self, source, destination, size):
        self.source, self.destination, self.size = source, destination, size
        self.refill()

    def refill(self):
        self.data = random.integers(0, 256, self.size, np.uint8)
        self.data[: SPECIAL.size] = SPECIAL[: self.size]
        if self.size:
            checked(driver().cuMemcpyHtoD(self.source, self.data.ctypes.data, self.size))
        checked(driver().cuMemsetD8(self.destination - GUARD, POISON, self.size + 2 * GUARD))
        checked(driver().cuCtxSynchronize())

    def verify(self, case):
        checked(driver().cuCtxSynchronize())
        expected = np.pad(self.data, GUARD, constant_values=POISON)
        assert np.array_equal(download(self.destination - GUARD, expected.size), expected), case


@contextmanager
def buffers(size, source_offset=0, destination_offset=0):
    with (
        allocated(source_offset + size) as source,
        allocated(destination_offset + size + 2 * GUARD) as target,
    ):
        yield Buffers(source + source_offset, target + GUARD + destination_offset, size)


def check_types_and_shapes(front_end):
    enqueue, stream = front_end.attach(), new_stream()
    for (name, width), shape in itertools.product(front_end.types.items(), SHAPES):
        with buffers(math.prod(shape) * width) as pair:
            enqueue(name, shape, pair.source, pair.destination, stream)
            pair.verify((name, shape))


def check_unaligned_pointers(front_end):
    enqueue, stream = front_end.attach(), new_stream()
    offsets = (0, 1, 2, 4, 8, 15)
    for size, *shifts in itertools.product((1, 14, 33, 70001), offsets, offsets):
        with buffers(size, *shifts) as pair:
            enqueue("INT8", (size,), pair.source, pair.destination, stream)
            pair.verify((size, shifts))


def check_nothing_is_launched_in_place_or_when_empty(front_end):
    enqueue, stream = front_end.attach(), new_stream()
    with buffers(4000) as pair:

        def launches(shape, destination):
            graph = capture(stream, lambda: enqueue("FLOAT", shape, pair.source, destination, stream))
            return checked(driver().cuGraphGetNodes(graph, 0))[1]

        assert launches((1000,), pair.destination) == 1
        assert launches((1000,), pair.source) == 0
        assert launches((0, 1000), pair.destination) == 0


def check_graph_replay(front_end):
    enqueue, stream = front_end.attach(), new_stream()
    with buffers(200002) as pair:
        graph = capture(stream, lambda: enqueue("HALF", (100001,), pair.source, pair.destination, stream))
        executable = checked(driver().cuGraphInstantiate(graph, 0))
        for replay in range(3):
            pair.refill()
            checked(driver().cuGraphLaunch(executable, stream))
            pair.verify(replay)


def check_threads(front_end):
    """Each has its own plugin, stream and size, and has made no CUDA call."""
    with ExitStack() as stack:
        pairs = [stack.enter_context(buffers(50001 + 997 * index, index)) for index in range(8)]
        jobs = [(front_end.attach(), new_stream(), pair) for pair in pairs]
        with ThreadPoolExecutor(len(jobs)) as pool:
            calls = [
                pool.submit(enqueue, "INT8", (pair.size,), pair.source, pair.destination, stream, 25)
                for enqueue, stream, pair in jobs
            ]
        for call, pair in zip(calls, pairs, strict=True):
            call.result()
            pair.verify(pair.size)


def check_over_4_gib(front_end):
    enqueue, stream = front_end.attach(), new_stream()
    shape = (65537, 65539)
    size = math.prod(shape)
    # Its length does not divide 2**32, so an index that wraps reads other bytes.
    pattern = random.integers(0, 256, 8 * 1000003, np.uint8)
    piece = np.empty_like(pattern)
    with allocated(size) as source, allocated(1 + size + GUARD) as target:
        fill_repeating(source, size, pattern)
        for destination in (target, target + 1):
            checked(driver().cuMemsetD8(destination, POISON, size + GUARD))
            checked(driver().cuCtxSynchronize())
            enqueue("INT8", shape, source, destination, stream)
            checked(driver().cuCtxSynchronize())
            for start in range(0, size, piece.size):
                length = min(piece.size, size - start)
                checked(driver().cuMemcpyDtoH(piece.ctypes.data, destination + start, length))
                assert np.array_equal(piece[:length], pattern[:length]), (destination - target, start)
            assert (download(destination + size, GUARD) == POISON).all()


def check_every_gpu_after_a_reset(front_end):
    cuda = driver()
    checked(cuda.cuDevicePrimaryCtxReset(checked(cuda.cuDeviceGet(0))))
    for index in range(device_count()):
        Device(index).make_current()
        check_graph_replay(front_end)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("front_end", choices=["python", "native", "v2", "v3"])
    parser.add_argument("--include", help="TensorRT's headers, for the native plugin")
    parser.add_argument("--small", action="store_true", help="leave out the check that needs 8 GiB")
    arguments = parser.parse_args()
    front_end = open_front_end(arguments.front_end, arguments.include)
    Device().make_current()
    for check in (
        check_types_and_shapes,
        check_unaligned_pointers,
        check_nothing_is_launched_in_place_or_when_empty,
        check_graph_replay,
        check_threads,
        *([] if arguments.small else [check_over_4_gib]),
        check_every_gpu_after_a_reset,
    ):
        start = time.perf_counter()
        check(front_end)
        print(f"{check.__name__}: passed in {time.perf_counter() - start:.1f} s", flush=True)
    print(f"All checks passed: {front_end.name}.")


if __name__ == "__main__":
    main()
