"""Find and place the barriers that stop TensorRT from fusing an ONNX model wrongly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusionsplit.diagnose import explain as explain
    from fusionsplit.engine.runtime import Runtime as Runtime
    from fusionsplit.engine.runtime import register_plugin as register_plugin
    from fusionsplit.errors import BadInput as BadInput
    from fusionsplit.errors import FusionsplitError as FusionsplitError
    from fusionsplit.errors import Unavailable as Unavailable
    from fusionsplit.jobs.auto import auto as auto
    from fusionsplit.jobs.build import build as build
    from fusionsplit.jobs.check import check as check
    from fusionsplit.jobs.reduce import reduce as reduce
    from fusionsplit.placement import apply as apply
    from fusionsplit.placement import insert as insert
    from fusionsplit.placement import inspect as inspect
    from fusionsplit.placement import split as split
    from fusionsplit.placement import strip as strip
    from fusionsplit.progress import Progress as Progress
    from fusionsplit.report.schema import Check as Check
    from fusionsplit.report.schema import Reduction as Reduction
    from fusionsplit.report.schema import Report as Report
    from fusionsplit.report.schema import read_report as read_report
    from fusionsplit.settings import Settings as Settings

__version__ = "0.1.0"

# Imported on first use: `--help` must not wait for onnx, and the runtime must work without it.
_MODULES = {
    "diagnose": ("explain",),
    "engine.runtime": ("Runtime", "register_plugin"),
    "errors": ("BadInput", "FusionsplitError", "Unavailable"),
    "jobs.auto": ("auto",),
    "jobs.build": ("build",),
    "jobs.check": ("check",),
    "jobs.reduce": ("reduce",),
    "placement": ("apply", "insert", "inspect", "split", "strip"),
    "progress": ("Progress",),
    "report.schema": ("Check", "Reduction", "Report", "read_report"),
    "settings": ("Settings",),
}
__all__ = [name for names in _MODULES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"fusionsplit.{module}"), name)
    raise AttributeError(f"module 'fusionsplit' has no attribute {name!r}")
