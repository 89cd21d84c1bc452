"""A stand-in for TensorRT that runs models in onnxruntime, for faults that no real release here shows.

It tests fusionsplit's own logic, and says nothing about TensorRT. STANDIN_FAULT holds JSON:
  "edge":   [producer, reader], two node names; the fault needs both in one engine, with no output between
  "effect": what then happens; see `_strikes` for each
  "when":   "always", "off-opt", "max-then-min", "user-memory", "fp16" or "profiles" (more than one)
  "rate":   the share of processes in which it shows
  "slow":   a node name; a window that holds it, unlike the whole model, takes ten minutes to build
  "cure":   "split", if an extra output does not help
"""

import ctypes
import enum
import json
import os
import pickle
import random
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

__version__ = "0.0-stand-in"
FAULT = json.loads(os.environ.get("STANDIN_FAULT", "{}"))
UNLUCKY = random.random() < FAULT.get("rate", 1)

BuilderFlag = enum.IntEnum("BuilderFlag", "FP16 INT8 TF32")
NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
TensorIOMode = enum.Enum("TensorIOMode", "INPUT OUTPUT")
DataType = enum.IntEnum("DataType", {"FLOAT": 1, "UINT8": 2, "INT32": 6, "INT64": 7, "BOOL": 9, "HALF": 10})
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")
IOutputAllocator = TacticSource = MemoryPoolType = object


class Logger:
    WARNING = INFO = 0

    def __init__(self, severity):
        pass


def init_libnvinfer_plugins(logger, namespace):
    pass


def _strikes(plan, effect, context=None):
    when = FAULT.get("when", "always")
    applies = {
        "always": True,
        "fp16": plan.fp16,
        "max-then-min": context and context.bounds[-2:] == [2, 0],
        "profiles": len(plan.profiles) > 1,
        "user-memory": context and context.user_memory,
        "off-opt": context
        and any(plan.profiles[context.profile][n][1] != s for n, s in context.shapes.items()),
    }[when]
    return plan.fused and UNLUCKY and applies and FAULT["effect"] == effect


def _error(text):
    print(f"[01/01/2000-00:00:00] [TRT] [E] {text}", file=sys.stderr, flush=True)


class Network(list):
    @property
    def num_inputs(self):
        return len(self.model.graph.input)

    def get_input(self, index):
        return SimpleNamespace(name=self.model.graph.input[index].name, is_shape_tensor=False)


class OnnxParser:
    def __init__(self, network, logger):
        self.network = network

    def parse(self, model, path):
        self.network.model = onnx.load_from_string(model)
        onnx.load_external_data_for_model(self.network.model, str(Path(path).parent))
        return True

    def parse_from_file(self, path):
        return self.parse(Path(path).read_bytes(), path)


class Profile(dict):
    def set_shape(self, name, *shapes):
        self[name] = [tuple(shape) for shape in shapes]


class Config:
    def __init__(self):
        self.flags, self.profiles = set(), []
        self.set_flag, self.clear_flag = self.flags.add, self.flags.discard
        self.add_optimization_profile = self.profiles.append
        self.builder_optimization_level = 3

    def create_timing_cache(self, data):
        return SimpleNamespace(combine=lambda *_: True, serialize=lambda: b"timings")

    def set_timing_cache(self, cache, ignore_mismatch):
        pass


class Builder:
    create_builder_config, create_optimization_profile = Config, Profile

    def __init__(self, logger):
        pass

    def create_network(self, flags):
        return Network()

    def build_serialized_network(self, network, config):
        graph = network.model.graph
        nodes = {node.name: node for node in graph.node}
        edge = [nodes.get(name) for name in FAULT.get("edge", [None])]
        marked = (
            edge[0] and FAULT.get("cure") != "split" and edge[0].output[0] in [o.name for o in graph.output]
        )
        plan = SimpleNamespace(
            model=network.model,
            profiles=[dict(profile) for profile in config.profiles],
            fp16=BuilderFlag.FP16 in config.flags,
            fused=all(edge) and not marked,
        )
        if _strikes(plan, "hang") or (FAULT.get("slow") in nodes and graph.input[0].name != "x"):
            time.sleep(600)
        if _strikes(plan, "build"):
            return _error(FAULT["message"])
        if _strikes(plan, "memory") and not Path(FAULT["once"]).exists():
            Path(FAULT["once"]).touch()
            return _error("2: [virtualMemoryBuffer.cpp] Error Code 2: OutOfMemory (no further information)")
        return pickle.dumps(plan)


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, data):
        return Engine(pickle.loads(data))


class Engine:
    device_memory_size_v2 = 64

    def __init__(self, plan):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        self.plan, self.session = plan, onnxruntime.InferenceSession(plan.model.SerializeToString(), options)
        graph = plan.model.graph
        self.inputs = [value.name for value in graph.input]
        self.types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
        self.num_io_tensors, self.num_optimization_profiles = len(self.types), len(plan.profiles)

    def __del__(self):
        if _strikes(self.plan, "teardown"):
            _error(FAULT["message"])
            os.abort()

    def get_tensor_name(self, index):
        return list(self.types)[index]

    def get_tensor_dtype(self, name):
        return DataType(self.types[name])

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if name in self.inputs else TensorIOMode.OUTPUT

    def get_tensor_location(self, name):
        return SimpleNamespace(name="DEVICE")

    def is_shape_inference_io(self, name):
        return False

    def create_execution_context(self, strategy=None):
        if _strikes(self.plan, "context") or _strikes(self.plan, "context-abort"):
            _error(FAULT["message"])
            return None if FAULT["effect"] == "context" else os.abort()
        return Context(self, strategy is not None)


class Context:
    def __init__(self, engine, user_memory):
        self.engine, self.user_memory = engine, user_memory
        self.profile, self.shapes, self.addresses, self.bounds = 0, {}, {}, []
        self.set_tensor_address = self.addresses.__setitem__

    def set_optimization_profile_async(self, profile, stream):
        self.profile = profile
        return True

    def set_device_memory(self, address, size):
        pass

    def set_input_shape(self, name, shape):
        self.shapes[name] = tuple(shape)
        low, _, high = self.engine.plan.profiles[self.profile][name]
        return all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))

    def get_tensor_shape(self, name):
        return self._outputs()[name].shape

    def execute_async_v3(self, stream):
        plan = self.engine.plan
        name, shape = next(iter(self.shapes.items()))
        self.bounds.append([*plan.profiles[self.profile][name], shape].index(shape))
        if _strikes(plan, "segfault", self):
            ctypes.string_at(0)
        if _strikes(plan, "enqueue", self):
            _error(FAULT["message"])
            return False
        for name, value in self._outputs().items():
            if not _strikes(plan, "unwritten", self):
                wrong = value * value.dtype.type(FAULT["by"]) if _strikes(plan, "scale", self) else value
                self._array(name, value.shape)[...] = wrong
        return True

    def _array(self, name, shape):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(self.engine.types[name])
        size = int(np.prod(shape)) * dtype.itemsize
        return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(self.addresses[name]))

    def _outputs(self):
        session = self.engine.session
        values = session.run(None, {name: self._array(name, shape) for name, shape in self.shapes.items()})
        return {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}
