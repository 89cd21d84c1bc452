"""The peer's check on a GPU, for search.py: one cold build, one run at the opt shape, one comparison."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnxruntime

from fusionsplit import Settings
from fusionsplit.engine.run_worker import Steps

(stage,) = json.loads(Path("peer.json").read_bytes())["stages"]
session = onnxruntime.InferenceSession(stage["model"], providers=["CPUExecutionProvider"])
# The peer may have made inputs of inner tensors. The model has one dynamic dimension.
sizes = [shape[0] for shape in stage["profiles"][0]["x"]]
profile = {
    each.name: [[dim if isinstance(dim, int) else size for dim in each.shape] for size in sizes]
    for each in session.get_inputs()
}
sources = dict.fromkeys(["CUBLAS", "CUBLAS_LT", "CUDNN"], False)
settings = asdict(Settings(tf32=False, tactic_sources=sources, memory_pools={"WORKSPACE": 2 << 30}))
steps = Steps()
steps.start(settings, build_only=False, verbose=False)
steps.parse(Path(stage["model"]).read_bytes(), stage["model"], settings, [])
steps.build([profile], "peer.engine", [], None)
steps.deserialize(["peer.engine"])
steps.context(user_memory=False)

rng = np.random.default_rng(0)
feeds = {name: rng.standard_normal(opt, np.float32) for name, (_, opt, _) in profile.items()}
names = [output.name for output in session.get_outputs()]
results = steps.run(0, feeds, names)
steps.teardown()
for name, expected in zip(names, session.run(None, feeds), strict=True):
    if not np.linalg.norm(results[name] - expected) <= 0.02 * np.linalg.norm(expected):
        sys.exit(f"{name} is wrong.")
