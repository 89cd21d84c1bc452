"""`split`, and the stages that it shares with the search."""

import random

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from placement_helpers import CHAIN, CONTROL_FLOW, assert_same_outputs, parse, run, run_stages
from random_graphs import WIDTH, random_model

from fusionsplit import insert, inspect, split, strip
from fusionsplit.barrier import Barrier
from fusionsplit.errors import BadInput
from fusionsplit.graph.cut import Cutter
from fusionsplit.graph.edit import find_barriers
from fusionsplit.graph.scopes import qualified
from fusionsplit.report.schema import read_report
from fusionsplit.stages import placed_pieces

PROFILES = [{"x": [[1, 4], [2, 4], [8, 4]]}]


def test_stages_hold_their_own_weights_and_keep_dimension_names(tmp_path):
    model = parse(CHAIN)
    report = split(model, after=["shift", "scale"], profiles=PROFILES, output=tmp_path / "out")
    assert model == parse(CHAIN)
    assert read_report(tmp_path / "out") == report
    assert (report.status, report.verified) == ("unverified", None)
    assert [(each["kind"], each["after"]) for each in report.barriers] == [
        ("split", "scale"),
        ("split", "shift"),
    ]
    assert [stage.model for stage in report.stages] == ["stage-1.onnx", "stage-2.onnx", "stage-3.onnx"]
    assert report.stages[1].profiles == [{"a": ((1, 4), (2, 4), (8, 4))}]
    graphs = [onnx.load(tmp_path / "out" / stage.model).graph for stage in report.stages]
    assert [[weight.name for weight in graph.initializer] for graph in graphs] == [["first"], ["second"], []]
    assert all(graph.input[0].type == model.graph.input[0].type for graph in graphs)


def test_a_dynamic_model_splits_without_shapes(tmp_path):
    report = split(gs.import_onnx(parse(CHAIN)), after="relu", output=tmp_path / "out")
    assert [stage.profiles for stage in report.stages] == [[], []]
    assert "No shapes were given" in report.notes[0]
    feeds = {"x": np.float32([[1, -2, 3, 4]])}
    assert_same_outputs(run_stages(tmp_path / "out", report, feeds), run(parse(CHAIN), feeds))


def test_barriers_that_are_there_go_to_their_stages(tmp_path):
    patched = insert(parse(CONTROL_FLOW), tensor="If#1/then_branch/t", before="Sub#3")
    report = split(patched, after="Relu#0", output=tmp_path / "out")
    assert sorted(each["kind"] for each in report.barriers) == ["plugin"] * 3 + ["split"]
    first, second = (find_barriers(onnx.load(tmp_path / "out" / stage.model)) for stage in report.stages)
    assert (first, sorted(barrier.tensor for barrier in second)) == ([], ["a", "d", "t"])


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ("inner", "inside a subgraph. The nearest place is --after 'loop'"),
        ("Sub#3", "nothing is left to compute after it. The nearest place is --after 'loop'"),
        ("lop", "The closest: 'loop'"),
        ([], "Say where to split"),
    ],
)
def test_a_refusal_leaves_nothing(tmp_path, after, message):
    with pytest.raises(BadInput, match=message):
        split(parse(CONTROL_FLOW), after=after, output=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_model_in_memory_needs_an_output_folder():
    with pytest.raises(BadInput, match="Give an output folder"):
        split(parse(CHAIN), after="relu")


def test_a_window_takes_only_its_own_barriers():
    cutter = Cutter(parse(CHAIN.replace("batch", "1")), [{"x": ((1, 4),) * 3}])
    placement = [
        Barrier("plugin", "a"),
        Barrier("output", "b"),
        Barrier("output", "c"),
        Barrier("plugin", "y"),
    ]
    (piece,) = placed_pieces(cutter, range(1, 3), [*placement, Barrier("split", after="scale")])
    assert find_barriers(piece.proto) == [Barrier("output", "b")]
    assert piece.outputs == ["c"]
    first, second = placed_pieces(cutter, range(3), [*placement, Barrier("split", after="relu")])
    assert (find_barriers(first.proto), find_barriers(second.proto)) == ([Barrier("plugin", "a")], [])


def random_feeds(rng, profiles):
    ranges = rng.choice(profiles)["x"]
    shape = [rng.randint(ranges.min[axis], ranges.max[axis]) for axis in (0, 1)]
    numbers = np.random.default_rng(rng.randrange(1000))
    return {name: numbers.standard_normal([*shape, WIDTH], np.float32) for name in ("x", "z")}


def insert_anywhere(rng, model, kind):
    sites = inspect(model, kind=kind, splits=0).sites
    chosen = rng.sample(sites, rng.randint(1, min(len(sites), 12)))
    return insert(model, tensor=[qualified(site.scope, site.tensor) for site in chosen], kind=kind)


@pytest.mark.parametrize("kind", ["plugin", "output"])
@pytest.mark.parametrize("seed", range(25))
def test_random_barriers_change_no_result_and_strip_exactly(seed, kind):
    rng, (model, profiles) = random.Random(seed), random_model(seed)
    patched = insert_anywhere(rng, model, kind)
    assert find_barriers(patched)
    onnx.checker.check_model(patched, full_check=True)
    feeds = random_feeds(rng, profiles)
    assert_same_outputs(run(patched, feeds), run(model, feeds))
    assert strip(patched).SerializeToString() == model.SerializeToString()


@pytest.mark.parametrize("seed", range(25))
def test_random_stages_with_barriers_compose(tmp_path, seed):
    rng, (model, profiles) = random.Random(seed), random_model(seed)
    places = [each.after for each in inspect(model, profiles=profiles, splits=1000).splits]
    after = rng.sample(places, min(len(places), rng.randint(1, 3)))
    patched = insert_anywhere(rng, insert_anywhere(rng, model, "plugin"), "output")
    report = split(patched, after=after, profiles=profiles, output=tmp_path / "out")
    assert len(report.stages) == len(after) + 1
    for stage in report.stages:
        onnx.checker.check_model(tmp_path / "out" / stage.model)
    feeds = random_feeds(rng, profiles)
    assert_same_outputs(run_stages(tmp_path / "out", report, feeds), run(model, feeds))
