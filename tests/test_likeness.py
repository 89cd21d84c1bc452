import onnx.parser
import pytest

from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.likeness import step_likeness
from fusionsplit.profiles import ShapeRange


def likeness(second_block):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        blocks (float[N, 16] x) => (float[N, M] y)
        <float[16] v = {{{"1, " * 15}1}}, float[16] w = {{{"2, " * 15}2}}, float[1] s = {{2}}>
        {{ a = Relu(x)  b = Mul(a, v)  c = Softmax<axis=1>(b)  d = Add(c, b)  {second_block} }}
    """)
    return step_likeness(Cutter(model, [{"x": ShapeRange((1, 16), (2, 16), (4, 16))}]))


@pytest.mark.parametrize(
    ("second_block", "alike"),
    [
        ("e = Mul(d, w)  f = Softmax<axis=1>(e)  y = Add(f, e)", [True, True, True]),
        ("e = Div(d, w)  f = Softmax<axis=1>(e)  y = Add(f, e)", [False, True, True]),
        ("e = Mul(d, s)  f = Softmax<axis=1>(e)  y = Add(f, e)", [False, True, True]),
        ("e = Mul(d, w)  f = Softmax<axis=0>(e)  y = Add(f, e)", [True, False, True]),
        ("e = Mul(d, w)  f = Softmax<axis=1>(e)  y = Add(f, d)", [True, True, False]),
    ],
)
def test_steps_are_alike_when_only_names_and_weights_differ(second_block, alike):
    numbers = likeness(second_block)
    assert [first == second for first, second in zip(numbers[1:4], numbers[4:], strict=True)] == alike
