"""`apply`: finding barriers again in another export."""

import json
import random

import numpy as np
import onnx
import pytest
from helpers import case_path, case_profiles
from placement_helpers import CHAIN, CONTROL_FLOW, assert_same_outputs, parse, run, run_stages

from fusionsplit import apply, insert, inspect, split
from fusionsplit.barrier import Barrier
from fusionsplit.errors import BadInput
from fusionsplit.graph.edit import find_barriers
from fusionsplit.graph.fingerprint import describe, locate
from fusionsplit.graph.model import copy_proto
from fusionsplit.graph.scopes import scoped_graphs
from fusionsplit.graph.sites import find_sites
from fusionsplit.report.schema import Report, read_report
from fusionsplit.settings import Settings


def blocks(count, prefix="t", first=0, preamble="h = Identity(x)"):
    """Equal residual blocks, whose tensors are numbered from `first` as an exporter would."""
    lines, last = [preamble], "h"
    for block in range(count):
        a, b, c = (f"{prefix}{first + 3 * block + n}" for n in range(3))
        lines += [f"{a} = Mul({last}, w)", f"{b} = Relu({a})", f"{c} = Add({b}, {last})"]
        last = c
    body = "\n".join([*lines, f"y = Softmax({last})"])
    return parse(f"g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {{1, 2}}> {{ {body} }}")


def renamed(model, seed=0):
    """The model with its tensors' names shuffled among themselves and its nodes' names gone."""
    model = copy_proto(model)
    graphs = [scoped.graph for scoped in scoped_graphs(model.graph)]
    old = sorted({name for graph in graphs for node in graph.node for name in node.output if name})
    names = dict(zip(old, random.Random(seed).sample(old, len(old)), strict=True))
    for graph in graphs:
        for value in (*graph.output, *graph.value_info):
            value.name = names.get(value.name, value.name)
        for node in graph.node:
            node.name = ""
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
    return model, names


def carry(old, new, tensor):
    records = json.loads(json.dumps(describe(old, [Barrier("plugin", tensor)])))
    return locate(new, records)[0].tensor


def report_for(model, *barriers, **fields):
    records = describe(model, barriers)
    return Report(
        "fixed", "old.onnx", "0" * 64, verified="run", barriers=records, **{"profiles": [], **fields}
    )


@pytest.mark.parametrize("name", ["deep_one_fault", "const_bool_and", "loop_loop", "healthy_four_profiles"])
def test_shuffled_names_never_mislead(name):
    old = onnx.load(case_path(name))
    new, names = renamed(old)
    sites = random.Random(0).sample(find_sites(old), 10)
    for record in describe(old, [Barrier("plugin", site.tensor, scope=site.scope) for site in sites]):
        assert locate(new, [record])[0].tensor == names[record["tensor"]]


def test_a_name_that_moved_to_the_next_block_is_not_trusted():
    assert carry(blocks(20), blocks(20, first=3), "t31") == "t34"


@pytest.mark.parametrize("tensor", range(0, 60, 7))
def test_new_preprocessing_and_shifted_names(tensor):
    new = blocks(20, first=3, preamble="p = Abs(x) q = Sqrt(p) h = Identity(q)")
    assert carry(blocks(20), new, f"t{tensor}") == f"t{tensor + 3}"


def test_more_blocks_under_the_same_names():
    assert carry(blocks(20), blocks(24), "t31") == "t31"


def test_more_blocks_under_new_names_is_ambiguous():
    with pytest.raises(BadInput, match=r"ambiguous. Candidates: 'Relu#"):
        carry(blocks(20), blocks(24, prefix="u"), "t31")


def test_a_name_and_a_structure_that_disagree_are_ambiguous():
    """The last block is now another one, and the old last block is still there."""
    with pytest.raises(BadInput, match="ambiguous"):
        carry(blocks(20), blocks(24), "t58")


def test_parallel_branches_are_told_apart_by_their_slots():
    text = "g (float[2] x) => (float[2] y) {{ {0} = Relu(x) {1} = Relu(x) y = Add({0}, {1}) }}"
    old = parse(text.format("a", "b"))
    assert carry(old, parse(text.format("p", "q")), "b") == "q"
    twice = (
        "g (float[2] x) => (float[2] y) { p = Relu(x) q = Relu(x) r = Add(x, p) s = Add(x, q) y = Mul(r, s) }"
    )
    with pytest.raises(BadInput, match="Cannot place the plugin on 'b'"):
        carry(old, parse(twice), "b")


def test_equal_weights_are_told_apart_by_what_reads_them():
    text = """g (float[2] x) => (float[2] y) <float[2] v = {{1, 2}}, float[2] w = {{3, 4}}> {{
        {0} = Sqrt(v)  {1} = Sqrt(w)  h = Mul(x, {0})  y = Mul(h, {1})
    }}"""
    assert carry(parse(text.format("a", "b")), parse(text.format("b", "a")), "a") == "b"


def test_folded_constants_do_not_matter():
    folded = parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { a = Mul(x, w) y = Relu(a) }")
    unfolded = parse("""g (float[2] x) => (float[2] y) {
        c = Constant<value = float[2] {1, 4}>()  w = Sqrt(c)  m = Mul(x, w)  y = Relu(m)
    }""")
    assert (carry(folded, unfolded, "a"), carry(unfolded, folded, "m")) == ("m", "a")


def test_another_network_is_refused_even_with_the_same_name():
    with pytest.raises(BadInput, match="nothing in this model has the same surroundings"):
        carry(parse(CHAIN), parse("g (float[2] x) => (float[2] y) { b = Exp(x) y = Neg(b) }"), "b")


def test_bodies_edges_and_inputs_are_found_again(tmp_path):
    old = parse(CONTROL_FLOW)
    barriers = find_barriers(insert(old, tensor=["x", "If#1/else_branch/t"], before=["inner", "Sub#3"]))
    new, names = renamed(old)
    apply(report_for(old, *barriers), new, output=tmp_path / "out")
    expected = insert(new, tensor=["x", f"If#1/else_branch/{names['t']}"], before=["*/body/Add#1", "Sub#3"])
    assert onnx.load(tmp_path / "out/model.onnx") == expected


def test_a_mixed_repair_goes_into_a_retrained_model(tmp_path):
    old = blocks(4)
    barriers = [Barrier("plugin", "t1"), Barrier("split", after="Add#6"), Barrier("output", "t7")]
    profiles = [{"x": [[1, 2], [2, 2], [8, 2]]}]
    report = report_for(old, *barriers, profiles=profiles, inputs=["x"], settings=Settings(fp16=True))
    (tmp_path / "report.json").write_text(report.to_json())
    new = blocks(4, prefix="u")
    new.graph.initializer[0].float_data[:] = [-3, 0.5]
    new.graph.input[0].name = new.graph.node[0].input[0] = "pixels"

    result = apply(tmp_path, new, output=tmp_path / "out")
    assert read_report(tmp_path / "out") == result
    assert (result.status, result.verified, result.settings.fp16) == ("unverified", None, True)
    assert result.profiles == [{"pixels": ((1, 2), (2, 2), (8, 2))}]
    placed = [find_barriers(onnx.load(tmp_path / "out" / stage.model)) for stage in result.stages]
    assert placed == [[Barrier("plugin", "u1")], [Barrier("output", "u7")]]
    feeds = {"pixels": np.float32([[1, 2], [-1, 3], [0, 1]])}
    assert_same_outputs(run_stages(tmp_path / "out", result, feeds), run(new, feeds))


def test_a_split_applies_to_its_own_model_unchanged(tmp_path):
    name = "sqrt_reshape"
    after = inspect(case_path(name), profiles=case_profiles(name)).splits[0].after
    first = split(case_path(name), after=after, profiles=case_profiles(name), output=tmp_path / "first")
    assert apply(tmp_path / "first", case_path(name), output=tmp_path / "second") == first
    with pytest.raises(BadInput, match="holds the input"):
        apply(tmp_path / "first", case_path(name), output=tmp_path / "first")


def test_the_plugin_library_comes_along(tmp_path):
    (old := tmp_path / "old").mkdir()
    report = report_for(parse(CHAIN), Barrier("plugin", "b"), plugin="native", plugin_library="libbarrier.so")
    (old / "report.json").write_text(report.to_json())
    (old / "libbarrier.so").write_bytes(b"library")
    result = apply(old, parse(CHAIN), output=tmp_path / "new")
    assert (tmp_path / "new" / result.plugin_library).read_bytes() == b"library"


def test_a_record_written_by_hand_goes_by_name(tmp_path):
    report = Report("fixed", "m", "", [], barriers=[{"kind": "output", "tensor": "b"}])
    apply(report, parse(CHAIN), output=tmp_path / "out")
    assert find_barriers(onnx.load(tmp_path / "out/model.onnx")) == [Barrier("output", "b")]


@pytest.mark.parametrize(
    ("barriers", "cause"),
    [
        ([], "nothing to apply"),
        ([{"kind": "plugin"}], "malformed"),
        ([{"kind": "wall", "tensor": "b"}], "malformed"),
        (["b"], "malformed"),
        ([{"kind": "plugin", "tensor": "b", "fingerprint": {"surroundings": [1]}}], "malformed"),
        ([{"kind": "plugin", "tensor": "gone"}], "no place for"),
        ([{"kind": "output", "tensor": "y"}], "already an output"),
        ([{"kind": "split", "after": "tanh"}], "Cannot split"),
    ],
)
def test_a_report_that_cannot_be_applied_leaves_nothing(tmp_path, barriers, cause):
    with pytest.raises(BadInput, match=cause):
        apply(Report("fixed", "m", "", [], barriers=barriers), parse(CHAIN), output=tmp_path / "out")
    assert not list(tmp_path.iterdir())
