"""Placing barriers by hand. Nothing here needs TensorRT or a GPU, and nothing changes its argument.

Every verb first takes out the barriers that a model has, and puts them back with its own. So labels such as
"Relu#3", which count nodes, mean the same before and after.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusionsplit.placement.editing import insert, strip
    from fusionsplit.placement.folders import apply, split
    from fusionsplit.placement.inspection import inspect

__all__ = ["apply", "insert", "inspect", "split", "strip"]

#: Imported on first use: the code that cuts and reports would add a tenth to the time of `insert`.
_MODULES = {
    "insert": "editing",
    "strip": "editing",
    "apply": "folders",
    "split": "folders",
    "inspect": "inspection",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
