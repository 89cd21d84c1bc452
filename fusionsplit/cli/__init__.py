"""The command line: a thin layer over the public API.

Command modules import onnx and TensorRT inside their functions, so that `--help` is instant.
"""

import importlib
from typing import Any

import click

from fusionsplit import __version__
from fusionsplit.errors import FusionsplitError, Unavailable

#: Each command is the function of its name in this module of the package.
COMMANDS = {
    "auto": "repair",
    "check": "repair",
    "reduce": "repair",
    "build": "repair",
    "inspect": "placement",
    "insert": "placement",
    "split": "placement",
    "apply": "placement",
    "strip": "placement",
    "explain": "explain",
    "plugin": "plugin",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"fusionsplit.cli.{COMMANDS[cmd_name]}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (FusionsplitError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(getattr(error, "exit_code", Unavailable.exit_code))
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def main() -> None:
    """Find and place the barriers that stop TensorRT from fusing an ONNX model wrongly.

    Exit codes: 0 healthy, fixed or done; 1 still failing; 2 bad input; 3 the environment cannot do the job.
    """
