"""Seeded random models with dynamic shapes, shape chains, masks and control flow."""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fusionsplit.profiles import ShapeRange

WIDTH = 4
FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def random_model(seed):
    """A model and its profiles. The inputs `x` and `z` are float [batch, length, 4]; any such size runs."""
    builder = _Builder(seed)
    tensors = ["x", "z"]
    for _ in range(builder.random.randint(4, 9)):
        tensors.append(builder.block(tensors, depth=0))
    outputs = dict.fromkeys(
        [builder.node("Add", tensors[-1], tensors[-2]), builder.random.choice(tensors[2:])]
    )
    dims = ["batch", "length", WIDTH]
    graph = helper.make_graph(
        builder.nodes,
        f"random_{seed}",
        [helper.make_tensor_value_info(name, FLOAT, dims) for name in ("x", "z")],
        [helper.make_tensor_value_info(name, FLOAT, dims) for name in outputs],
        builder.weights,
        doc_string="A random graph.",
        value_info=[
            helper.make_tensor_value_info(name, FLOAT, dims) for name in tensors[2:4] if name not in outputs
        ],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    swish = onnx.parser.parse_function(
        '<domain: "local", opset_import: ["": 17]> Swish (a) => (b) { s = Sigmoid(a) b = Mul(a, s) }'
    )
    proto = helper.make_model(graph, opset_imports=opsets, functions=[swish], ir_version=8)
    helper.set_model_props(proto, {"seed": str(seed)})
    ranges = [ShapeRange((1, 1, WIDTH), (2, 6, WIDTH), (3, 11, WIDTH))]
    if seed % 2:
        ranges.append(ShapeRange((3, 9, WIDTH), (4, 12, WIDTH), (4, 20, WIDTH)))
    return proto, [{"x": entry, "z": entry} for entry in ranges]


class _Builder:
    """Every block takes tensors of the inputs' shape and gives one more."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.weights, self.count = [], [], 0

    def name(self):
        self.count += 1
        return f"t{self.count}"

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        label = self.random.choice([f"/layer/{op}_{self.count}"] * 3 + [""])
        self.nodes.append(helper.make_node(op, inputs, names, label, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, value, dtype=np.int64):
        tensor = numpy_helper.from_array(np.array(value, dtype), self.name())
        if self.random.random() < 0.5:
            return self.node("Constant", value=tensor)
        self.weights.append(tensor)
        return tensor.name

    def weight(self, *shape):
        return self.constant(self.numbers.normal(size=shape) / 2, np.float32)

    def dim(self, tensor, axis):
        return self.node("Gather", self.node("Shape", tensor), self.constant(axis))

    def crop(self, tensor, start, end, step=1):
        return self.node("Slice", tensor, start, end, self.constant([1]), self.constant([step]))

    def body(self, inputs, make):
        """`make` gives the outputs; they and the `inputs` are (name, type, shape)."""
        outer, self.nodes = self.nodes, []
        values = [[helper.make_tensor_value_info(*value) for value in side] for side in (inputs, make())]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, self.name(), *values)

    def block(self, tensors, depth):
        blocks = [self.pointwise, self.linear, self.flat, self.attend, self.padded, self.strided, self.rolled]
        blocks += [self.halves, self.convolved, self.remainder]
        if depth < 2:
            blocks += [self.branch, self.loop, self.scan]
        return self.random.choice(blocks)(tensors[-1], self.random.choice(tensors), depth)

    def pointwise(self, a, b, depth):
        joined = self.node(self.random.choice(["Add", "Mul", "Max"]), a, b)
        return self.node("Swish", joined, domain="local") if self.count % 2 else self.node("Tanh", joined)

    def linear(self, a, b, depth):
        return self.node("Add", self.node("MatMul", a, self.node("Transpose", self.weight(WIDTH, WIDTH))), b)

    def flat(self, a, b, depth):
        rows = self.node("Reshape", a, self.constant([-1, WIDTH]))
        rows = self.node("Relu", self.node("Gemm", rows, self.weight(WIDTH, WIDTH)))
        return self.node("Reshape", rows, self.node("Shape", b))

    def attend(self, a, b, depth):
        length = self.dim(b, [1])
        lowest = numpy_helper.from_array(np.array([-1e4], np.float32))
        square = self.node("ConstantOfShape", self.node("Concat", length, length, axis=0), value=lowest)
        mask = self.node("Trilu", square, self.constant(1))
        scale = self.node("Sqrt", self.node("Cast", self.dim(a, 1), to=FLOAT))
        scores = self.node("Div", self.node("MatMul", a, self.node("Transpose", b, perm=[0, 2, 1])), scale)
        return self.node("MatMul", self.node("Softmax", self.node("Add", scores, mask)), b)

    def padded(self, a, b, depth):
        length, multiple = self.dim(a, [1]), self.constant([self.random.choice([3, 8])])
        missing = self.node("Mod", self.node("Neg", length), multiple)
        pads = self.node("Concat", self.constant([0] * 4), missing, self.constant([0]), axis=0)
        shape = self.node("Concat", self.constant([0, -1]), multiple, self.constant([WIDTH]), axis=0)
        groups = self.node("Softmax", self.node("Reshape", self.node("Pad", a, pads), shape), axis=2)
        return self.crop(
            self.node("Reshape", groups, self.constant([0, -1, WIDTH])), self.constant([0]), length
        )

    def strided(self, a, b, depth):
        sparse = self.crop(a, self.constant([-1]), self.constant([-(2**63)]), -self.random.randint(1, 3))
        return self.node("Resize", self.node("Sigmoid", sparse), "", "", self.node("Shape", b))

    def rolled(self, a, b, depth):
        shift = self.constant([self.random.choice([-3, -1, 2])])
        tail, head = self.crop(a, shift, self.constant([2**63 - 1])), self.crop(b, self.constant([0]), shift)
        return self.node("Concat", self.node("Neg", tail), head, axis=1)

    def halves(self, a, b, depth):
        left, right = self.node("Split", a, axis=2, outputs=2)
        return self.node(
            "Concat", self.node("Where", self.node("Less", left, right), right, left), left, axis=2
        )

    def convolved(self, a, b, depth):
        channels = self.node("Transpose", a, perm=[0, 2, 1])
        down = self.node("Conv", channels, self.weight(WIDTH, WIDTH, 3), pads=[1, 1], strides=[2])
        up = self.node("ConvTranspose", self.node("Tanh", down), self.weight(WIDTH, WIDTH, 2), strides=[2])
        return self.crop(self.node("Transpose", up, perm=[0, 2, 1]), self.constant([0]), self.dim(b, [1]))

    def remainder(self, a, b, depth):
        count = self.node("Add", self.node("Mod", self.dim(a, [1]), self.constant([4])), self.constant([1]))
        head = self.node("Abs", self.crop(a, self.constant([0]), count))
        return self.node("Add", self.node("ReduceMean", head, axes=[1]), b)

    def branch(self, a, b, depth):
        if self.random.random() < 0.5:
            condition = self.node("Greater", self.dim(a, 1), self.constant(5))
        else:
            condition = self.node(
                "Greater", self.node("ReduceSum", b, keepdims=0), self.constant(0, np.float32)
            )
        then, otherwise = (
            self.body([], lambda: [(self.block([b, a], depth + 1), FLOAT, None)]) for _ in "ab"
        )
        return self.node("If", condition, then_branch=then, else_branch=otherwise)

    def loop(self, a, b, depth):
        counter, going, state = self.name(), self.name(), self.name()

        def make():
            following = self.node("Tanh", self.block([b, state], depth + 1))
            outputs = [following, self.node("Neg", following)]
            return [(self.node("Identity", going), BOOL, []), *((name, FLOAT, None) for name in outputs)]

        body = self.body([(counter, INT64, []), (going, BOOL, []), (state, FLOAT, None)], make)
        last, every = self.node("Loop", self.constant(2), self.constant(True, bool), a, body=body, outputs=2)
        return self.node("Sub", last, self.node("ReduceMax", every, axes=[0], keepdims=0))

    def scan(self, a, b, depth):
        state, row = self.name(), self.name()

        def make():
            following = self.node("Tanh", self.node("Add", state, row))
            return [(name, FLOAT, [None, WIDTH]) for name in (following, self.node("Neg", following))]

        body = self.body([(state, FLOAT, None), (row, FLOAT, None)], make)
        first = self.node("ReduceMean", b, axes=[1], keepdims=0)
        options = {"num_scan_inputs": 1, "scan_input_axes": [1], "scan_output_axes": [1]}
        return self.node("Scan", first, a, body=body, outputs=2, **options)[1]
