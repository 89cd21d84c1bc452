"""A placement made real: the pieces of a model with their barriers, in memory or as stages on disk."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fusionsplit.barrier import Barrier
from fusionsplit.graph.cut import Cutter, Piece
from fusionsplit.graph.edit import insert_barriers
from fusionsplit.graph.model import Model, write_models
from fusionsplit.graph.splits import position_after
from fusionsplit.report.schema import Stage


def placed_pieces(cutter: Cutter, window: range, placement: Iterable[Barrier]) -> list[Piece]:
    """Cut a window at the splits inside it, and give each piece the barriers that belong to its nodes.

    Only `proto` shows those barriers; a piece's other fields describe it without them.
    """
    barriers = list(placement)
    splits = [position_after(cutter, each.after) for each in barriers if each.kind == "split"]
    in_graph = [each for each in barriers if each.kind != "split"]
    return [_with_barriers(cutter, piece, in_graph) for piece in cutter.pieces(window, splits)]


def write_stages(model: Model, cutter: Cutter, placement: Iterable[Barrier], folder: Path) -> list[Stage]:
    """Write model.onnx, or stage-1.onnx, stage-2.onnx and so on, into a draft folder."""
    pieces = placed_pieces(cutter, range(len(cutter.steps)), placement)
    names = ["model.onnx"] if len(pieces) == 1 else [f"stage-{n + 1}.onnx" for n in range(len(pieces))]
    named = dict(zip(names, pieces, strict=True))
    write_models({name: piece.proto for name, piece in named.items()}, model.folder, folder)
    return [Stage(name, piece.profiles, piece.shape_inputs) for name, piece in named.items()]


def _with_barriers(cutter: Cutter, piece: Piece, barriers: list[Barrier]) -> Piece:
    if not barriers:
        return piece
    labels = set(piece.labels)
    tensors = {name for node in piece.proto.graph.node for name in node.output}
    tensors.update(name for name in piece.inputs if name in cutter.facts.inputs)

    def belongs(barrier: Barrier) -> bool:
        if barrier.scope:
            return barrier.scope[0].rpartition("/")[0] in labels
        return barrier.before in labels if barrier.before else barrier.tensor in tensors

    if not (own := list(filter(belongs, barriers))):
        return piece
    return replace(piece, proto=insert_barriers(piece.proto, own, cutter.facts, piece.labels))
