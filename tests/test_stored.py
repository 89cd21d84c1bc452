"""What earlier releases wrote still opens. tests/stored has a folder for each format, without the engines."""

import json

import onnx
import pytest
from helpers import ROOT, case_path

import fusionsplit

STORED = sorted((ROOT / "tests/stored").glob("format-*/*"))
pytestmark = pytest.mark.parametrize(
    "folder", STORED, ids=lambda folder: f"{folder.parent.name}/{folder.name}"
)


def test_a_stored_report_is_read_whole(folder):
    stored = json.loads((folder / "report.json").read_bytes())
    assert json.loads(fusionsplit.read_report(folder).to_json()).items() >= stored.items()


def test_a_stored_report_gives_its_stages_again(folder, tmp_path):
    report = fusionsplit.apply(folder, case_path(folder.name), output=tmp_path / "out")
    assert [onnx.load(tmp_path / "out" / stage.model) for stage in report.stages] == [
        onnx.load(path) for path in sorted(folder.glob("*.onnx"))
    ]


@pytest.mark.rtx
def test_a_stored_repair_still_builds(folder):
    assert fusionsplit.check(folder, build_only=True).status == "healthy"
