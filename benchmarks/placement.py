"""The time and memory that placement takes.

    python benchmarks/placement.py peer MODEL.onnx   beside Polygraphy, and a bare load and save
    python benchmarks/placement.py memory            peak memory on a 3 GB model with external data
    python benchmarks/placement.py growth            5,000 against 50,000 nodes

export_models.py fetches MiniLM for `peer`. `memory` needs a POSIX system and 7 GB of disk.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import fusionsplit

FUSIONSPLIT = [sys.executable, "-m", "fusionsplit"]
POLYGRAPHY = [sys.executable, "-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]
LOAD_AND_SAVE = [sys.executable, "-c", "import sys, onnx; onnx.save(onnx.load(sys.argv[1]), sys.argv[2])"]


def seconds(work, clock=time.perf_counter):
    start = clock()
    work()
    return clock() - start


def peer(folder, model):
    sites = fusionsplit.inspect(model, op="Softmax", splits=0).sites
    tensor = sites[len(sites) // 2].tensor
    output = folder / "out.onnx"
    surgery = ["surgeon", "insert", model, "--op", "FusionBarrier", "--inputs", tensor, "--outputs", tensor]
    commands = {
        "fusionsplit insert": [*FUSIONSPLIT, "insert", model, "--tensor", tensor, "-o", output],
        "polygraphy surgeon insert": [*POLYGRAPHY, *surgery, "-o", output],
        "onnx.load and onnx.save": [*LOAD_AND_SAVE, model, output],
    }
    times = {name: [] for name in commands}
    for _ in range(21):
        for name, command in commands.items():
            output.unlink(missing_ok=True)
            times[name].append(seconds(lambda: subprocess.run(command, check=True, capture_output=True)))  # noqa: B023
    ours = statistics.median(times["fusionsplit insert"])
    for name, each in times.items():
        median = statistics.median(each)
        print(f"{name:28}{median:5.2f} s ({min(each):.2f} to {max(each):.2f}); ours is {ours / median:.2f}x")


def make_model(nodes, width, last, initializers=()):
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])] for name in ("t0", last)]
    graph = helper.make_graph(nodes, "benchmark", *ends, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def memory(folder):
    width, layers = 8192, 12
    nodes = [helper.make_node("MatMul", [f"t{n}", f"w{n}"], [f"t{n + 1}"], f"n{n}") for n in range(layers)]
    model = make_model(nodes, width, f"t{layers}")
    # Written in small parts: a child's peak starts from its parent's.
    rows = np.random.default_rng(0).standard_normal((64, width), np.float32).tobytes()
    with (folder / "weights.bin").open("wb") as file:
        for n in range(layers):
            weight = model.graph.initializer.add(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[width] * 2)
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights.bin")
            weight.external_data.add(key="offset", value=str(file.tell()))
            file.writelines([rows] * (width // 64))
        print(f"{file.tell() / 1e9:.1f} GB of external data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    for command in (["inspect"], ["insert", "--op", "MatMul"], ["strip"], ["split", "--after", "n5"]):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            output = [] if command == ["inspect"] else ["-o", Path(scratch, "out")]
            arguments = [*FUSIONSPLIT, *command, folder / "model.onnx", *output]
            _, status, usage = os.wait4(subprocess.Popen(arguments, stdout=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"{command[0]} failed")
        print(f"{command[0]:8}peaks at {usage.ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3):.0f} MB")


def chain(count):
    nodes = [helper.make_node("Relu", [f"t{n}"], [f"t{n + 1}"], f"n{n}") for n in range(count)]
    return make_model(nodes, 8, f"t{count}")


def blocks(count):
    """Residual blocks with weights and shape arithmetic."""
    nodes, weights = [], []
    for n in range(0, count, 5):
        weights.append(numpy_helper.from_array(np.eye(8, dtype=np.float32), f"w{n}"))
        steps = [("MatMul", f"t{n}", f"w{n}"), ("Relu", f"t{n + 1}"), ("Shape", f"t{n}")]
        steps += [("Reshape", f"t{n + 2}", f"t{n + 3}"), ("Add", f"t{n + 4}", f"t{n}")]
        for index, (op, *inputs) in enumerate(steps, n):
            nodes.append(helper.make_node(op, inputs, [f"t{index + 1}"], f"n{index}"))
    return make_model(nodes, 8, f"t{count}", weights)


def growth(folder):
    """CPU time in this process, so that start-up does not flatter the ratio. Linear growth is 10x."""
    gc.disable()  # As the commands do.
    profiles = [{"t0": [[1, 8], [2, 8], [4, 8]]}]
    path = folder / "model.onnx"
    verbs = {
        "inspect": lambda: fusionsplit.inspect(path, profiles=profiles),
        "insert": lambda: fusionsplit.insert(path, op="Relu", output=folder / "out.onnx"),
        "split": lambda: fusionsplit.split(path, after="n2499", profiles=profiles, output=folder / "out"),
    }
    for make in (chain, blocks):
        times = {name: [] for name in verbs}
        for count in (5_000, 50_000):
            onnx.save(make(count), path)
            for name, verb in verbs.items():
                times[name].append(min(seconds(verb, time.process_time) for _ in range(3)))
        for name, (small, large) in times.items():
            print(f"{make.__name__:8}{name:8}{small:6.2f} s to {large:6.2f} s, {large / small:.1f}x")


if __name__ == "__main__":
    parts = {"peer": peer, "memory": memory, "growth": growth}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])
