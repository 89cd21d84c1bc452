"""A verdict on a model or a patched folder, with no search and nothing written."""

from typing import TYPE_CHECKING

import onnx

from fusionsplit.diagnose import diagnose
from fusionsplit.jobs.expect import expectation, require_expected
from fusionsplit.jobs.results import HEALTHY, advice, new_report
from fusionsplit.jobs.target import open_target, proved
from fusionsplit.lab.base import Proof
from fusionsplit.lab.engines import EngineLab
from fusionsplit.lab.options import Options, check_options
from fusionsplit.placement.arguments import Profiles, StrPath
from fusionsplit.report.schema import Check

if TYPE_CHECKING:
    from typing_extensions import Unpack


def check(
    model: StrPath | onnx.ModelProto,
    profiles: Profiles = (),
    *,
    expect: str | None = None,
    **options: "Unpack[Options]",
) -> Check:
    """Put a model, or the folder that `auto`, `split` or `apply` wrote, through every step."""
    check_options(options)
    pattern = expectation(expect)
    with proved(open_target(model), profiles, options) as (lab, proof):
        require_expected(proof.verdict, pattern)
        return checked(lab, proof)


def checked(lab: EngineLab, proof: Proof) -> Check:
    verdict = proof.verdict
    report = new_report(lab, "unverified", proof if verdict.passed else None)
    return Check(
        status="healthy" if verdict.passed else "failing",
        verified=report.verified,
        profiles=report.profiles,
        shapes_guessed=report.shapes_guessed,
        environment=report.environment,
        verdict=verdict,
        passing_runs=report.passing_runs,
        diagnosis=HEALTHY if verdict.passed else advice(diagnose(verdict.message, verdict.step)),
        notes=report.notes,
    )
