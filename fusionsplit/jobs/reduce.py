"""The smallest model that still fails in the same way, ready for a bug report."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from fusionsplit.barrier import NONE
from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.files import check_output_folder, publish_folder
from fusionsplit.graph.cut import Cutter, Piece
from fusionsplit.graph.model import Model, load, source_files, write_models
from fusionsplit.graph.randomise import with_random_weights
from fusionsplit.jobs.expect import expectation, require_expected
from fusionsplit.lab.bench import open_bench
from fusionsplit.lab.engines import EngineLab
from fusionsplit.lab.options import Options, check_options
from fusionsplit.lab.subject import Subject
from fusionsplit.placement.arguments import Profiles, StrPath
from fusionsplit.probe.reference import Given, shapes_of
from fusionsplit.probe.samples import sample_from_json
from fusionsplit.report.schema import Reduction
from fusionsplit.search.locate import lookahead, narrow
from fusionsplit.search.problem import same_failure
from fusionsplit.search.scan import Scan
from fusionsplit.search.shrink import shrink
from fusionsplit.verdict import Verdict

if TYPE_CHECKING:
    from typing_extensions import Unpack

SCRIPT = Path(__file__).with_name("reproduce.py")


def reduce(
    model: StrPath | onnx.ModelProto,
    profiles: Profiles = (),
    *,
    output: StrPath,
    expect: str | None = None,
    random_weights: bool = False,
    **options: "Unpack[Options]",
) -> Reduction:
    """Write model.onnx, profiles.json, reproduce.py and failure.json to the folder `output`."""
    check_options(options)
    pattern, folder, source = expectation(expect), Path(output), load(model)
    check_output_folder(folder, source_files(source))
    with open_bench(source, profiles, options, output=folder) as bench:
        lab = EngineLab(bench)
        lab.announce("baseline", 1)
        lab.beside_baseline(lambda: _look_ahead(lab))
        baseline = lab.confirm(NONE)
        require_expected(baseline, pattern)
        if baseline.passed:
            raise Unavailable("No failure was reproduced: the model passes, so there is nothing to reduce.")
        lab.expect_search()
        piece, verdict = _smallest(lab, narrow(lab, lab.whole, NONE, baseline), baseline)

        (draft := bench.scratch / "reduced").mkdir()
        write_models({"model.onnx": piece.proto}, source.folder, draft)
        small = _alone(lab, load(draft / "model.onnx"), piece, verdict, real_inputs=True)
        randomised = random_weights and _try_random_weights(lab, small, piece, verdict, draft)
        if random_weights and not randomised:
            bench.note(
                "The failure is gone with random weights, so the reduced model holds YOUR OWN weights."
            )
        small = randomised or small
        verdict = small.confirm(NONE)
        if not same_failure(verdict, baseline):
            raise Unavailable(
                "The reduced model does not fail the same way in a fresh process; nothing was written."
            )
        _write_report(small, verdict, draft)
        bench.pool.close()
        publish_folder(draft, folder)
        builds = sum(record.builds for record in bench.ledger.records)
        total = len(source.proto.graph.node)
        return Reduction(
            folder, piece.labels, total, verdict, bool(randomised), bench.environment, builds, bench.notes
        )


def _look_ahead(lab: EngineLab) -> None:
    """Whichever failure the baseline turns out to show, these verdicts will be asked for."""
    for window in Scan(lab.likeness()).next_windows():
        lab.announce("scan", 1)
        if (verdict := lab.probe(window, NONE)).failed:
            _smallest(lab, narrow(lab, window, NONE, verdict), verdict)


def _smallest(lab: EngineLab, window: range, failure: Verdict) -> tuple[Piece, Verdict]:
    cutter = lab.subject.cutter

    def probe(positions: Sequence[int]) -> Verdict:
        piece = cutter.extract(positions)
        return lab.probe_piece(piece, f"{len(piece.nodes)} nodes") if piece else Verdict("pass")

    lab.announce("shrink", len(window))
    positions = shrink(lambda each: same_failure(probe(each), failure), window, lookahead(lab))
    piece = cutter.pieces(window)[0] if positions == window else cutter.extract(positions)
    if piece is None:
        raise BadInput("The model computes nothing that could be built alone.")
    return piece, lab.probe(window, NONE) if positions == window else probe(positions)


def _alone(lab: EngineLab, model: Model, piece: Piece, verdict: Verdict, real_inputs: bool) -> EngineLab:
    """A lab for the reduced model, given the shapes, and perhaps the values, at which it failed."""
    given = Given(tolerance=lab.subject.given.tolerance)
    sample = sample_from_json(verdict.history[-1]) if verdict.history else None
    if sample and (inputs := lab.reference.inputs(sample, piece.inputs)):
        shapes = shapes_of(inputs, piece.shape_inputs)
        given = replace(given, inputs=[inputs]) if real_inputs else replace(given, shapes=[shapes])
    return lab.variant(Subject(model, Cutter(model.proto, piece.profiles), lab.subject.settings, given))


def _try_random_weights(
    lab: EngineLab, small: EngineLab, piece: Piece, verdict: Verdict, draft: Path
) -> EngineLab | None:
    (folder := lab.bench.scratch / "random").mkdir()
    subject = small.subject
    proto = with_random_weights(subject.model, subject.cutter.roles.feeds_shape)
    write_models({"model.onnx": proto}, subject.model.folder, folder)
    # The real inputs were computed by the real weights, so they go too.
    randomised = _alone(lab, load(folder / "model.onnx"), piece, verdict, real_inputs=False)
    if not same_failure(randomised.confirm(NONE), verdict):
        return None
    shutil.rmtree(draft)
    shutil.copytree(folder, draft)
    return randomised


def _write_report(lab: EngineLab, verdict: Verdict, draft: Path) -> None:
    subject = lab.subject
    settings = asdict(subject.settings)
    for name in ("calib", "config_script"):
        settings[name] = (
            settings[name]
            and Path(shutil.copy(settings[name], draft / f"{name}{Path(settings[name]).suffix}")).name
        )
    failure: dict[str, Any] = {
        "environment": {**lab.bench.environment, "onnxruntime": lab.bench.tracer.version},
        "settings": settings,
        "step": verdict.step,
        "message": verdict.message,
        "profile": verdict.profile,
    }
    if verdict.history:
        sample = sample_from_json(verdict.history[-1])
        inputs = lab.reference.inputs(sample, list(subject.cutter.facts.inputs)) or {}
        expected = (
            lab.reference.inputs(sample, [value.name for value in subject.model.proto.graph.output]) or {}
        )
        # By position, since a tensor's name is no safe name for a file inside an archive.
        failure.update(inputs=list(inputs), outputs=list(expected), tolerance=lab.reference.tolerance)
        np.savez(draft / "data.npz", *inputs.values(), *expected.values())
    (draft / "failure.json").write_text(json.dumps(failure, indent=1) + "\n", encoding="utf-8")
    (draft / "profiles.json").write_text(json.dumps(subject.cutter.profiles) + "\n", encoding="utf-8")
    shutil.copyfile(SCRIPT, draft / SCRIPT.name)
