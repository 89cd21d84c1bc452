"""The forms in which the verbs take a model, names and shapes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Union

import onnx

from fusionsplit.barrier import Barrier
from fusionsplit.errors import BadInput
from fusionsplit.graph import surgeon
from fusionsplit.graph.edit import find_barriers, strip_barriers
from fusionsplit.graph.model import Model, load
from fusionsplit.profiles import Profile
from fusionsplit.shapes.resolve import needs_profiles, resolve_profiles

if TYPE_CHECKING:
    from onnx_graphsurgeon import Graph

StrPath = str | os.PathLike[str]
Source = Union[StrPath, onnx.ModelProto, "Graph"]
#: One name or glob, or several.
Patterns = str | Iterable[str]
#: Per profile, each input's min, opt and max shape.
Profiles = Sequence[Mapping[str, Sequence[Sequence[int]]]]
InGraphKind = Literal["plugin", "output"]


def listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def check_kind(kind: str) -> None:
    if kind not in ("plugin", "output"):
        raise BadInput(f"The kind is 'plugin' or 'output', not {kind!r}. To cut a model, use `split`.")


def open_model(model: Source, to_write: bool = True) -> Model:
    if isinstance(model, str | os.PathLike | onnx.ModelProto):
        return load(model, to_write=to_write)
    if surgeon.is_graph(model):
        return load(surgeon.to_proto(model), to_write=to_write)
    raise BadInput(f"A model is a path, a ModelProto or a graphsurgeon Graph, not {type(model).__name__}.")


def unpatch(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, list[Barrier]]:
    barriers = find_barriers(proto)
    return strip_barriers(proto) if barriers else proto, barriers


def optional_profiles(proto: onnx.ModelProto, profiles: Profiles) -> list[Profile]:
    """Placement works without shapes: a dynamic model then has no profiles."""
    if not profiles and needs_profiles(proto.graph):
        return []
    return resolve_profiles(proto.graph, profiles)
