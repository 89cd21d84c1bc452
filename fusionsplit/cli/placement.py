"""The commands that need neither TensorRT nor a GPU."""

import gc
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fusionsplit.barrier import Barrier
from fusionsplit.cli.options import ShapesCommand, shape_options
from fusionsplit.profiles import Profile

if TYPE_CHECKING:
    from fusionsplit.placement.inspection import Inspection, TensorInfo
    from fusionsplit.report.schema import Report

Names = tuple[str, ...]

_PATH = click.Path(path_type=Path)
_IN_GRAPH_KINDS = click.Choice(["plugin", "output"])
_LISTED_BARRIERS = 20

model_argument = click.argument("model", type=_PATH)
output_file = click.option("-o", "--output", type=_PATH, required=True, metavar="FILE")
output_folder = click.option("-o", "--output", type=_PATH, metavar="DIR", help="[default: <model>.patched]")


@contextmanager
def _without_gc() -> Iterator[None]:
    """These commands keep nearly all that they make until they exit, so collecting only costs them time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _names(flag: str, metavar: str, text: str) -> Callable[..., Any]:
    return click.option(flag, metavar=metavar, multiple=True, help=text)


@click.command(cls=ShapesCommand)
@model_argument
@_names("--node", "NODE", "Only the outputs of these nodes.")
@_names("--tensor", "NAME", "Only these tensors.")
@_names("--op", "TYPE", "Only the outputs of nodes of this type.")
@click.option("--kind", type=_IN_GRAPH_KINDS, help="Only the sites that take this kind.")
@click.option(
    "--splits", type=click.IntRange(0), default=5, show_default=True, help="How many places to split to list."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@shape_options
@_without_gc()
def inspect(model: Path, as_json: bool, **options: Any) -> None:
    """List the sites, the barriers and the narrowest places to split.

    Filters take globs and can be repeated. A tensor that they name and that is not a site is shown with the
    reason. Bytes are at the max shape.
    """
    from fusionsplit import placement

    found = placement.inspect(model, **options)
    if as_json:
        click.echo(json.dumps({"format": 1, **asdict(found)}))
    else:
        _echo(_inspection_lines(found))


@click.command()
@model_argument
@_names("--after", "NODE", "Guard this node's outputs.")
@_names("--before", "NODE", "Guard this node's inputs, for this node alone.")
@_names("--tensor", "NAME", "Guard this tensor.")
@_names("--op", "TYPE", "Guard the outputs of every node of this type.")
@click.option("--kind", type=_IN_GRAPH_KINDS, default="plugin", show_default=True)
@output_file
@_without_gc()
def insert(model: Path, output: Path, **places: Any) -> None:
    """Put barriers where you say.

    Places take globs and can be repeated; `fusionsplit inspect` lists them.
    """
    from fusionsplit import placement
    from fusionsplit.graph.edit import find_barriers

    barriers = find_barriers(placement.insert(model, output=output, **places))
    _echo(
        [f"Wrote {output} with {_count(barriers, 'barrier')}:", *_barrier_lines(barriers, _LISTED_BARRIERS)]
    )


@click.command(cls=ShapesCommand)
@model_argument
@_names("--after", "NODE", "End a stage with this node. Takes globs and can be repeated.")
@output_folder
@shape_options
@_without_gc()
def split(model: Path, after: Names, output: Path | None, profiles: list[Profile]) -> None:
    """Cut a model into stages, each with its own profiles."""
    from fusionsplit.placement import folders

    output = output or folders.default_folder(model)
    _echo(_report_lines(folders.split(model, after=after, profiles=profiles, output=output), output))


@click.command(cls=ShapesCommand)
@click.argument("report", type=_PATH)
@model_argument
@output_folder
@shape_options
@_without_gc()
def apply(report: Path, model: Path, output: Path | None, profiles: list[Profile]) -> None:
    """Put a report's barriers into a re-exported or retrained model.

    REPORT is a report.json or its folder. Its profiles are kept unless you give shapes.
    """
    from fusionsplit.placement import folders

    output = output or folders.default_folder(model)
    _echo(_report_lines(folders.apply(report, model, profiles=profiles, output=output), output))


@click.command()
@model_argument
@output_file
@_without_gc()
def strip(model: Path, output: Path) -> None:
    """Remove the barriers, so that the model runs in any ONNX runtime."""
    from fusionsplit import placement

    placement.strip(model, output=output)
    _echo([f"Wrote {output} with no barriers."])


def _echo(lines: Iterable[str]) -> None:
    click.echo("\n".join(map(_printable, lines)))


def _printable(text: str) -> str:
    """A name from a model must not move the cursor or start a line."""
    return text if text.isprintable() else repr(text)[1:-1]


def _count(things: Sequence[object], noun: str) -> str:
    return f"{len(things):,} {noun}{'' if len(things) == 1 else 's'}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Plain padded columns, which stay quick for 50,000 rows and never wrap or cut a name."""
    cells = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), 72) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells] if cells[1:] else []


def _inspection_lines(found: "Inspection") -> Iterable[str]:
    yield _count(found.sites, "site")
    yield from _table(
        ["TENSOR", "NODE", "OP", "TYPE", "SHAPE", "BYTES", "KINDS"], map(_site_row, found.sites)
    )
    if found.not_sites:
        yield from ("", "Not sites")
    for each in found.not_sites:
        name = "/".join((*each.scope, each.tensor))
        yield f"  {name}: {'; '.join(dict.fromkeys(each.refused.values()))}"
    yield from ("", _count(found.barriers, "barrier"), *_barrier_lines(found.barriers, len(found.barriers)))
    if found.splits:
        yield from ("", "Narrowest places to split")
    rows = ([each.after, _size(each.bytes), ", ".join(each.crossing)] for each in found.splits)
    yield from _table(["AFTER", "BYTES", "CROSSING"], rows)


def _site_row(site: "TensorInfo") -> list[str]:
    dims = None if site.shape is None else ["?" if dim is None else str(dim) for dim in site.shape]
    return [
        "/".join((*site.scope, site.tensor)),
        "/".join((*site.scope, site.node)) if site.node else "",
        site.op,
        site.type or "?",
        "?" if dims is None else f"[{','.join(dims)}]",
        _size(site.bytes),
        ",".join(site.kinds),
    ]


def _size(size: int | None) -> str:
    return "?" if size is None else f"{size:,}"


def _barrier_lines(barriers: list[Barrier], most: int) -> Iterable[str]:
    from fusionsplit.graph.scopes import in_words

    for barrier in barriers[:most]:
        yield f"  {in_words(barrier)}"
    if len(barriers) > most:
        yield f"  and {len(barriers) - most:,} more"


def _report_lines(report: "Report", folder: Path) -> Iterable[str]:
    from fusionsplit.graph.fingerprint import named_barrier

    yield f"Wrote {', '.join(stage.model for stage in report.stages)} and report.json to {folder}:"
    yield from _barrier_lines([named_barrier(record) for record in report.barriers], _LISTED_BARRIERS)
    yield from report.notes
    yield "It is unverified until `fusionsplit check` passes on that folder."
