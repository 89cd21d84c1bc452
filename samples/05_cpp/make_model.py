"""Writes model.onnx, profiles.json, and an input with its expected output for each profile."""

import json
from pathlib import Path

import numpy as np
import onnx

WIDTH = 64
#: The batch's min, opt and max, and the batch that the sample runs.
BATCHES = [(1, 2, 4, 3), (5, 6, 8, 7), (9, 12, 16, 13), (17, 24, 32, 29)]

model = onnx.parser.parse_model(f"""
    <ir_version: 8, opset_import: ["" : 17]>
    sample (float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) {{
        projected = MatMul(x, first)
        hidden = Tanh(projected)
        mixed = MatMul(hidden, second)
        y = Add(mixed, x)
    }}
""")
random = np.random.default_rng(0)
weights = {name: random.standard_normal((WIDTH, WIDTH), np.float32) / 8 for name in ("first", "second")}
model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
onnx.save(model, "model.onnx")

profiles = [{"x": [[batch, WIDTH] for batch in batches[:3]]} for batches in BATCHES]
Path("profiles.json").write_text(json.dumps(profiles), encoding="utf-8")
for index, (*_, batch) in enumerate(BATCHES):
    x = random.standard_normal((batch, WIDTH), np.float32)
    x.tofile(f"x{index}.bin")
    (np.tanh(x @ weights["first"]) @ weights["second"] + x).tofile(f"y{index}.bin")
