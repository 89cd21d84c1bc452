"""Reproduces the TensorRT failure of model.onnx, which failure.json describes. Exits 0 if it is gone.

It needs TensorRT and numpy, and cuda-python if the failure comes after the build.
"""

import ctypes
import importlib
import json
import runpy
import sys
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent


def require(result: Any, step: str) -> Any:
    if result is None or result is False:
        sys.exit(f"FAILED at: {step}")
    return result


def build(trt: Any, logger: Any, settings: dict, profiles: list) -> bytes:
    builder, flags = trt.Builder(logger), trt.NetworkDefinitionCreationFlag
    wanted = ["EXPLICIT_BATCH"] + ["STRONGLY_TYPED"] * settings["strongly_typed"]
    network = builder.create_network(
        sum(1 << int(getattr(flags, name)) for name in wanted if hasattr(flags, name))
    )
    parser = trt.OnnxParser(network, logger)
    require(parser.parse_from_file(str(HERE / "model.onnx")), "parse")

    config = builder.create_builder_config()
    for name in ("fp16", "bf16", "int8", "fp8"):
        if settings[name]:
            config.set_flag(getattr(trt.BuilderFlag, name.upper()))
    if not settings["tf32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings["optimization_level"] is not None:
        config.builder_optimization_level = settings["optimization_level"]
    for pool, size in settings["memory_pools"].items():
        config.set_memory_pool_limit(getattr(trt.MemoryPoolType, pool), size)
    for source, enabled in settings["tactic_sources"].items():
        if hasattr(trt.TacticSource, source):
            bit = 1 << int(getattr(trt.TacticSource, source))
            config.set_tactic_sources(config.get_tactic_sources() & ~bit | bit * enabled)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for ranges in profiles:
        profile = builder.create_optimization_profile()
        for tensor in inputs:
            (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(
                tensor.name, *ranges[tensor.name]
            )
        config.add_optimization_profile(profile)
    if settings["calib"]:
        lines = (HERE / settings["calib"]).read_text(encoding="utf-8").splitlines()[1:]
        scales = dict(line.rsplit(": ", 1) for line in lines if line)
        for tensor in inputs + [
            layer.get_output(index) for layer in network for index in range(layer.num_outputs)
        ]:
            if tensor is not None and tensor.name in scales:
                limit = 127 * float(np.uint32(int(scales[tensor.name], 16)).view(np.float32))
                tensor.set_dynamic_range(-limit, limit)
    if settings["config_script"]:
        runpy.run_path(str(HERE / settings["config_script"]))["configure"](builder, network, config)
    return bytes(require(builder.build_serialized_network(network, config), "build"))


def run(engine: Any, failure: dict) -> None:
    cuda = importlib.import_module("cuda.bindings.driver")

    def call(result: tuple) -> Any:
        require(int(result[0]) == 0, f"run ({result[0]!r})")
        return result[-1]

    call(cuda.cuInit(0))
    call(cuda.cuCtxSetCurrent(call(cuda.cuDevicePrimaryCtxRetain(0))))
    stream, contexts = int(call(cuda.cuStreamCreate(0))), []
    for profile in range(engine.num_optimization_profiles):
        contexts.append(require(engine.create_execution_context(), f"context {profile}"))
        require(contexts[-1].set_optimization_profile_async(profile, stream), f"context {profile}")
    if "inputs" not in failure:
        return

    context, data = contexts[failure["profile"]], np.load(HERE / "data.npz")
    arrays = {name: data[f"arr_{index}"] for index, name in enumerate(failure["inputs"] + failure["outputs"])}
    hosts, addresses = {}, {}
    for name in (engine.get_tensor_name(index) for index in range(engine.num_io_tensors)):
        type_name = engine.get_tensor_dtype(name).name.lower()
        dtype = np.dtype({"float": "float32"}.get(type_name, type_name))
        if name in failure["inputs"]:
            host = hosts[name] = arrays[name].astype(dtype, order="C")
            context.set_input_shape(name, host.shape)
        else:
            shape = arrays[name].shape if name in arrays else tuple(context.get_tensor_shape(name))
            host = hosts[name] = np.full(shape, np.nan if dtype.kind == "f" else 1, dtype)
        addresses[name] = int(call(cuda.cuMemAlloc(host.nbytes + 1)))
        call(cuda.cuMemcpyHtoD(addresses[name], host.ctypes.data, host.nbytes))
        on_host = name in failure["inputs"] and engine.is_shape_inference_io(name)
        context.set_tensor_address(name, host.ctypes.data if on_host else addresses[name])
    require(context.execute_async_v3(stream), "run")
    call(cuda.cuStreamSynchronize(stream))
    for name in failure["outputs"]:
        call(cuda.cuMemcpyDtoH(hosts[name].ctypes.data, addresses[name], hosts[name].nbytes))
        actual, expected = (np.clip(each[name].astype(np.float64), -6e4, 6e4) for each in (hosts, arrays))
        error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-30)
        print(f"{name}: relative L2 error {error:.3g}")
        require(bool(error <= failure["tolerance"]), "compare")


def main() -> None:
    failure = json.loads((HERE / "failure.json").read_bytes())
    trt = importlib.import_module(
        "tensorrt_rtx" if "RTX" in failure["environment"]["tensorrt"] else "tensorrt"
    )
    print(f"Seen with {failure['environment']}; this is {trt.__name__} {trt.__version__}.", flush=True)
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    for library in failure["settings"]["static_plugins"]:
        ctypes.CDLL(library)
    serialized = build(trt, logger, failure["settings"], json.loads((HERE / "profiles.json").read_bytes()))
    if failure["step"] not in ("parse", "build"):
        runtime = trt.Runtime(logger)
        run(require(runtime.deserialize_cuda_engine(serialized), "deserialize"), failure)
    print("Passed.")


if __name__ == "__main__":
    main()
