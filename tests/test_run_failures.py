"""Every step after the build, against the stand-in for TensorRT: these test fusionsplit alone."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import ROOT, cli, script, stand_in

import fusionsplit
from fusionsplit.graph.model import load
from fusionsplit.lab import proving
from fusionsplit.lab.bench import open_bench

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
g (float[n, 4] x, float[n, 4] z) => (float[n, 4] y) <float gain = {GAIN}> {
  [a] ta = Mul(x, gain)
  [b] tb = Add(ta, z)
  [c] tc = Div(tb, gain)
  [d] y = Tanh(tc)
}
"""
EDGE = ["b", "c"]
CONTEXT_ERROR = "Assertion (hostMem - hostMemBase) <= totalSharedPerRunnerHost failed."


def batches(*ranges):
    return [{name: [[n, 4] for n in sizes] for name in "xz"} for sizes in ranges]


ONE, TWO = batches((1, 4, 9)), batches((1, 2, 4), (5, 6, 9))
FOUR = batches((1, 2, 2), (2, 4, 4), (4, 6, 6), (6, 8, 8))


def model(gain=2):
    return onnx.parser.parse_model(MODEL.replace("GAIN", str(gain)))


@pytest.fixture
def fault(monkeypatch):
    """Sets the stand-in's fault. Three processes stand for the twenty of a proof."""
    monkeypatch.setattr(proving, "PROOF_PASSES", 3)
    monkeypatch.setattr(proving, "FAILURE_CHECKS", 1)

    def inject(**fields):
        for name, value in stand_in(**fields).items():
            monkeypatch.setenv(name, value)

    inject()
    return inject


def auto(tmp_path, profiles=ONE, proto=None, **options):
    return fusionsplit.auto(proto or model(), profiles, output=tmp_path / "out", **options)


def placed(report):
    return [(each["kind"], each.get("tensor") or each["after"]) for each in report.barriers]


def test_a_healthy_model_passes_twenty_processes_and_points_to_the_calling_code(tmp_path, fault, monkeypatch):
    monkeypatch.setattr(proving, "PROOF_PASSES", 20)
    report = auto(tmp_path, TWO)
    assert (report.status, report.verified, report.passing_runs, report.barriers) == (
        "healthy",
        "run",
        20,
        [],
    )
    assert {(run.profile, run.label) for run in report.confirmation.runs} >= {
        (profile, label) for profile in (0, 1) for label in ("opt", "min", "max", "interior")
    }
    assert all(run.shapes["x"] == run.shapes["z"] for run in report.confirmation.runs)
    assert "destroy contexts, then the engine, then the runtime" in report.diagnosis["advice"]
    assert onnx.load(tmp_path / "out/model.onnx") == model()


@pytest.mark.parametrize(
    ("step", "profiles", "fields"),
    [
        ("compare", ONE, {"effect": "scale", "by": 1.02}),
        ("compare", ONE, {"effect": "unwritten", "when": "off-opt"}),
        ("run", ONE, {"effect": "segfault", "when": "off-opt"}),
        ("run", ONE, {"effect": "enqueue", "when": "user-memory", "message": "setDeviceMemory failed"}),
        ("context", FOUR, {"effect": "context", "when": "profiles", "message": CONTEXT_ERROR}),
        ("context", FOUR, {"effect": "context-abort", "when": "profiles", "message": CONTEXT_ERROR}),
        ("teardown", ONE, {"effect": "teardown", "message": "Assertion failed: unheard of"}),
    ],
)
def test_a_fault_at_each_step_is_found_and_cured(step, profiles, fields, tmp_path, fault):
    fault(edge=EDGE, **fields)
    report = auto(tmp_path, profiles)
    assert (report.status, report.verified, report.baseline.step) == ("fixed", "run", step)
    assert placed(report) == [("output", "tb")]
    assert fields.get("message", "") in report.baseline.message
    assert report.baseline.user_memory == (fields.get("when") == "user-memory")


def test_the_confirmation_runs_shapes_that_the_search_did_not(tmp_path, fault):
    fault(edge=EDGE, effect="scale", by=2)
    report = auto(tmp_path, batches((1, 40, 90)))
    before, after = (
        {run.shapes["x"][0] for run in each.runs} for each in (report.baseline, report.confirmation)
    )
    assert before < after


def test_a_fault_that_needs_one_shape_after_another_is_caught(tmp_path, fault, monkeypatch):
    monkeypatch.setattr(proving, "PROOF_PASSES", 20)
    fault(edge=EDGE, effect="scale", by=2, when="max-then-min")
    result = fusionsplit.check(model(), ONE)
    assert (result.status, result.verdict.shapes["x"]) == ("failing", [1, 4])


def test_a_hang_is_a_verdict(tmp_path, fault):
    fault(edge=EDGE, effect="hang")
    report = auto(tmp_path, timeout=3, build_only=True)
    assert (report.baseline.message, placed(report)) == ("hung: no answer in 3 s", [("output", "tb")])


def test_running_out_of_memory_is_retried_and_never_blamed_on_the_model(tmp_path, fault):
    fault(edge=EDGE, effect="memory", once=str(tmp_path / "once"))
    assert auto(tmp_path, build_only=True).status == "healthy"
    assert (tmp_path / "once").exists()
    fault(edge=EDGE, effect="build", message="CUDA error 2: out of memory")
    with pytest.raises(fusionsplit.Unavailable, match="out of memory"):
        auto(tmp_path, build_only=True)


def test_no_search_is_spent_where_no_barrier_can_help(tmp_path, fault):
    fault(
        edge=EDGE, effect="teardown", message="Assertion failed: !mProfiles.empty() || mIsAllDimensionsStatic"
    )
    report = auto(tmp_path)
    assert (report.status, report.baseline.step, report.builds, report.stages) == (
        "not-fixed",
        "teardown",
        1,
        [],
    )
    assert "runtime" in report.diagnosis["advice"]


def test_one_engine_per_profile_is_offered_when_no_barrier_helps(tmp_path, fault):
    fault(
        edge=["c", "c"],
        cure="split",
        effect="build",
        when="profiles",
        message="should not be an nvm/input/output region",
    )
    report = auto(tmp_path, TWO, build_only=True)
    assert (report.status, report.culprits) == ("not-fixed", ["c"])
    assert [each["name"] for each in report.workarounds] == ["one engine per profile"]


def test_static_profiles_are_offered_when_only_the_opt_shape_runs(tmp_path, fault):
    fault(edge=["c", "c"], cure="split", effect="scale", by=2, when="off-opt")
    report = auto(tmp_path, kinds=["split"])
    assert [each["name"] for each in report.workarounds] == ["static profiles"]


@pytest.mark.parametrize(("gain", "status"), [(1e6, "not-fixed"), (2, "fixed")])
def test_overflow_is_called_overflow_and_other_fp16_faults_are_searched(gain, status, tmp_path, fault):
    fault(edge=EDGE, effect="scale", by=0, when="fp16")
    report = auto(tmp_path, proto=model(gain), settings=fusionsplit.Settings(fp16=True))
    assert report.status == status
    assert ("65504" in report.diagnosis["cause"]) == (status == "not-fixed")


def test_the_users_own_inputs_run_first_against_their_reference(tmp_path, fault):
    x = np.ones((3, 4), np.float32)
    np.savez(tmp_path / "in.npz", x=x, z=x)
    right = fusionsplit.check(model(), ONE, inputs=tmp_path / "in.npz", reference=[{"y": np.tanh(1.5 * x)}])
    assert (right.status, right.verdict.runs[0].label) == ("healthy", "given")
    wrong = {"inputs": tmp_path / "in.npz", "reference": [{"y": x}]}
    assert fusionsplit.check(model(), ONE, **wrong).verdict.step == "compare"
    assert fusionsplit.check(model(), ONE, **wrong, tolerance=0.2).status == "healthy"


def test_a_random_op_is_run_and_said_not_to_be_compared(fault):
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[2, 4] x) => (float[2, 4] y) { r = RandomNormalLike(x)  y = Add(x, r) }""")
    result = fusionsplit.check(proto)
    assert result.status == "healthy"
    assert any("not compared: y depends on a random op" in note for note in result.notes)


@pytest.mark.parametrize("cure", ["output", "split"])
def test_the_runtime_gives_the_originals_outputs_from_built_engines(cure, tmp_path, fault):
    fault(edge=EDGE, effect="scale", by=2, cure=cure)
    assert placed(auto(tmp_path, TWO))[0][0] == cure
    assert fusionsplit.build(tmp_path / "out", output=tmp_path / "engines").status == "healthy"
    assert fusionsplit.read_report(tmp_path / "engines").status == "fixed"
    (tmp_path / "model.onnx").write_bytes(model().SerializeToString())
    result = script(ROOT / "tests/use_runtime.py", tmp_path / "engines", tmp_path / "model.onnx")
    assert result.stdout.splitlines() == ["y right"] * 4 + ["refused"] * 2, result.stderr


def test_build_writes_nothing_for_a_failing_model(tmp_path, fault):
    fault(edge=EDGE, effect="scale", by=2)
    assert fusionsplit.build(model(), ONE, output=tmp_path / "model.engine").status == "failing"
    assert not list(tmp_path.iterdir())


def test_build_says_when_the_release_differs(tmp_path, fault):
    auto(tmp_path, build_only=True)
    path = tmp_path / "out/report.json"
    path.write_text(path.read_text().replace("TensorRT 0.0-stand-in", "TensorRT 8.6.1"))
    result = cli("build", tmp_path / "out", "--build-only", "-o", tmp_path / "model.engine")
    assert "proved on TensorRT 8.6.1" in result.stdout
    assert (tmp_path / "model.engine").exists()


@pytest.mark.parametrize("random_weights", [False, True])
def test_a_reduced_run_failure_reproduces_by_itself(random_weights, tmp_path, fault):
    fault(edge=EDGE, effect="scale", by=2, when="off-opt")
    result = fusionsplit.reduce(model(), ONE, output=tmp_path / "small", random_weights=random_weights)
    assert (result.nodes, result.random_weights) == (EDGE, random_weights)
    assert json.loads((tmp_path / "small/profiles.json").read_text())[0]["ta"] == [[1, 4], [4, 4], [9, 4]]
    assert "FAILED at: compare" in script(tmp_path / "small/reproduce.py").stderr
    onnxruntime.InferenceSession(tmp_path / "small/model.onnx")


def test_a_slow_window_holds_up_neither_the_confirmation_nor_the_latency(tmp_path, fault):
    lines = [f"[n{n}] t{n + 1} = LeakyRelu<alpha={1 - n / 1000}>(t{n})" for n in range(80)]
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        g (float[2, 4] x) => (float[2, 4] t80) {{ t0 = Neg(x) {" ".join(lines)} }}"""
    fault(edge=["n10", "n11"], effect="scale", by=2, slow="n78")
    report = auto(tmp_path, (), onnx.parser.parse_model(text), jobs=4, kinds=["output"], time_limit=55)
    assert (report.status, placed(report), report.whole_builds) == ("fixed", [("output", "t11")], 2)
    assert set(report.latency_ms) == {"before", "after"}


@pytest.mark.parametrize(("gigabytes", "jobs", "room"), [(8, 1, 1), (16, 3, 3), (128, 4, 7)])
def test_default_jobs_leave_each_builder_four_gigabytes(gigabytes, jobs, room, fault, monkeypatch):
    pages = {"SC_PAGE_SIZE": 1 << 30, "SC_PHYS_PAGES": gigabytes}
    monkeypatch.setattr("os.sysconf", pages.get, raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    with open_bench(load(model()), ONE, {}) as bench:  # the stand-in's GPU has 16 GB
        assert (bench.pool.jobs, bench.pool.room) == (jobs, room)


def test_not_fixed_names_the_tensor_whose_unknown_shape_rules_out_splits(tmp_path, fault):
    proto = model()
    proto.graph.node[0].domain = "com.microsoft"
    proto.graph.node[0].op_type = "Gelu"
    del proto.graph.node[0].input[1]
    proto.opset_import.add(domain="com.microsoft", version=1)
    fault(edge=EDGE, effect="scale", by=2, cure="split")
    report = auto(tmp_path, proto=proto, kinds=["split"])
    assert report.status == "not-fixed"
    assert any(note.startswith("The shape of ta is unknown") for note in report.notes)

    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("ta", onnx.TensorProto.FLOAT, ["n", 4]))
    assert placed(auto(tmp_path, proto=proto, kinds=["split"])) == [("split", "b")]
