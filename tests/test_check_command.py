"""`--check`: the user's own program as the oracle."""

import json
import sys
import textwrap

import onnx
import pytest
from helpers import ROOT, auto, case_path, script

import fusionsplit

CHAIN = (
    "(float[2] x) => (float[2] y) { t0 = Neg(x) "
    + " ".join(f"t{n + 1} = Neg(t{n})" for n in range(30))
    + " y = Neg(t30) }"
)
PRELUDE = """
import json, os, pathlib, sys
path = pathlib.Path(sys.argv[-1])
candidate = json.loads(pathlib.Path(os.environ["FUSIONSPLIT_CANDIDATE"]).read_text())
data = pathlib.Path(candidate["stages"][0]["model"]).read_bytes()
marked = lambda name: (b"\\n%c%s\\x12" % (len(name), name) in data.rpartition(b"\\n\\x01y\\x12")[2])
calls = pathlib.Path(__file__).with_name("calls")
calls.open("a").write(path.name + "\\n")
count = len(calls.read_text().split())
"""


def search(tmp_path, body, **options):
    """`marked(name)` tells the program whether a tensor is an extra output."""
    (tmp_path / "my check.py").write_text(PRELUDE + textwrap.dedent(body))
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {CHAIN}')
    check = f'"{sys.executable}" "{tmp_path / "my check.py"}"'
    return fusionsplit.auto(model, output=tmp_path / "out", check=check, **{"kinds": ["output"], **options})


def tensors(report):
    return [each["tensor"] for each in report.barriers]


def test_the_baseline_is_checked_twice_and_a_cure_three_times_under_new_names(tmp_path):
    report = search(tmp_path, "sys.exit(not (marked(b't7') and marked(b't22')))")
    assert (report.status, report.verified, sorted(tensors(report))) == ("fixed", "command", ["t22", "t7"])
    phases = [probe.phase for probe in report.probes]
    assert (phases.count("baseline"), phases.count("confirm")) == (2, 3)
    names = (tmp_path / "calls").read_text().split()
    assert len(set(names)) == len(names) == report.builds
    assert any("did not compare the numbers" in note for note in report.notes)
    assert not list((tmp_path / "out").glob("candidate*"))


def test_a_budget_keeps_the_best_confirmed_result(tmp_path):
    body = "sys.exit(not (marked(b't7') and marked(b't22')))"
    needed = search(tmp_path, body).builds
    report = search(tmp_path, body, max_builds=needed - 1)
    assert (report.status, report.minimal) == ("fixed", False)


def test_a_skip_is_no_pass_and_expect_tells_failures_apart(tmp_path):
    body = """
        if marked(b"t3"): sys.exit(125)
        if marked(b"t25"): sys.exit("another problem")
        if not marked(b"t12"): sys.exit("the Myelin fault")
    """
    assert tensors(search(tmp_path, body, expect="Myelin")) == ["t12"]


def test_contradictions_bring_more_checks_and_are_reported(tmp_path):
    report = search(tmp_path, "sys.exit(not marked(b't12') and count % 2)")
    assert (tensors(report), report.passing_runs > 20) == (["t12"], True)
    assert any("flaky" in note for note in report.notes)


def test_splits_come_only_when_asked_for(tmp_path):
    body = "sys.exit(not (path.suffix == '.json' and len(candidate['stages']) > 1))"
    report = search(tmp_path, body, kinds=[])
    assert (report.status, any("never passed" in note for note in report.notes)) == ("not-fixed", True)
    assert len(search(tmp_path, body, kinds=["split"]).stages) == 2


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("sys.exit(127)", "cannot run"),
        ("sys.exit(125)", "could not be tried"),
        ("sys.exit(2 if b'fusionsplit barrier' in data else 1)", "rejects every barrier"),
    ],
)
def test_a_command_at_fault_is_never_blamed_on_the_model(body, words, tmp_path):
    with pytest.raises(fusionsplit.Unavailable, match=words):
        search(tmp_path, body)
    assert not (tmp_path / "out").exists()


def test_a_command_that_does_not_exist(tmp_path):
    result, _ = auto("conv1d_bias_sub", tmp_path, "--check", "no-such-builder --fast")
    assert (result.returncode, "no-such-builder" in result.stderr) == (3, True)


def test_the_provider_sample_refuses_an_onnxruntime_without_tensorrt():
    import onnxruntime

    if "TensorrtExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime has the provider")
    assert script(ROOT / "samples/06_check/provider_check.py", case_path("head_dot")).returncode == 126


@pytest.mark.rtx
def test_the_sample_builder_repairs_a_real_failure(tmp_path):
    builder = ROOT / "samples/06_check/build_check.py"
    assert "import fusionsplit" not in builder.read_text()
    check = f'"{sys.executable}" "{builder}"'
    result, report = auto(
        "conv1d_bias_sub", tmp_path, "--check", check, "--expect", "nbdims_bias", "--kind=output"
    )
    assert (result.returncode, report["verified"]) == (0, "command"), json.dumps(report)
    assert [each["tensor"] for each in report["barriers"]] == ["/layers.5/conv/Conv_18_output_0"]
