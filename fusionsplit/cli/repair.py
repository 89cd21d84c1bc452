"""The commands that need TensorRT."""

import functools
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import fusionsplit
from fusionsplit.barrier import KINDS
from fusionsplit.cli.options import ShapesCommand, run_shape_option, settings_options, shape_options
from fusionsplit.cli.progress import echo_lines, show_progress
from fusionsplit.errors import BadInput
from fusionsplit.search.parallel import in_background

Command = Callable[..., Any]
PATH = click.Path(path_type=Path)

expect_option = click.option(
    "--expect", metavar="REGEX", help="Stop, with exit 3, unless the failure matches."
)


def _devices(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int]:
    words = text.replace(",", " ").split() if text else []
    if not all(word.isdecimal() for word in words):
        raise BadInput(f"--devices takes GPU numbers, such as 0,1, not {text!r}.")
    return list(dict.fromkeys(map(int, words)))


def probe_options(command: Command) -> Command:
    """The model, its shapes, and `lab.options.Options`."""
    options: list[Callable[[Command], Command]] = [
        click.argument("model", type=PATH),
        shape_options,
        run_shape_option,
        settings_options,
        click.option(
            "--build-only", is_flag=True, help="Stop after the build; TensorRT-RTX then needs no GPU."
        ),
        click.option("--inputs", type=PATH, help="Real inputs: .npz, or Polygraphy's JSON."),
        click.option("--reference", type=PATH, help="The right outputs for --inputs."),
        click.option("--tolerance", type=float, help="The relative L2 error above which an output is wrong."),
        click.option("--python", metavar="PATH", help="The interpreter that has your TensorRT."),
        click.option("-j", "--jobs", type=int, help="How many probes run side by side."),
        click.option("--devices", metavar="LIST", callback=_devices, help="The GPUs to use, such as 0,1."),
        click.option("--timeout", type=float, metavar="SECONDS", help="When one step counts as hung."),
        click.option("-v", "--verbose", is_flag=True, help="Show TensorRT's log."),
    ]
    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(options), command)


def _run(job: Command, **arguments: Any) -> Any:
    with show_progress(arguments["verbose"]) as progress:
        if sys.platform != "win32":
            return job(progress=progress, **arguments)
        # There, Ctrl-C does not interrupt a wait for a worker. Leaving ends the workers as a kill would.
        future = in_background(lambda: job(progress=progress, **arguments))
        while not future.done():
            time.sleep(0.05)
        return future.result()


@click.command(cls=ShapesCommand)
@click.option("-o", "--output", type=PATH, metavar="DIR", help="By default, <model stem>.patched.")
@click.option("--kind", "kinds", type=click.Choice(KINDS), multiple=True, help="The kinds to try, in order.")
@expect_option
@click.option("--check", metavar="CMD", help="Your own program as the oracle: exit 0 passes, 125 skips.")
@click.option("--max-builds", type=int, metavar="N", help="End with the best result after so many builds.")
@click.option("--time-limit", type=float, metavar="SECONDS", help="End with the best result after this long.")
@probe_options
def auto(**arguments: Any) -> None:
    """Find the barriers that make MODEL work, prove them, and write what to deploy."""
    report = _run(fusionsplit.auto, **arguments)

    from fusionsplit.flags import format_settings
    from fusionsplit.placement.folders import default_folder
    from fusionsplit.report.summary import report_lines

    folder = arguments["output"] or default_folder(arguments["model"])
    given = [str(arguments["model"]), "--profiles", str(folder / "report.json")]
    given += ["--build-only"] * arguments["build_only"] + ["--python", arguments["python"]] * bool(
        arguments["python"]
    )
    echo_lines(report_lines(report, folder, given, format_settings(report.settings)))
    sys.exit(0 if report.status in ("healthy", "fixed") else 1)


@click.command(cls=ShapesCommand)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@expect_option
@probe_options
def check(as_json: bool, **arguments: Any) -> None:
    """Put MODEL, or a patched folder, through every step. Nothing is searched or written."""
    result = _run(fusionsplit.check, **arguments)

    from fusionsplit.report.summary import check_lines

    if as_json:
        click.echo(result.to_json(), nl=False)
    else:
        echo_lines(check_lines(result))
    sys.exit(0 if result.verdict.passed else 1)


@click.command(cls=ShapesCommand)
@click.option("-o", "--output", type=PATH, required=True, help="A folder, or for one engine a .engine file.")
@probe_options
def build(**arguments: Any) -> None:
    """Build and probe the engines of MODEL, or of a patched folder, with any number of profiles."""
    result = _run(fusionsplit.build, **arguments)

    from fusionsplit.report.summary import check_lines

    if not result.verdict.passed:
        echo_lines([*check_lines(result), "Nothing was written."])
        sys.exit(1)
    echo_lines([*check_lines(replace(result, diagnosis=None)), f"Wrote:     {arguments['output']}"])


@click.command(cls=ShapesCommand)
@click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="The folder to write.")
@click.option("--random-weights", is_flag=True, help="Replace the weights, if the failure survives that.")
@expect_option
@probe_options
def reduce(**arguments: Any) -> None:
    """Shrink MODEL to the smallest that fails in the same way, for a bug report."""
    result = _run(fusionsplit.reduce, **arguments)

    from fusionsplit.report.summary import reduction_lines

    echo_lines(reduction_lines(result))
