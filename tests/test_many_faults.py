"""One real fault of TensorRT-RTX in several blocks, as an exported transformer has it."""

import runpy

import pytest
from helpers import ROOT

import fusionsplit

pytestmark = pytest.mark.rtx

transformer = runpy.run_path(str(ROOT / "benchmarks/models.py"))["transformer"]
OPTIONS = {"build_only": True, "settings": fusionsplit.Settings(tf32=False)}


def in_every_block(name, blocks):
    return transformer(blocks, faults=dict.fromkeys(range(blocks), name))


def test_reduce_leaves_one_copy_of_an_error_that_myelin_lists_for_each(tmp_path):
    result = fusionsplit.reduce(*in_every_block("matmul_concat_matmul", 6), output=tmp_path, **OPTIONS)
    assert result.verdict.message.count("FC inner dimension mismatch") == 1
    assert len(result.nodes) <= 30


def test_leaving_out_a_split_rebuilds_only_the_stage_that_changes(tmp_path):
    report = fusionsplit.auto(*in_every_block("gather_slice_matmul", 4), output=tmp_path, **OPTIONS)
    assert ([each["kind"] for each in report.barriers], report.minimal) == (["split"] * 4, True)
    assert [probe.status for probe in report.probes if probe.phase == "minimise"] == ["fail"] * 4
    assert report.whole_builds <= 3 + 4
