"""ONNX bytes in, a serialised engine out."""

from __future__ import annotations

import functools
import runpy
from typing import Any, Iterable

from fusionsplit.engine import compat
from fusionsplit.engine.compat import TensorRTError
from fusionsplit.errors import BadInput, Unavailable

_CALIBRATORS = {
    "EntropyCalibration2": "IInt8EntropyCalibrator2",
    "EntropyCalibration": "IInt8EntropyCalibrator",
    "MinMaxCalibration": "IInt8MinMaxCalibrator",
}


@functools.lru_cache(maxsize=None)
def builder() -> Any:
    """Made once, since that takes seconds on TensorRT 8."""
    trt = compat.tensorrt()
    try:
        return trt.Builder(compat.logger())
    except (AttributeError, TypeError):
        raise Unavailable(f"{compat.release()} cannot create a builder on this machine.") from None


def create_config(settings: dict[str, Any]) -> Any:
    """A builder config for the fields of `Settings`. One that this release lacks is refused."""
    trt = compat.tensorrt()
    config = builder().create_builder_config()
    for name in ("fp16", "bf16", "int8", "fp8"):
        if settings[name]:
            config.set_flag(compat.precision_flag(name))
    if not settings["tf32"]:
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings["optimization_level"] is not None:
        if not hasattr(config, "builder_optimization_level"):
            raise BadInput(f"{compat.release()} does not have --builderOptimizationLevel.")
        config.builder_optimization_level = settings["optimization_level"]
    for pool, size in settings["memory_pools"].items():
        config.set_memory_pool_limit(compat.member("MemoryPoolType", pool, f"the memory pool {pool}"), size)
    for source, enabled in settings["tactic_sources"].items():
        if enabled or hasattr(trt.TacticSource, source):
            bit = 1 << int(compat.member("TacticSource", source, f"the tactic source {source}"))
            config.set_tactic_sources(config.get_tactic_sources() & ~bit | bit * enabled)
    return config


class Network:
    """A parsed model, ready to build."""

    def __init__(self, model: bytes, path: str, settings: dict[str, Any]) -> None:
        """External data is looked up beside `path`, which need not exist."""
        self._settings = settings
        self._network = compat.create_network(builder(), settings["strongly_typed"])
        # The parser owns the weights, so it must outlive the build.
        self._parser = compat.tensorrt().OnnxParser(self._network, compat.logger())
        if not self._parser.parse(model, path):
            errors = [str(self._parser.get_error(index)) for index in range(self._parser.num_errors)]
            raise TensorRTError("\n".join(errors) or "The parser refused the model.")

    def require_plugin_layers(self, names: Iterable[str]) -> None:
        """A barrier that the parser turned into anything else has silently vanished."""
        layers = [layer.name for layer in self._network if layer.type.name.startswith("PLUGIN")]
        for name in set(names).difference(layers):
            if not any(name in layer for layer in layers):
                raise TensorRTError(f"The barrier {name} did not become a plugin layer.")

    def build(self, profiles: list[dict[str, Any]], cache: Any, calibration: bytes | None) -> Any:
        config = create_config(self._settings)
        added = [self._profile(profile) for profile in profiles]
        for profile in added:
            config.add_optimization_profile(profile)
        if cache is not None:
            config.set_timing_cache(cache, False)
        if calibration is not None:
            config.int8_calibrator = _cached_calibrator(calibration)
            config.set_calibration_profile(added[0])
        elif self._settings["int8"]:
            self._invent_ranges()
        if self._settings["config_script"]:
            _run_config_script(self._settings["config_script"], self._network, config)
        engine = builder().build_serialized_network(self._network, config)
        if engine is None:
            raise TensorRTError("The builder returned no engine.")
        return engine

    def _inputs(self) -> list[Any]:
        return [self._network.get_input(index) for index in range(self._network.num_inputs)]

    def _profile(self, ranges: dict[str, Any]) -> Any:
        profile = builder().create_optimization_profile()
        for tensor in self._inputs():
            name = compat.onnx_name(tensor.name, ranges)
            if name in ranges:
                setter = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
                setter(tensor.name, *ranges[name])
        return profile

    def _invent_ranges(self) -> None:
        """As trtexec does for --int8 without scales, so that the same fusions are tried."""
        if any(layer.type.name in ("QUANTIZE", "DEQUANTIZE") for layer in self._network):
            return
        made = [layer.get_output(index) for layer in self._network for index in range(layer.num_outputs)]
        for tensor in self._inputs() + made:
            if tensor is not None and tensor.dtype.name in ("FLOAT", "HALF"):
                tensor.set_dynamic_range(-4.0, 4.0)


def timing_cache(serialized: Iterable[bytes] = (), cache: Any = None) -> Any:
    """`cache`, or a new one, with these timings added."""
    config = builder().create_builder_config()
    if cache is None:
        cache = config.create_timing_cache(b"")
    for each in serialized:
        other = config.create_timing_cache(each)
        if other is not None:
            cache.combine(other, False)
    return cache


def _run_config_script(path: str, network: Any, config: Any) -> None:
    try:
        runpy.run_path(path)["configure"](builder(), network, config)
    except Exception as error:
        raise BadInput(f"configure(builder, network, config) in {path} failed: {error!r}") from None


def _cached_calibrator(cache: bytes) -> Any:
    """A calibrator that only replays a cache. TensorRT ignores a cache made by another algorithm."""
    algorithm = cache.partition(b"\n")[0].decode(errors="replace").strip().rpartition("-")[2]
    if algorithm not in _CALIBRATORS:
        raise BadInput(f"--calib needs a cache whose first line ends in one of {', '.join(_CALIBRATORS)}.")
    base: Any = getattr(compat.tensorrt(), _CALIBRATORS[algorithm])

    class Replay(base):
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: list[str]) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return cache

        def write_calibration_cache(self, cache: bytes) -> None:
            pass

    return Replay()
