"""report.html, opened in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import onnx
import pytest
from helpers import case_path, case_profiles, cli

from fusionsplit.barrier import Barrier
from fusionsplit.graph.scopes import scoped_graphs
from fusionsplit.profiles import ShapeRange
from fusionsplit.report.html import write_html
from fusionsplit.report.html_graph import Pictures
from fusionsplit.report.schema import ProbeRecord, Report, Stage, read_report
from fusionsplit.shapes.syntax import format_flags
from fusionsplit.verdict import Run, Verdict

HOSTILE = "<script>alert(1)</script>[red]`\"'&![a](b)"
#: Runs beside the report, which itself may run nothing, and writes what it sees into its own page.
OBSERVER = """<body><iframe width=1100 height=900 src=report.html></iframe><script>onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const inside = (a, b) => a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const area = element => element.getBoundingClientRect(), boxes = all('.box rect');
  const cut = page.querySelector('.cut path');
  document.body.textContent = JSON.stringify({
    text: Object.fromEntries(all('header, section').map(each => [each.id || 'header', each.innerText])),
    rows: all('#shapes tbody tr').map(row => [...row.cells].map(cell => cell.innerText.trim())),
    boxes: all('.box').map(box => [box.classList[1] || '', box.querySelector('title').textContent]),
    aboveCut: cut && boxes.filter(box => area(box).top < area(cut).top)
                          .map(box => box.previousSibling.textContent),
    links: all('section a').map(link => link.getAttribute('href')),
    active: all('script, img, link, iframe').length,
    overlaps: boxes.filter(a => boxes.some(b => a != b && meet(area(a), area(b)))).length,
    clipped: all('.box .name').filter(name => !inside(area(name), area(name.parentNode.children[1]))).length
           + boxes.filter(box => !inside(area(box), area(box.ownerSVGElement))).length,
    tooWide: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
}</script>"""


@pytest.fixture
def browse(tmp_path):
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not browser:
        pytest.skip("needs chromium on PATH")

    def browse(report, proto):
        for stage in report.stages:
            onnx.save(proto, tmp_path / stage.model)
        write_html(report, proto, tmp_path)
        (tmp_path / "observer.html").write_text(OBSERVER, encoding="utf-8")
        command = [
            browser,
            *("--headless", "--disable-gpu", "--no-first-run", "--allow-file-access-from-files"),
            *(
                "--disable-background-networking",
                "--disable-component-update",
                "--disable-sync",
                "--disable-quic",
            ),
            *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
            f"--user-data-dir={tmp_path / 'browser'}",
            "--dump-dom",
            (tmp_path / "observer.html").as_uri(),
        ]
        dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
        seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
        assert [seen[fault] for fault in ("active", "overlaps", "clipped", "tooWide")] == [0, 0, 0, False]
        return seen

    return browse


def failing(name, **fields):
    baseline = Verdict("fail", "build", "CHECK(false) failed.")
    return Report("not-fixed", f"{name}.onnx", "0" * 64, case_profiles(name), baseline=baseline, **fields)


def test_a_one_barrier_repair_shows_names_as_text(browse):
    proto = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { t = Relu(x) y = Add(t, x) }'
    )
    relu, add = proto.graph.node
    relu.name = relu.output[0] = add.input[0] = HOSTILE
    profiles = [{"x": ShapeRange((1,), (2,), (4,))}]
    runs = [Run(0, "opt", {"x": [2]}, True, 1e-7), Run(0, "interior", {"x": [3]}, False, 0.14)]
    report = Report(
        "fixed",
        "m.onnx",
        "0" * 64,
        profiles,
        verified="run",
        inputs=["x"],
        outputs=["y"],
        barriers=[{"kind": "plugin", "tensor": HOSTILE, "node": HOSTILE}],
        stages=[Stage("model.onnx", profiles)],
        baseline=Verdict("fail", "compare", HOSTILE, tensor=HOSTILE, runs=runs),
        confirmation=Verdict("pass", runs=[replace(run, passed=True, error=0.0) for run in runs]),
        probes=[ProbeRecord("cure", HOSTILE, 2, "fail", "build", HOSTILE, 0.1, "logs/1 #.log")],
    )
    seen = browse(report, proto)
    assert all(HOSTILE in seen["text"][section] for section in ("failure", "barriers", "probes"))
    assert ["focus", HOSTILE] in seen["boxes"] and ["barrier", HOSTILE] in seen["boxes"]
    assert ["0", "interior", "x:3", "fail error 0.14", "pass error 0"] in seen["rows"]
    assert ["0", "max", "x:4", "not run", "not run"] in seen["rows"]
    assert seen["links"] == ["logs/1%20%23.log"]
    assert "trtexec" in seen["text"]["deploy"]


def test_a_split_that_was_only_built(browse):
    last = "/layers.1/rnn/LSTM_4"
    profiles = case_profiles("lstm_resize")
    report = replace(
        failing("lstm_resize", barriers=[{"kind": "split", "after": last}], shapes_guessed=True),
        status="fixed",
        verified="build",
        confirmation=Verdict("pass"),
        stages=[Stage("stage0.onnx", profiles), Stage("stage1.onnx", profiles)],
    )
    seen = browse(report, proto := onnx.load(case_path("lstm_resize")))
    names = [node.name for node in proto.graph.node]
    shown = [name for _, name in seen["boxes"] if name in names]
    first_stage = [name for name in shown if names.index(name) <= names.index(last)]
    assert [name for name in seen["aboveCut"] if name in names] == first_stage != shown
    assert "Only the build" in seen["text"]["header"] and "guessed" in seen["text"]["header"]
    assert {tuple(row[3:]) for row in seen["rows"]} == {("build fails", "built, not run")}


def test_a_deep_model_that_was_not_fixed(browse):
    culprit = "/layers.17/branch/layers.8/twolinear/MatMul_18"
    report = failing(
        "deep_one_fault",
        culprits=[culprit],
        diagnosis={"cause": "A check failed.", "advice": "Run `this`."},
        workarounds=[{"name": "static profiles", "how": "Use --optShapes alone."}],
    )
    seen = browse(report, onnx.load(case_path("deep_one_fault")))
    assert ["culprit", culprit] in seen["boxes"] and 3 < len(seen["boxes"]) < 20
    assert "Run this." in seen["text"]["failure"]
    assert "static profiles" in seen["text"]["workarounds"]
    assert "deploy" not in seen["text"]


@pytest.mark.parametrize("name", ["loop_loop", "reshape_if_ssa", "tile_gram_reduce"])
def test_every_place_in_a_model_can_be_drawn(name):
    pictures = Pictures(proto := onnx.load(case_path(name)))
    barriers = [Barrier("split", after=node.name) for node in proto.graph.node[:-1]]
    for scoped in scoped_graphs(proto.graph):
        for label, node in zip(scoped.labels, scoped.graph.node, strict=True):
            barriers += [Barrier(kind, node.output[0], scope=scoped.scope) for kind in ("plugin", "output")]
            barriers += [
                Barrier("plugin", name, scope=scoped.scope, before=label) for name in node.input if name
            ]
    for barrier in barriers:
        assert ('"cut"' if barrier.kind == "split" else '"box barrier"') in pictures.of_barrier(barrier), (
            barrier
        )


@pytest.mark.rtx
def test_the_report_of_a_real_repair(browse, tmp_path):
    name, folder = "matmul_concat_matmul", tmp_path / "patched"
    flags = format_flags(case_profiles(name)).split()
    assert cli("auto", case_path(name), *flags, "--build-only", "-o", folder).returncode == 0
    seen = browse(read_report(folder), onnx.load(case_path(name)))
    assert "FC inner dimension mismatch" in seen["text"]["failure"]
    assert seen["links"] and all((folder / link).is_file() for link in seen["links"])
    assert (folder / "report.html").is_file()
