"""What else would unblock the user, when no barrier does."""

from collections.abc import Iterator
from dataclasses import replace

from fusionsplit.barrier import NONE
from fusionsplit.errors import BadInput, Unavailable
from fusionsplit.graph.cut import Cutter
from fusionsplit.lab.engines import EngineLab
from fusionsplit.lab.subject import Subject
from fusionsplit.profiles import Profile, ShapeRange
from fusionsplit.settings import Settings
from fusionsplit.shapes.syntax import format_flags

FP32 = "FP32"


def in_fp32(settings: Settings) -> Settings:
    return replace(settings, fp16=False, bf16=False, int8=False, fp8=False, calib=None)


def passing_workarounds(lab: EngineLab, fault: range | None) -> Iterator[dict[str, str]]:
    """Each is confirmed as a cure would be. Trying the failing window first spares most whole builds."""
    for name, how, subjects in _alternatives(lab.subject, lab.bench.environment["tensorrt"]):
        lab.announce("workarounds", len(subjects))
        labs = [lab.variant(subject) for subject in subjects]
        try:
            in_window = (
                fault is None or fault == lab.whole or all(each.probe(fault, NONE).passed for each in labs)
            )
            if in_window and all(each.confirm(NONE).passed for each in labs):
                yield {"name": name, "how": how}
        except (BadInput, Unavailable):
            continue  # the config script or the memory does not allow it


def _alternatives(subject: Subject, release: str) -> Iterator[tuple[str, str, list[Subject]]]:
    cutter, settings = subject.cutter, subject.settings

    def with_profiles(profiles: list[Profile]) -> Subject:
        return replace(subject, cutter=Cutter(cutter.proto, profiles, cutter.facts, cutter.roles))

    if len(cutter.profiles) > 1:
        how = "Build each profile as an engine of its own."
        yield "one engine per profile", how, [with_profiles([profile]) for profile in cutter.profiles]
    static = [
        {name: ShapeRange(*[each.opt] * 3) for name, each in profile.items()} for profile in cutter.profiles
    ]
    if static != cutter.profiles:
        how = f"Give each shape that you need a profile of its own, as in: {format_flags(static)}"
        yield "static profiles", how, [with_profiles(static)]
    if settings.optimization_level != 0 and not release.startswith("TensorRT 8.5"):
        lower = replace(subject, settings=replace(settings, optimization_level=0))
        yield "a lower optimisation level", "Build with --builderOptimizationLevel=0.", [lower]
    if in_fp32(settings) != settings:
        yield FP32, "Build without the precision flags.", [replace(subject, settings=in_fp32(settings))]
