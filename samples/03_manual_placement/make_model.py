"""Write block.onnx, a small attention block with readable names."""

import numpy as np
import onnx

model = onnx.parser.parse_model("""
<ir_version: 9, opset_import: ["" : 18]>
block (float[batch, tokens, 32] x) => (float[batch, tokens, 32] y) {
    ["attention/query"]   q = MatMul(x, wq)
    ["attention/key"]     k = MatMul(x, wk)
    ["attention/turn"]    kt = Transpose<perm = [0, 2, 1]>(k)
    ["attention/scores"]  scores = MatMul(q, kt)
    ["attention/softmax"] weights = Softmax(scores)
    ["attention/mix"]     mixed = MatMul(weights, x)
    ["heads/shape"]       dims = Shape(x)
    ["heads/merge"]       merged = Reshape(mixed, dims)
    ["residual"]          hidden = Add(merged, x)
    ["mlp/dense"]         dense = MatMul(hidden, wd)
    ["mlp/relu"]          y = Relu(dense)
}""")
random = np.random.default_rng(0)
for name in ("wq", "wk", "wd"):
    weight = random.standard_normal((32, 32), np.float32) / 8
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
onnx.save(model, "block.onnx")
