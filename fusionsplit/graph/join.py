"""The stages of a split as one model again, for when the original is not at hand."""

from collections.abc import Sequence

import onnx

from fusionsplit.graph.model import copy_proto
from fusionsplit.graph.scopes import rename_reads


def join_stages(
    stages: Sequence[onnx.ModelProto], inputs: Sequence[str], outputs: Sequence[str]
) -> onnx.ModelProto:
    joined = copy_proto(stages[0])
    graph = joined.graph
    for number, stage in enumerate(map(copy_proto, stages[1:]), 2):
        made = {name for node in graph.node for name in node.output if name}
        # Stages recompute shapes and masks under the same names.
        renames = {
            name: f"{name}/stage {number}"
            for node in stage.graph.node
            for name in node.output
            if name in made
        }
        for node in stage.graph.node:
            rename_reads(node, renames)
            node.output[:] = [renames.get(name, name) for name in node.output]
            node.name = node.name and f"{node.name}/stage {number}"
        graph.node.extend(stage.graph.node)
        for into, more, key in [
            (graph.initializer, stage.graph.initializer, lambda each: each.name),
            (graph.sparse_initializer, stage.graph.sparse_initializer, lambda each: each.values.name),
            (joined.opset_import, stage.opset_import, lambda each: each.domain),
            (joined.functions, stage.functions, lambda each: (each.domain, each.name, each.overload)),
        ]:
            known = set(map(key, into))
            into.extend(each for each in more if key(each) not in known)
    declared = {value.name: value for stage in stages for value in (*stage.graph.input, *stage.graph.output)}
    del graph.input[:], graph.output[:]
    graph.input.extend(declared[name] for name in inputs if name in declared)
    graph.output.extend(declared[name] for name in outputs)
    return joined
