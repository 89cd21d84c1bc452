"""Which barrier plugin this TensorRT gets: the native library where it can be built, else the Python one."""

from dataclasses import replace
from pathlib import Path

import onnx.parser

from fusionsplit.barrier import Barrier
from fusionsplit.errors import Unavailable
from fusionsplit.graph.edit import insert_barriers
from fusionsplit.lab.bench import Bench
from fusionsplit.native import LIBRARY_NAME, build_library
from fusionsplit.probe.requests import build_job
from fusionsplit.settings import Settings

PYTHON = "python"
# Nothing here computes, since timing the tactics of even a Relu takes seconds.
_TRIAL = """
<ir_version: 8, opset_import: ["": 13]>
trial (float[4, 4] x) => (float[4, 4] y) { t = Transpose(x)  y = Transpose(t) }
"""


def choose_plugin(bench: Bench) -> str:
    """The native library's path, or `PYTHON`."""
    product, _, release = bench.environment["tensorrt"].partition(" ")
    if product != "TensorRT":
        return PYTHON  # a library built against TensorRT's headers does not fit another product
    try:
        return str(build_library(bench.scratch / LIBRARY_NAME, release=release))
    except Unavailable as error:
        if int(release.split(".")[0]) < 10:
            raise Unavailable(f"TensorRT {release} takes only a C++ plugin. {error}") from None
        bench.note(f"The Python plugin stands in for the native library, which could not be built. {error}")
        return PYTHON


def try_plugin(bench: Bench, plugin: str) -> None:
    """Raise unless a three-node model builds with a barrier."""
    proto = insert_barriers(onnx.parser.parse_model(_TRIAL), [Barrier("plugin", "t")])
    settings = replace(Settings(), tactic_sources=bench.subject.settings.tactic_sources)
    job = build_job(proto, bench.scratch / "trial.onnx", [{}], settings, lambda: plugin)
    key = f"plugin trial {Path(plugin).name}"
    if key not in bench.journal.entries:
        bench.ledger.spend(1)
        try:
            verdict, log, _ = bench.prober.build(job, None)
        except Unavailable:
            bench.ledger.spend(-1)  # the plugin did not even register
            raise
        bench.ledger.record(
            "trial", "a three-node model with a plugin", job.nodes, 1, verdict, log, whole=False
        )
        bench.journal.put(key, verdict.passed or verdict.message.splitlines()[0][:200])
    if bench.journal.entries[key] is not True:
        raise Unavailable(
            f"{bench.environment['tensorrt']} does not take one ({bench.journal.entries[key]})."
        )
