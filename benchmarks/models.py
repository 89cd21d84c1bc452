"""Transformers of any size, with the failing models of tests/cases planted in them."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fusionsplit.graph.scopes import rename_reads

CASES = Path(__file__).parent.parent / "tests/cases"


def case(name):
    profiles = json.loads((CASES / "cases.json").read_bytes())[name]["profiles"]
    return onnx.load(CASES / f"{name}.onnx"), profiles


class Writer:
    def __init__(self):
        self.nodes, self.weights, self.scope = [], [], ""
        self.rng, self.numbers = np.random.default_rng(0), itertools.count()

    def op(self, op_type, *inputs, **attributes):
        name = f"{self.scope}/{op_type}_{next(self.numbers)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_output_0"], name, **attributes))
        return f"{name}_output_0"

    def constant(self, value, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype), f"w{next(self.numbers)}"))
        return self.weights[-1].name

    def linear(self, x, rows, columns):
        matrix = self.constant(self.rng.standard_normal((rows, columns), np.float32) / rows**0.5)
        return self.op("Add", self.op("MatMul", x, matrix), self.constant(self.rng.normal(0, 0.1, columns)))

    def norm(self, x, width):
        scale, bias = self.rng.normal(1, 0.1, width), self.rng.normal(0, 0.1, width)
        return self.op("LayerNormalization", x, self.constant(scale), self.constant(bias))

    def block(self, x, width, heads):
        op, constant = self.op, self.constant

        def by_head(order):
            shaped = op(
                "Reshape", self.linear(x, width, width), constant([0, 0, heads, width // heads], np.int64)
            )
            return op("Transpose", shaped, perm=order)

        query, key, value = by_head([0, 2, 1, 3]), by_head([0, 2, 3, 1]), by_head([0, 2, 1, 3])
        scores = op("Softmax", op("Mul", op("MatMul", query, key), constant((width // heads) ** -0.5)))
        mixed = op("Transpose", op("MatMul", scores, value), perm=[0, 2, 1, 3])
        mixed = op("Reshape", mixed, constant([0, 0, width], np.int64))
        x = self.norm(op("Add", x, self.linear(mixed, width, width)), width)
        wide = self.linear(x, width, 4 * width)
        gate = op("Add", op("Erf", op("Div", wide, constant(2**0.5))), constant(1))
        wide = op("Mul", op("Mul", wide, gate), constant(0.5))
        return self.norm(op("Add", x, self.linear(wide, 4 * width, width)), width)

    def plant(self, x, model, name):
        """The model reads an input of its own, scaled by `x`, and its mean is added to `x`."""
        graph = model.graph
        tensors = [each.name for each in (*graph.input, *graph.initializer)]
        renames = {
            old: f"{name}/{old}"
            for old in [*tensors, *(old for node in graph.node for old in node.output)]
            if old
        }
        for node in graph.node:
            rename_reads(node, renames)
            node.name, node.output[:] = f"{name}{node.name}", [renames.get(old, "") for old in node.output]
        for each in (*graph.input, *graph.initializer, *graph.output):
            each.name = renames[each.name]
        source = onnx.ValueInfoProto(name=name, type=graph.input[0].type)
        for dim in source.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = f"{name}_{dim.dim_param}"
        scale = self.op("Cast", self.op("ReduceMean", x, keepdims=0), to=source.type.tensor_type.elem_type)
        self.nodes += [
            helper.make_node("Mul", [name, scale], [graph.input[0].name], f"{name}/in"),
            *graph.node,
        ]
        self.weights += graph.initializer
        result = self.op("Cast", graph.output[0].name, to=TensorProto.FLOAT)
        return self.op("Add", x, self.op("ReduceMean", result, keepdims=0)), source


def transformer(blocks, width=16, heads=2, faults=None, shapes=((1, 4), (2, 12), (4, 24))):
    """The model and its profiles. `faults` names the case to plant after each of some blocks."""
    writer, x, opset = Writer(), "x", 17
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "length", width])]
    profiles = [{"x": [[*shape, width] for shape in shapes]}]
    for block in range(blocks):
        writer.scope = f"/layers.{block}"
        x = writer.block(x, width, heads)
        if name := (faults or {}).get(block):
            model, own = case(name)
            if any(each.name == name for each in inputs):
                name = f"{name}_{block}"
            x, source = writer.plant(x, model, name)
            inputs.append(source)
            opset = model.opset_import[0].version
            pairs = itertools.zip_longest(profiles, own)
            profiles = [{**(ours or profiles[0]), name: (theirs or own[0])["x"]} for ours, theirs in pairs]
    writer.nodes.append(helper.make_node("Identity", [x], ["y"], "/head"))
    output = onnx.ValueInfoProto(name="y", type=inputs[0].type)
    graph = helper.make_graph(writer.nodes, "transformer", inputs, [output], writer.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), profiles
