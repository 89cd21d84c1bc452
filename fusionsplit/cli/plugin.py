"""`fusionsplit plugin`."""

from pathlib import Path
from typing import Literal

import click

PATH = click.Path(path_type=Path)


@click.group()
def plugin() -> None:
    """Build the native library that plugin barriers need."""


@plugin.command()
@click.option(
    "--include",
    type=PATH,
    metavar="DIR",
    help="TensorRT's headers. Default: TENSORRT_INCLUDE, else the system's.",
)
@click.option(
    "--interface",
    type=click.Choice(["v2", "v3"], case_sensitive=False),
    help="Default: v2 for TensorRT 8, else v3. onnxruntime before 1.22 needs v2.",
)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="The library to write.")
@click.option("--emit-source", "project", type=PATH, metavar="DIR", help="Write a CMake project instead.")
def build(
    include: Path | None, interface: Literal["v2", "v3"] | None, output: Path | None, project: Path | None
) -> None:
    """Build the library for one major release of TensorRT.

    It takes a C++ compiler, TensorRT's headers and NVRTC, and no GPU or CUDA toolkit.
    """
    from fusionsplit import native

    if output and not project:
        native.build_library(output, include=include, interface=interface)
        click.echo(f"Wrote {output}, for TensorRT {native.find_headers(include).major}.x.")
    elif project and not output:
        if include:
            raise click.UsageError("With --emit-source, give the headers to CMake: -DTENSORRT_INCLUDE=DIR.")
        native.emit_source(project, interface=interface)
        click.echo(f"Wrote {project}; its CMakeLists.txt starts with the commands that build it.")
    else:
        raise click.UsageError("Give either -o FILE or --emit-source DIR.")
