"""The `explain` command."""

import codecs
import io
import textwrap
from typing import BinaryIO

import click

from fusionsplit.diagnose import explain as explain_log

HELPS = {
    "confirmed": "yes, it has cured this failure",
    "likely": "likely",
    "maybe": "maybe",
    "no": "no",
}


@click.command()
@click.argument("log", type=click.File("rb"))
def explain(log: BinaryIO) -> None:
    """Say what the error in a trtexec, onnxruntime or application log means. LOG may be - for stdin.

    Exits 1 if the log holds no known error.
    """
    stream = io.BufferedReader(log)  # type: ignore[type-var]
    # Windows PowerShell redirects output as UTF-16.
    utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    lines = io.TextIOWrapper(stream, encoding="utf-16" if utf16 else "utf-8-sig", errors="replace")
    finding = explain_log(lines)
    if not finding:
        click.echo("No known error is in this log. `fusionsplit check MODEL` tests the model itself.")
        raise SystemExit(1)
    diagnosis = finding.diagnosis
    quoted = "".join(char if char.isprintable() else " " for char in finding.line[:400])
    click.secho(diagnosis.name, bold=True)
    click.echo(f"Line {finding.line_number}: {quoted}\n")
    for heading, text in [
        ("Cause", diagnosis.cause),
        ("Can a barrier help", HELPS[diagnosis.barrier_helps]),
        ("Next", diagnosis.advice),
    ]:
        click.echo(textwrap.fill(f"{heading}: {text}", 100, subsequent_indent="  ", break_on_hyphens=False))
