import json

import pytest
from helpers import CASES, ROOT, case_path, case_profiles, cli

from fusionsplit.diagnose import HEALTHY_ADVICE, OVERFLOW, diagnose, explain, named_nodes, signature
from fusionsplit.known_failures import TABLE, UNTELLING
from fusionsplit.shapes.syntax import format_flags

NO_KERNEL = "[E] Error[10]: Could not find any implementation for node"
SKIPPED = "[W] [TRT] Skipping tactic 3 due to insufficient memory on requested size of 8589934592 detected"
#: As TensorRT-RTX 1.7 logs them.
ASSERTION = """MyelinCheckException: tensor.cpp:864: CHECK_EQ(dim_count(), stride_order().size()) failed.
  LHS: {}
  RHS: 3"""
DECONVOLUTION = (
    "ITensor::getDimensions: Error Code 4: API Usage Error ({}: IDeconvolutionLayer number of channels in "
    "`input` tensor must not be dynamic. In computeOutputExtents at /_src/optimizer/common/nodes/"
    "deconvolutionNode.cpp:119)"
)


@pytest.mark.parametrize(
    "text, helps, advice",
    [
        ("Assertion (hostMem - hostMemBase) <= totalSharedPerRunnerHost failed", "confirmed", "per profile"),
        ("[E:onnxruntime] TensorRT EP execution context enqueue failed.", "maybe", "static profiles"),
        ("[E] Error Code 3: API Usage Error (in setDeviceMemory)", "maybe", "calling code"),
        ("Assertion failed: !mProfiles.empty() || mIsAllDimensionsStatic", "no", "then the engine, then"),
        ("Assertion failed: x should not be an nvm/input/output region", "maybe", "one engine per profile"),
        ("[E] [TRT] Failed to parse ONNX model from file: m.onnx", "no", "copy it again"),
    ],
)
def test_the_reports_that_the_project_starts_from(text, helps, advice):
    diagnosis = diagnose(text)
    assert diagnosis.barrier_helps == helps
    assert advice in diagnosis.advice


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.texts[0])
def test_every_text_selects_its_row_and_is_in_the_docs(row):
    docs = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    (entry,) = [each for each in docs.split("\n### ") if each.startswith(row.diagnosis.name + "\n")]
    entry = " ".join(entry.split())
    assert row.diagnosis.cause in entry and row.diagnosis.advice in entry
    for text in row.texts:
        assert diagnose(f"[E] {text.replace('*', ' x ')}") is row.diagnosis
        assert all(part.strip() in entry for part in text.split("*"))


def test_overflow_and_the_healthy_advice_are_in_the_docs():
    docs = " ".join((ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8").split())
    assert OVERFLOW.advice in docs and HEALTHY_ADVICE in docs


@pytest.mark.parametrize(
    "lines, step, name",
    [
        ([f"{NO_KERNEL} {{ForeignNode[a...b]}}."], "build", "No kernel for a Myelin region"),
        ([f"{NO_KERNEL} Conv_1 + PWN(Sigmoid_2, Mul_3)."], "build", "No kernel for fused layers"),
        ([f"{NO_KERNEL} Conv_1."], "build", "No kernel for one layer"),
        ([SKIPPED, f"{NO_KERNEL} {{ForeignNode[a...b]}}."], None, "Out of memory"),
        (
            [SKIPPED, *["[I] ..."] * 50, f"{NO_KERNEL} {{ForeignNode[a...b]}}."],
            None,
            "No kernel for a Myelin region",
        ),
        (["CUDA error 209"], None, None),
        (
            ["Myelin (No Myelin Error exists)", "desired_so.size()", "engine != nullptr"],
            None,
            "Myelin assertion",
        ),
        (["Assertion engine != nullptr failed"], "build", UNTELLING.name),
        (["CUDA error 700", "Error 700 destroying stream"], None, "Failure at run time"),
        (["shape does exceed min ~ max range", "enqueue failed"], None, "A shape outside the profile"),
        (["No importer registered for op: A", "Successfully created plugin: A"], None, None),
        ([DECONVOLUTION.format("d")], "parse", "Parse failure"),
        (["output 'y' is off by 14%"], "compare", "Silent mismatch"),
        (["crashed: signal 11 (SIGSEGV)"], "build", "Crash"),
        (["hung: no answer in 60 s"], "build", "Hang"),
    ],
)
def test_the_right_row_wins(lines, step, name):
    assert getattr(diagnose("\n".join(lines), step), "name", None) == name


def test_a_row_rules_barriers_out_only_at_its_own_step():
    assert diagnose("reshape would change volume", "build").barrier_helps == "no"
    assert diagnose("reshape would change volume", "run").barrier_helps == "maybe"


def test_no_failure_that_a_barrier_cured_is_called_hopeless():
    for case in CASES.values():
        if case.get("barriers_needed"):
            assert getattr(diagnose(case["error"], case["step"]), "barrier_helps", None) != "no"


LISTED = "IBuilder::buildSerializedNetwork: Error Code 1: Myelin ({})"
FC = "[utils.cpp:1026: add_run_time_check] FC inner dimension mismatch at runtime"
IN_COMPILE = " In compileGraph at /_src/optimizer/myelin/codeGenerator.cpp:2012"
#: Each row is one failure, as several models show it.
FAILURES = [
    (
        LISTED.format(FC + IN_COMPILE),
        LISTED.format(f"{FC}; {FC}{IN_COMPILE}"),
        LISTED.format(f"{FC}; {FC}; {FC}; [u"),
    ),
    (LISTED.format(f"[a.cpp:1: f] another error; {FC}"), LISTED.format("[a.cpp:1: f] another error")),
    tuple(
        LISTED.format(f"[shape.cpp:175: ~f] \nError during shape inference of\n{name} = if(") for name in "ab"
    ),
    (LISTED.format("[shape.cpp:175: ~f] \nAnother error on a line of its own"),),
    (ASSERTION.format(4), "engine != nullptr\n" + ASSERTION.format(5)),
    (DECONVOLUTION.format("/layers.5/deconv/ConvTranspose_19"), DECONVOLUTION.format("up")),
    ("ssa.cpp:698: CHECK(false) failed. __mye584", "ssa.cpp:698: CHECK(false) failed. __mye7_proxy"),
    ("ssa.cpp:90: CHECK(false) failed.", "[E] C:\\src\\ssa.cpp:90: CHECK(false) failed."),
    (
        f"{NO_KERNEL} {{ForeignNode[a...b]}}.",
        f"{NO_KERNEL} {{ForeignNode[(Unnamed Layer* 3) [Shuffle]...c]}}.",
    ),
    (f"{NO_KERNEL} conv.", f"{NO_KERNEL} /a/Conv."),
    ("CUDA error 700 at 0x7f00", "CUDA error 717"),
    ("crashed: signal 11", "crashed: signal 11"),
    ("crashed: signal 6", "crashed: signal 6"),
    ("hung: no answer in 60 s", "hung: no answer in 212.5 s"),
    ("[01/02/2024-10:00:00] [E] odd size [1,2] for tensor a", "odd size [4, 5, 6] for tensor b"),
]


def test_signatures_tell_failures_apart_and_ignore_the_model():
    signatures = [{signature(message) for message in messages} for messages in FAILURES]
    assert all(len(each) == 1 for each in signatures), signatures
    assert len(set.union(*signatures)) == len(FAILURES)


def test_named_nodes_are_whole_names_in_the_order_of_the_message():
    message = "10: {ForeignNode[/b/Add_1.../a[0]/Mul]} reads /c/Conv_output_0 (line 7)."
    labels = ["/a[0]/Mul", "/b/Add", "/b/Add_1", "/c/Conv", "Mul", "7", "Node"]
    assert named_nodes(message, labels) == ["/b/Add_1", "/a[0]/Mul", "/c/Conv"]


def test_a_log_is_read_no_further_than_its_error():
    lines = iter(["[I] start", "MAGIC_TAG", "rest"])
    assert explain(lines).line_number == 2
    assert list(lines) == ["rest"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_explain_reads_a_log_as_it_was_saved(tmp_path, encoding):
    log = "[I] caf\u00e9\n\x1b[31m[E] missing offset \x1b[1min id2offset [red]\x1b[0m\n"
    (tmp_path / "log").write_text(log, encoding=encoding, newline="\r\n")
    result = cli("explain", tmp_path / "log")
    assert result.returncode == 0
    assert "Line 2: [E] missing offset in id2offset [red]\n" in result.stdout
    assert "Can a barrier help: likely" in result.stdout


def test_explain_reads_stdin_and_admits_what_it_does_not_know():
    assert "Teardown order" in cli("explain", "-", input="Error 709 destroying stream").stdout
    result = cli("explain", "-", input="all is well")
    assert (result.returncode, result.stderr) == (1, "")
    assert "No known error" in result.stdout
    assert cli("explain", "missing.log").returncode == 2


@pytest.mark.rtx
def test_a_real_failure_has_one_signature_in_a_small_model_and_a_deep_one():
    def signature_of(name):
        flags = format_flags(case_profiles(name)).split()
        result = cli("check", case_path(name), *flags, "--build-only", "--json")
        return signature(json.loads(result.stdout)["verdict"]["message"])

    small, deep, other = map(signature_of, ["matmul_concat_matmul", "deep_one_fault", "tile_gram_reduce"])
    assert small == deep != other
