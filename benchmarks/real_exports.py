"""Placement on real exports, and `auto --build-only` on each.

    python benchmarks/export_models.py FOLDER
    python benchmarks/real_exports.py FOLDER [NAME]... [--no-auto]

For each model: barriers of each kind go on every site, pass onnx.checker, and strip to the original; three
stages compose to the original's outputs in onnxruntime, at sizes inside their profiles. Exits 1 if a check
fails. Needs the `rtx` extra.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import fusionsplit

#: Min, opt and max of each named dimension.
SIZES = {
    "minilm": {"batch_size": (1, 4, 8), "sequence_length": (2, 32, 128)},
    "piper": {"batch_size": (1, 1, 1), "phonemes": (8, 32, 64)},
    "gpt2_cache": {"batch": (1, 2, 2), "tokens": (1, 4, 16), "past": (1, 16, 48), "total": (2, 20, 64)},
    "resnet_qdq": {"batch": (1, 2, 4)},
    "stereo": {"height": (32, 64, 128), "width": (32, 96, 160)},
}
#: With no noise, Piper's random ops do not reach its output.
FIXED_VALUES = {"scales": np.float32([0, 1, 0])}


def make_profile(graph, sizes):
    return {
        value.name: [
            [dim.dim_value or sizes[dim.dim_param][bound] for dim in value.type.tensor_type.shape.dim]
            for bound in range(3)
        ]
        for value in graph.input
    }


def make_feeds(graph, shapes):
    random, feeds = np.random.default_rng(0), {}
    for value in graph.input:
        name, shape = value.name, shapes[value.name]
        if name in FIXED_VALUES:
            feeds[name] = FIXED_VALUES[name]
        elif name == "input_lengths":
            feeds[name] = np.full(shape, shapes["input"][1], np.int64)
        elif value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            feeds[name] = random.standard_normal(shape, np.float32)
        else:
            feeds[name] = random.integers(1, 100 if name.startswith("input") else 2, shape)
    return feeds


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options)


def run(session, values):
    results = session.run(None, {each.name: values[each.name] for each in session.get_inputs()})
    return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}


def round_trip(path, kind, scratch):
    patched, plain = scratch / f"{kind}.onnx", scratch / f"{kind}-stripped.onnx"
    fusionsplit.insert(path, op="*", kind=kind, output=patched)
    onnx.checker.check_model(patched, full_check=True)
    fusionsplit.strip(patched, output=plain)
    count = len(fusionsplit.inspect(patched, splits=0).barriers)
    return count > 0 and onnx.load(plain) == onnx.load(
        path
    ), f"{count} {kind} barriers check and strip exactly"


def compose(path, graph, profile, scratch):
    places = fusionsplit.inspect(path, profiles=[profile], splits=10**6).splits
    order = {node.name: index for index, node in enumerate(graph.node)}
    labels = sorted((each.after for each in places), key=order.get)
    after = [labels[len(labels) // 3], labels[2 * len(labels) // 3]]
    report = fusionsplit.split(path, after=after, profiles=[profile], output=scratch / "stages")
    files = [scratch / "stages" / stage.model for stage in report.stages]
    for file in files:
        onnx.checker.check_model(file, full_check=True)
    whole, sessions, good = open_session(path), list(map(open_session, files)), len(files) == 3
    for bound in range(3):
        values = make_feeds(graph, {name: shapes[bound] for name, shapes in profile.items()})
        expected = run(whole, values)
        for stage, session in zip(report.stages, sessions, strict=True):
            for name, (low, _, high) in stage.profiles[0].items():
                seen = values[name].ravel() if name in stage.shape_inputs else values[name].shape
                good &= all(a <= size <= b for a, size, b in zip(low, seen, high, strict=True))
            values |= run(session, values)
        good &= all(np.array_equal(values[name], value) for name, value in expected.items())
    return good, f"3 stages, of {len(labels)} places to split, give the same bits at min, opt and max"


def auto(path, profile, scratch):
    (profiles := scratch / "profiles.json").write_text(json.dumps([profile]), encoding="utf-8")
    arguments = ["auto", path, "--build-only", "--profiles", profiles, "-o", scratch / "auto"]
    result = subprocess.run([sys.executable, "-m", "fusionsplit", *arguments], capture_output=True, text=True)
    if not (scratch / "auto/report.json").exists():
        return False, f"auto exits {result.returncode}: {result.stderr.strip()[-300:]}"
    report = json.loads((scratch / "auto/report.json").read_bytes())
    words = (
        f"auto says {report['status']} on {report['environment']['tensorrt']} in {report['seconds']:.0f} s"
    )
    if report["status"] == "healthy":
        return True, words
    step, message = report["baseline"]["step"], " ".join(report["baseline"]["message"].split())
    # A model with an op that this release lacks says nothing about us.
    return None if step == "parse" else False, f"{words}; {step}: {message[:200]}"


def checks(path, with_auto, scratch):
    graph = onnx.load(path, load_external_data=False).graph
    profile = make_profile(graph, SIZES[path.stem])
    print(f"{path.stem}, {len(graph.node):,} nodes")
    yield round_trip(path, "plugin", scratch)
    yield round_trip(path, "output", scratch)
    yield compose(path, graph, profile, scratch)
    if with_auto:
        yield auto(path, profile, scratch)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(SIZES))
    parser.add_argument("--no-auto", action="store_true")
    arguments = parser.parse_args()
    failed = False
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            for good, words in checks(
                arguments.folder / f"{name}.onnx", not arguments.no_auto, Path(scratch)
            ):
                print(f"  {'ok' if good else 'note' if good is None else 'FAILED':8}{words}", flush=True)
                failed |= good is False
    return failed


if __name__ == "__main__":
    sys.exit(main())
