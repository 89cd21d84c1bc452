"""An export script that places barriers, and keeps a repair across retraining."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

import fusionsplit


def export(seed, first):
    """Stands for your exporter: each run has other weights, and numbers its tensors from `first`."""
    a, b, c = (f"val_{first + n}" for n in range(3))
    model = onnx.parser.parse_model(f"""
    <ir_version: 9, opset_import: ["" : 18]>
    mlp (float[batch, 16] x) => (float[batch, 16] y) {{
        [node_{first}] {a} = MatMul(x, w1)
        [node_{first + 1}] {b} = Relu({a})
        [node_{first + 2}] {c} = MatMul({b}, w2)
        [node_{first + 3}] y = Softmax({c})
    }}""")
    random = np.random.default_rng(seed)
    for name in ("w1", "w2"):
        weight = random.standard_normal((16, 16), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return model


model = export(seed=0, first=0)
profiles = [{"x": [[1, 16], [8, 16], [64, 16]]}]

for site in fusionsplit.inspect(model, op="MatMul", profiles=profiles).sites:
    print(f"{site.tensor} is {site.type}{list(site.shape)}, at most {site.bytes} bytes")

# Each verb returns a new model and leaves its argument alone.
patched = fusionsplit.insert(model, op="Relu", output="patched.onnx")
print("strip gives back the original:", fusionsplit.strip(patched) == model)

# A graphsurgeon Graph gives a Graph.
graph = fusionsplit.insert(gs.import_onnx(model), op="Relu")
print("ops:", *(node.op for node in graph.nodes))

# `split`, like `auto`, writes a folder with a report...
fusionsplit.split(model, after="node_1", profiles=profiles, output="first.patched")

# ...which `apply` carries over to the next export, where "node_1" is another node.
report = fusionsplit.apply("first.patched", export(seed=1, first=1), output="second.patched")
print("the split is now after", report.barriers[0]["after"], "and is", report.status)
