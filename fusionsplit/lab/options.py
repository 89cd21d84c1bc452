"""The keyword arguments that `auto`, `check`, `reduce` and `build` share."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from fusionsplit.errors import BadInput
from fusionsplit.placement.arguments import StrPath
from fusionsplit.progress import Progress
from fusionsplit.settings import Settings

#: An .npz or Polygraphy file, or for each run the arrays by name.
Data = StrPath | Sequence[Mapping[str, Any]]


class Options(TypedDict, total=False):
    settings: Settings
    #: Stop each probe after the build. TensorRT-RTX then needs no GPU.
    build_only: bool
    #: Shapes to run before all others.
    shapes: Sequence[Mapping[str, Sequence[int]]]
    inputs: Data | None
    #: The right outputs for `inputs`.
    reference: Data | None
    #: The relative L2 error above which an output is wrong.
    tolerance: float | None
    #: The interpreter that has the TensorRT to use.
    python: StrPath | None
    jobs: int | None
    devices: Sequence[int]
    #: Seconds after which one step counts as hung.
    timeout: float | None
    verbose: bool
    progress: Progress


def check_options(options: Options) -> None:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    for name in ("tolerance", "jobs", "timeout"):
        check_positive(name, options.get(name))
    if options.get("reference") is not None and options.get("inputs") is None:
        raise BadInput("--reference needs the --inputs that gave those outputs.")


def check_positive(name: str, value: Any) -> None:
    if value is not None and not 0 < value < 1e9:
        raise BadInput(f"--{name} must be a number above 0, not {value}.")
