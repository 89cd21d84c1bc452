"""Wrapping some of a model's nodes into a model that holds only what they use."""

from collections.abc import Iterable, Sequence

import onnx

from fusionsplit.graph import marks
from fusionsplit.graph.walk import subgraphs

_HEADER = ("ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string")


class Assembler:
    def __init__(self, proto: onnx.ModelProto) -> None:
        graph = proto.graph
        self._proto = proto
        self.inputs = {value.name: value for value in graph.input}
        self.outputs = {value.name: value for value in graph.output}
        self._annotations = {value.name: value for value in graph.value_info}
        self._dense = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self._functions = {(f.domain, f.name, f.overload): place for place, f in enumerate(proto.functions)}
        self._extra_outputs = set(marks.extra_outputs(graph))

    def is_weight(self, name: str) -> bool:
        return name in self._dense or name in self._sparse

    def assemble(
        self,
        nodes: Sequence[onnx.NodeProto],
        weights: Iterable[str],
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        source = self._proto
        model = onnx.ModelProto(**{name: getattr(source, name) for name in _HEADER if source.HasField(name)})
        model.metadata_props.extend(source.metadata_props)
        graph = model.graph
        graph.name = source.graph.name
        graph.metadata_props.extend(source.graph.metadata_props)
        graph.node.extend(nodes)
        graph.input.extend(inputs)
        graph.output.extend(outputs)
        for value in graph.output:
            if value.name in self._extra_outputs:
                value.doc_string = marks.EXTRA_OUTPUT
        if doc := marks.doc_without_marks(source.graph):
            graph.doc_string = doc
        for name in weights:
            if name in self._dense:
                graph.initializer.add().CopyFrom(self._dense[name])
            else:
                graph.sparse_initializer.add().CopyFrom(self._sparse[name])
            if name in self.inputs:
                graph.input.append(self.inputs[name])
        exposed = {value.name for value in outputs}
        inner = (name for node in nodes for name in node.output if name not in exposed)
        graph.value_info.extend(self._annotations[name] for name in inner if name in self._annotations)
        functions, domains = self._used_by(nodes)
        model.functions.extend(source.functions[place] for place in sorted(functions))
        model.opset_import.extend(entry for entry in source.opset_import if entry.domain in domains)
        return model

    def _used_by(self, nodes: Iterable[onnx.NodeProto]) -> tuple[set[int], set[str]]:
        functions: set[int] = set()
        domains = {"", "ai.onnx"}
        pending = list(nodes)
        while pending:
            node = pending.pop()
            domains.add(node.domain)
            for _, body in subgraphs(node):
                pending += body.node
            place = self._functions.get((node.domain, node.op_type, node.overload))
            if place is not None and place not in functions:
                functions.add(place)
                pending += self._proto.functions[place].node
        return functions, domains
