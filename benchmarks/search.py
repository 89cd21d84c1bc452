"""`auto` and `reduce` beside `polygraphy debug reduce` and whole-model bisection, one after another.

    python benchmarks/search.py [NAME]...      build failures; needs the `rtx` extra and polygraphy
    python benchmarks/search.py --gpu          deep_head_dot; needs TensorRT 8.6.0, a GPU and polygraphy

Every time is that of a whole command, start-up included.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import models
import onnx

HERE = Path(__file__).resolve().parent
#: The number of blocks, and the case planted after some of them.
PLANTED = {
    "early_if": (20, {2: "reshape_if_ssa"}),
    "late_conv": (32, {29: "conv1d_bias_sub"}),
    "middle_segfault": (26, {12: "where_rank_segfault"}),
    "split_only": (24, {16: "lstm_resize"}),
    "output_and_split": (36, {8: "matmul_concat_matmul", 25: "gather_slice_matmul"}),
}
INCURABLE = {"incurable": (24, {15: "incurable_attention_fp32"})}
FUSIONSPLIT = [sys.executable, "-m", "fusionsplit"]
ON_GPU = ["--tacticSources=-CUBLAS,-CUBLAS_LT,-CUDNN", "--memPoolSize=workspace:2G"]


def timed(command, folder, limit=None):
    started = time.perf_counter()
    environment = {**os.environ, "FUSIONSPLIT_CANDIDATE": "peer.json"}
    with (folder / "log").open("a") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            process.kill()
    return time.perf_counter() - started, process.wait()


def prepare(name, folder):
    planted = {**PLANTED, **INCURABLE}.get(name)
    model, profiles = models.transformer(planted[0], faults=planted[1]) if planted else models.case(name)
    onnx.save(model, folder / "model.onnx")
    (folder / "profiles.json").write_text(json.dumps(profiles))
    (folder / "peer.json").write_text(
        json.dumps({"stages": [{"model": "polygraphy_debug.onnx", "profiles": profiles}]})
    )
    return len(model.graph.node)


def peer(folder, check, flags, limit=None):
    polygraphy = [
        sys.executable,
        "-c",
        "import sys; from polygraphy.tools._main import main; sys.exit(main())",
    ]
    flags = ["--mode=bisect", "-o", "peer.onnx", *flags, "--check", sys.executable, str(check)]
    return timed([*polygraphy, "debug", "reduce", "model.onnx", *flags], folder, limit)


def ours(verb, folder, *flags):
    return timed(
        [*FUSIONSPLIT, verb, "model.onnx", "--profiles=profiles.json", "--noTF32", "-o", verb, *flags], folder
    )


def nodes(path):
    return len(onnx.load(path).graph.node) if path.exists() else "-"


def outcome(folder):
    report = json.loads((folder / "auto/report.json").read_bytes())
    kinds = "+".join(barrier["kind"] for barrier in report["barriers"])
    return f"{report['status']} {kinds} | {report['whole_builds']} | {report['work']}"


def on_cpu(names, root):
    print("| Model | Nodes | Peer | left | Bisection | reduce | left | auto | Result | Whole builds | Work |")
    print("|---" * 11 + "|")
    totals = [0.0] * 4
    for name in names:
        (folder := root / name).mkdir()
        size = prepare(name, folder)
        if name in INCURABLE:
            seconds, _ = ours("auto", folder, "--build-only")
            print(f"| {name} | {size} | | | | | | {seconds:.1f} | {outcome(folder)} |", flush=True)
            continue
        results = [
            # It is spared its second bisection, of the inputs, which may freeze dynamic shapes.
            peer(folder, HERE.parent / "samples/06_check/build_check.py", ["--no-reduce-inputs"]),
            ours("reduce", folder, "--build-only"),
            # On both sides of the longest contestant, since a shared machine changes speed.
            ours("auto", folder, "--build-only"),
            timed([sys.executable, str(HERE / "bisection.py")], folder),
            ours("auto", folder, "--build-only"),
        ]
        if any(code for _, code in results):
            sys.exit(f"{name}: {results}\n{(folder / 'log').read_text()[-3000:]}")
        a, c, before, b, after = (each for each, _ in results)
        a, b, c, d = seconds = [a, b, c, (before + after) / 2]
        totals = [total + each for total, each in zip(totals, seconds, strict=True)]
        left = nodes(folder / "peer.onnx"), nodes(folder / "reduce/model.onnx")
        print(
            f"| {name} | {size} | {a:.1f} | {left[0]} | {b:.1f} | {c:.1f} | {left[1]} | {d:.1f} |",
            f"{outcome(folder)} |",
            flush=True,
        )
    a, b, c, d = totals
    if a:
        print(f"| Sum | | {a:.1f} | | {b:.1f} | {c:.1f} | | {d:.1f} | | | |")
        print(f"\nreduce / peer {c / a:.2f}, auto / peer {d / a:.2f}, auto / bisection {d / b:.3f}")


def on_gpu(folder):
    prepare("deep_head_dot", folder)
    seconds, _ = ours("auto", folder, *ON_GPU)
    print((folder / "log").read_text(), f"auto: {seconds:.1f} s, {outcome(folder)}", flush=True)
    # A candidate that the check cannot run is not the fault.
    theirs, code = peer(folder, HERE / "compare_check.py", ["--fail-regex", "is wrong"], 5 * seconds)
    print(f"peer: {theirs:.1f} s{' (cut off)' if code < 0 else ''}, {nodes(folder / 'peer.onnx')} nodes left")
    first_log, _, _ = (folder / "log").read_text().partition("Reducing model inputs")
    first = sum(map(float, re.findall(r"Duration ([\d.]+)s", first_log)))
    print(f"the checks of its first bisection, of the outputs: {first:.1f} s")
    print(f"auto / peer {seconds / theirs:.2f}, auto / its first bisection {seconds / first:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", default=["deep_one_fault", "deep_two_faults", *PLANTED, *INCURABLE]
    )
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the models, results and logs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        root.mkdir(exist_ok=True)
        on_gpu(root) if arguments.gpu else on_cpu(arguments.names, root)
