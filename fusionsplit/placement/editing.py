"""`insert` and `strip`: from one model to another."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Union, overload

import onnx

from fusionsplit.errors import BadInput
from fusionsplit.graph import surgeon
from fusionsplit.graph.edit import insert_in_place, strip_barriers
from fusionsplit.graph.facts import infer_facts
from fusionsplit.graph.model import Model, check_model_output, copy_proto, save
from fusionsplit.graph.select import Selector
from fusionsplit.placement.arguments import (
    InGraphKind,
    Patterns,
    Source,
    StrPath,
    check_kind,
    listed,
    open_model,
    unpatch,
)

if TYPE_CHECKING:
    from onnx_graphsurgeon import Graph


@overload
def insert(
    model: StrPath | onnx.ModelProto,
    *,
    after: Patterns = ...,
    before: Patterns = ...,
    tensor: Patterns = ...,
    op: Patterns = ...,
    kind: InGraphKind = ...,
    output: StrPath | None = ...,
) -> onnx.ModelProto: ...


@overload
def insert(
    model: "Graph",
    *,
    after: Patterns = ...,
    before: Patterns = ...,
    tensor: Patterns = ...,
    op: Patterns = ...,
    kind: InGraphKind = ...,
    output: StrPath | None = ...,
) -> "Graph": ...


def insert(
    model: Source,
    *,
    after: Patterns = (),
    before: Patterns = (),
    tensor: Patterns = (),
    op: Patterns = (),
    kind: InGraphKind = "plugin",
    output: StrPath | None = None,
) -> Union[onnx.ModelProto, "Graph"]:
    """Return a copy with barriers after nodes, before nodes, on tensors, and after all nodes of an op type.

    A Graph gives a Graph. The copy refers to external data where the original does; `output` is written with
    its own.
    """
    check_kind(kind)
    places = [listed(patterns) for patterns in (after, before, tensor, op)]
    if not any(places):
        raise BadInput("Say where the barriers go, with --after, --before, --tensor or --op.")
    source = _open_for_edit(model, output)
    proto, barriers = unpatch(source.proto)
    facts = infer_facts(proto)
    barriers += Selector(proto, facts).barriers(kind, *places)
    patched = copy_proto(proto) if proto is model else proto
    insert_in_place(patched, barriers, facts)
    return _deliver(replace(source, proto=patched), model, output)


@overload
def strip(model: StrPath | onnx.ModelProto, *, output: StrPath | None = ...) -> onnx.ModelProto: ...


@overload
def strip(model: "Graph", *, output: StrPath | None = ...) -> "Graph": ...


def strip(model: Source, *, output: StrPath | None = None) -> Union[onnx.ModelProto, "Graph"]:
    """Return a copy without our barriers and extra outputs, and write it to `output` if that is given."""
    source = _open_for_edit(model, output)
    return _deliver(replace(source, proto=strip_barriers(source.proto)), model, output)


def _open_for_edit(model: Source, output: StrPath | None) -> Model:
    source = open_model(model, to_write=output is not None)
    if output is not None:
        check_model_output(source, Path(output))
    return source


def _deliver(edited: Model, given: Source, output: StrPath | None) -> Union[onnx.ModelProto, "Graph"]:
    if output is not None:
        save(edited, Path(output))
    return surgeon.to_graph(edited.proto) if surgeon.is_graph(given) else edited.proto
