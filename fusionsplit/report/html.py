"""report.html: one file, with no scripts and nothing to fetch."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import onnx
from markdown_it import MarkdownIt

from fusionsplit.barrier import Barrier
from fusionsplit.flags import format_settings
from fusionsplit.graph.fingerprint import named_barrier
from fusionsplit.graph.scopes import qualified
from fusionsplit.known_failures import HEALTHY_ADVICE
from fusionsplit.report.deploy import deploy_markdown
from fusionsplit.report.html_graph import Pictures
from fusionsplit.report.schema import ProbeRecord, Report
from fusionsplit.shapes.syntax import BOUNDS, format_flags, format_shapes
from fusionsplit.verdict import Run, Verdict

FILE_NAME = "report.html"
#: Longer lists of probes start folded.
OPEN_PROBES = 30

_TONES = {"healthy": "good", "fixed": "good", "pass": "good", "not-fixed": "bad", "fail": "bad"}
_SCOPE_OF_PROOF = {
    "build": "Only the build was verified. Nothing was run, so the numbers may still be wrong.",
    "command": "Verified by your own command. fusionsplit did not compare the numbers.",
}
_ENVIRONMENT = {
    "tensorrt": "TensorRT",
    "gpu": "GPU",
    "driver": "Driver",
    "python": "Python",
    "system": "System",
}


class Markup(str):
    """Finished HTML. Any other text that goes into a tag is escaped."""


def _join(parts: Iterable[object]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else escape(str(part)) for part in parts))


def _tag(name: str, *content: object, **attributes: str) -> Markup:
    pairs = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{pairs}>{_join(content)}</{name}>")


def write_html(report: Report, proto: onnx.ModelProto, folder: Path) -> None:
    """`proto` is the original model; `folder` already holds the stages."""
    pictures = Pictures(proto) if report.barriers or report.culprits else None
    sections = {
        "Failure": _failure(report),
        "Barriers": _barriers(report, pictures) if pictures else [],
        "Culprits": _culprits(report, pictures) if pictures else [],
        "Workarounds": _workarounds(report),
        "Shapes": _shapes(report),
        "Notes": _notes(report),
        "Cost": _cost(report),
        "Probes": _probes(report.probes),
        "Deploy": _deploy(report, folder),
        "Set-up": _set_up(report),
    }
    sections = {title: parts for title, parts in sections.items() if parts}
    body = _tag(
        "body",
        _header(report),
        _tag("nav", *(_tag("a", title, href=f"#{title.lower()}") for title in sections)),
        *(_tag("section", _tag("h2", title), *parts, id=title.lower()) for title, parts in sections.items()),
    )
    css = resources.files(__package__).joinpath("html.css").read_text(encoding="utf-8")
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
{_tag("title", f"{_model_name(report)}: {report.status}")}
<style>{css}</style></head>
{body}</html>
"""
    (folder / FILE_NAME).write_text(page, encoding="utf-8", errors="replace")


def _model_name(report: Report) -> str:
    return Path(report.model).name


def _badge(text: str, status: str) -> Markup:
    return _tag("span", text, class_=f"badge {_TONES.get(status, 'warn')}")


def _prose(text: str) -> Markup:
    """Our own advice marks commands with backticks."""
    return _join(_tag("code", part) if n % 2 else part for n, part in enumerate(re.split(r"`([^`]+)`", text)))


def _terms(terms: Mapping[str, object]) -> Markup:
    return _tag("dl", *(_join([_tag("dt", term), _tag("dd", text)]) for term, text in terms.items() if text))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    head = _tag("thead", _tag("tr", *(_tag("th", heading) for heading in headings)))
    body = _tag("tbody", *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows))
    return _tag("div", _tag("table", head, body), class_="scroll")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _header(report: Report) -> Markup:
    barriers = _count(len(report.barriers), "barrier")
    outcome = {
        "healthy": "The model passed as it is; nothing was inserted.",
        "fixed": f"The model fails as it is, and passes with {barriers}.",
        "not-fixed": "The model fails, and no barrier was found that cures it.",
        "unverified": f"{barriers} placed, but not yet tried. Run `fusionsplit check` on this folder.",
    }[report.status]
    where = ", ".join(
        str(report.environment[key]) for key in ("tensorrt", "gpu") if report.environment.get(key)
    )
    limits = [_SCOPE_OF_PROOF.get(report.verified or "") if report.status != "not-fixed" else None]
    if report.shapes_guessed:
        limits.append("The shapes were guessed. The result may differ at your real ones.")
    return _tag(
        "header",
        _tag("div", "fusionsplit report", f" \u00b7 {where}" if where else "", class_="dim"),
        _tag("h1", _model_name(report), " ", _badge(report.status, report.status)),
        _tag("p", _prose(outcome)),
        *(_tag("p", limit, class_="warn") for limit in limits if limit),
    )


def _failure(report: Report) -> list[Markup]:
    verdict = report.baseline
    if not verdict or not verdict.failed:
        return []
    place = [
        f" on profile {verdict.profile}" if verdict.profile is not None else "",
        _join([" at ", _tag("code", format_shapes(verdict.shapes))]) if verdict.shapes else "",
        _join([", in ", _tag("code", verdict.tensor)]) if verdict.tensor else "",
    ]
    diagnosis = report.diagnosis or {}
    advice = "" if report.status == "fixed" else diagnosis.get("advice", "")
    return [
        _tag("p", "The original model fails at the ", _tag("b", verdict.step), " step", *place, "."),
        _tag("pre", verdict.message, class_="error"),
        _terms({"Cause": _prose(diagnosis.get("cause", "")), "Advice": _prose(advice)}),
    ]


def _barriers(report: Report, pictures: Pictures) -> list[Markup]:
    parts = []
    for number, barrier in enumerate(map(named_barrier, report.barriers), 1):
        title, effect = _describe(barrier)
        parts += [_tag("h3", f"{number}. ", title), _tag("p", effect, class_="dim")]
        parts.append(Markup(pictures.of_barrier(barrier)))
    if parts and report.minimal is not None:
        needed = "No single barrier can be removed."
        parts.append(
            _tag("p", needed if report.minimal else "The budget ran out before each was shown to be needed.")
        )
    return parts


def _describe(barrier: Barrier) -> tuple[Markup, str]:
    if barrier.kind == "split":
        effect = (
            "The model becomes consecutive engines. Tensors that cross the line pass from one to the next."
        )
        return _join(["Split after ", _tag("code", barrier.after)]), effect
    tensor = _tag("code", qualified(barrier.scope, barrier.tensor))
    if barrier.kind == "output":
        return _join(["Extra output ", tensor]), "The tensor is also a graph output: bind one more buffer."
    reader = [" before ", _tag("code", barrier.before)] if barrier.before else []
    return _join(["Plugin on ", tensor, *reader]), "An identity plugin copies the tensor: load one library."


def _culprits(report: Report, pictures: Pictures) -> list[Markup]:
    if not report.culprits:
        return []
    names = [part for label in report.culprits[:30] for part in (", ", _tag("code", label))][1:]
    more = f" and {len(report.culprits) - 30:,} more." if len(report.culprits) > 30 else "."
    return [
        _tag("p", "The failure shows in these nodes by themselves: ", *names, more),
        Markup(pictures.of_nodes(report.culprits)),
    ]


def _workarounds(report: Report) -> list[Markup]:
    if not report.workarounds:
        return []
    terms = _terms({each["name"]: _prose(each["how"]) for each in report.workarounds})
    return [_tag("p", "These passed with no barrier."), terms]


def _shapes(report: Report) -> list[Markup]:
    if not any(report.profiles):
        return []
    verdicts = {"Before": report.baseline, "After": report.confirmation}
    if report.status == "healthy":
        verdicts = {"Result": report.confirmation or report.baseline}
    columns = {name: verdict for name, verdict in verdicts.items() if verdict}
    labels: dict[tuple[int, str], str] = {}
    for number, profile in enumerate(report.profiles):
        for bound in ("opt", "min", "max"):
            shapes = {name: each[BOUNDS.index(bound)] for name, each in profile.items()}
            labels.setdefault((number, format_shapes(shapes)), bound)
    runs: dict[tuple[str, int, str], list[Run]] = defaultdict(list)
    for column, verdict in columns.items():
        for run in verdict.runs:
            order = [name for name in report.profiles[0] if name in run.shapes]
            text = format_shapes({name: run.shapes[name] for name in [*order, *run.shapes]})
            labels.setdefault((run.profile, text), run.label)
            runs[column, run.profile, text].append(run)
    rows = [
        [
            profile,
            labels[profile, text],
            _inputs_cell(text.replace(",", ", ")),
            *(_outcome(report, verdict, runs[column, profile, text]) for column, verdict in columns.items()),
        ]
        for profile, text in sorted(labels, key=lambda key: key[0])
    ]
    return [_table(["Profile", "Shape", "Inputs", *columns], rows)]


def _inputs_cell(text: str) -> Markup:
    """A decoder's cache has dozens of inputs."""
    if len(text) <= 120:
        return _tag("code", text)
    return _tag("details", _tag("summary", _tag("code", text[:80], "\u2026")), _tag("code", text))


def _outcome(report: Report, verdict: Verdict, runs: list[Run]) -> Markup:
    if not runs:
        if verdict.failed and verdict.step in ("parse", "build", "deserialize", "context"):
            return _badge(f"{verdict.step} fails", "fail")
        built = verdict.passed and report.verified == "build"
        return _badge("built, not run", "") if built else _tag("span", "not run", class_="dim")
    failed = [run for run in runs if not run.passed]
    worst = max(failed or runs, key=lambda run: run.error or 0)
    details = [
        f"in {len(failed)} of {len(runs)} runs" if 0 < len(failed) < len(runs) else "",
        f"error {worst.error:.2g}" if worst.error is not None else "",
        worst.note[:160],
    ]
    status = "fail" if failed else "pass"
    return _join([_badge(status, status), " ", _tag("span", "; ".join(filter(None, details)), class_="dim")])


def _notes(report: Report) -> list[Markup]:
    notes = dict.fromkeys([*report.notes, *([HEALTHY_ADVICE] if report.status == "healthy" else [])])
    return [_tag("ul", *(_tag("li", _prose(note)) for note in notes))] if notes else []


def _cost(report: Report) -> list[Markup]:
    figures = [(f"{ms:.3g} ms", f"latency {when}") for when, ms in report.latency_ms.items()]
    if report.builds:
        time = f"{report.seconds:.1f} s" if report.seconds < 120 else f"{report.seconds / 60:.0f} min"
        figures += [
            (time, "in all"),
            (f"{report.builds:,}", f"builds, {report.whole_builds:,} of the whole model"),
            (f"{report.work:.1f}\u00d7", "the model's nodes built"),
        ]
    if report.passing_runs:
        figures.append((f"{report.passing_runs:,}", "passing runs"))
    tiles = [_tag("div", _tag("b", figure), caption) for figure, caption in figures]
    return [_tag("div", *tiles, class_="figures")] if tiles else []


def _probes(probes: list[ProbeRecord]) -> list[Markup]:
    first_seen: dict[str, int] = {}

    def failure(number: int, signature: str) -> str:
        first = first_seen.setdefault(signature, number)
        return f"as in #{first}" if signature and first != number else _tag("code", signature)

    rows = [
        [
            number,
            probe.phase,
            _join([probe.subject, _tag("div", failure(number, probe.signature), class_="dim")]),
            f"{probe.nodes:,}",
            _badge(f"{probe.step} fails" if probe.status == "fail" else probe.status, probe.status),
            f"{probe.seconds:.2f}",
            _tag("a", "log", href=quote(probe.log)) if probe.log else "",
        ]
        for number, probe in enumerate(probes, 1)
    ]
    table = _table(["#", "Phase", "Built", "Nodes", "Result", "Seconds", ""], rows)
    if len(probes) > OPEN_PROBES:
        return [_tag("details", _tag("summary", f"{len(probes):,} probes, in order"), table)]
    return [table] if probes else []


def _deploy(report: Report, folder: Path) -> list[Markup]:
    if not report.stages:
        return []
    markdown = (
        MarkdownIt("commonmark", {"html": False}).enable("table").disable(["image", "link", "autolink"])
    )
    page = markdown.render(deploy_markdown(report, folder)).split("</h1>", 1)[-1]
    overview, *recipes = page.split("<h2>")
    # A reader needs one serving stack, so each starts folded.
    folded = [f"<details><summary>{recipe.replace('</h2>', '</summary>')}</details>" for recipe in recipes]
    return [Markup(part) for part in (overview, *folded)]


def _set_up(report: Report) -> list[Markup]:
    flags = f"{format_flags(report.profiles)} {format_settings(report.settings)}".strip()
    versions = {_ENVIRONMENT.get(key, key): value for key, value in report.environment.items()}
    model = {"Model": report.model, "SHA-256": _tag("code", report.model_sha256)}
    return [_terms({**model, "Flags": flags and _tag("code", flags), **versions})]
