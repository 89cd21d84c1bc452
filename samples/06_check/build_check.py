"""A stand-alone builder, as `auto --check` calls one: exit 0 if TensorRT-RTX builds the candidate."""

import json
import os
import sys
from pathlib import Path

import tensorrt_rtx as trt

logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)

# This file lists the candidate's stages: one, unless --kind split was asked for.
for stage in json.loads(Path(os.environ["FUSIONSPLIT_CANDIDATE"]).read_bytes())["stages"]:
    network = builder.create_network()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(stage["model"]):
        sys.exit(1)
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    for ranges in stage["profiles"]:
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            setter = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
            setter(tensor.name, *ranges[tensor.name])
        config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        sys.exit(1)
