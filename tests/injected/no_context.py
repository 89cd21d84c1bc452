"""Real TensorRT-RTX with one injected fault: an engine with four profiles gives no context.

INJECTED_FAULT holds JSON:
  "tensor": the fault needs this tensor inside the engine, as neither an input nor an output
  "nodes":  and at least this many nodes, so that a large number hides it from every window
  "abort":  whether creating the context aborts the process, or returns nothing
"""

import json
import os
import sys

import onnx
import tensorrt_rtx as real

FAULT = json.loads(os.environ["INJECTED_FAULT"])
MESSAGE = (
    "1: [executionContext.cpp::ExecutionContext::582] Error Code 1: Internal Error "
    "(Assertion (hostMem - hostMemBase) <= totalSharedPerRunnerHost failed. )"
)
_parsed = []


def __getattr__(name):
    return getattr(real, name)


class _Wrapper:
    def __getattr__(self, name):
        return getattr(self.real, name)


class OnnxParser(_Wrapper):
    def __init__(self, network, logger):
        self.real = real.OnnxParser(network, logger)

    def parse(self, model, path):
        _parsed[:] = [onnx.load_from_string(model).graph]
        return self.real.parse(model, path)


class Builder(_Wrapper):
    def __init__(self, logger):
        self.real = real.Builder(logger)

    def build_serialized_network(self, network, config):
        engine, graph = self.real.build_serialized_network(network, config), _parsed[0]
        inside = {name for node in graph.node for name in node.output} - {
            value.name for value in graph.output
        }
        faulty = FAULT["tensor"] in inside and len(graph.node) >= FAULT["nodes"]
        return engine and bytes([faulty and config.num_optimization_profiles == 4]) + bytes(engine)


class Runtime(_Wrapper):
    def __init__(self, logger):
        self.real = real.Runtime(logger)

    def deserialize_cuda_engine(self, data):
        engine = self.real.deserialize_cuda_engine(data[1:])
        return _Faulty(engine) if data[0] else engine


class _Faulty(_Wrapper):
    def __init__(self, engine):
        self.real = engine

    def create_execution_context(self, *arguments):
        print(f"[01/01/2000-00:00:00] [TRT] [E] {MESSAGE}", file=sys.stderr, flush=True)
        if FAULT["abort"]:
            os.abort()
