"""The barrier as a Python IPluginV3. It mirrors plugins/barrier.h and needs no compiler or headers."""

from __future__ import annotations

import threading
from typing import Any

from fusionsplit.engine.kernel import Kernel, load_kernel, nvrtc
from fusionsplit.errors import Unavailable

NAME = "FusionBarrier"
VERSION = "1"
ELEMENT_BYTES = {"FLOAT": 4, "HALF": 2, "BF16": 2, "INT32": 4, "INT64": 8, "INT8": 1, "FP8": 1}

_registering = threading.Lock()
# The registry does not own its creators.
_creators: list[Any] = []


def register(trt: Any) -> None:
    """Register the barrier with an imported TensorRT module, unless it has one already."""
    if trt.__name__.startswith("tensorrt_rtx"):
        raise Unavailable("TensorRT-RTX takes no plugins; use the `output` and `split` kinds.")
    if not hasattr(trt, "IPluginV3"):
        raise Unavailable(
            f"TensorRT {trt.__version__} takes no plugins written in Python; load the library from "
            "`fusionsplit plugin build`."
        )
    registry = trt.get_plugin_registry()
    with _registering:
        if any(each.name == NAME for each in registry.all_creators or ()):
            return
        # Inside a callback TensorRT would reduce this error to a failed build.
        nvrtc()
        _creators.append(_make_creator(trt))
        if not registry.register_creator(_creators[-1], ""):
            raise Unavailable(f"TensorRT {trt.__version__} refused to register the {NAME} plugin.")


def _make_creator(trt: Any) -> Any:
    plugin_class = _define_plugin(trt)

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name = NAME
            self.plugin_version = VERSION
            self.plugin_namespace = ""
            self.field_names = trt.PluginFieldCollection([])

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            return plugin_class(trt.DataType.FLOAT, None)

    return Creator()


def _define_plugin(trt: Any) -> Any:
    element_bytes = {getattr(trt.DataType, name): size for name, size in ELEMENT_BYTES.items()}

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
        def __init__(self, declared: Any, kernel: Kernel | None) -> None:
            for base in Plugin.__bases__:
                base.__init__(self)
            self.plugin_name = NAME
            self.plugin_version = VERSION
            self.plugin_namespace = ""
            self.num_outputs = 1
            #: The tensor's type in the network.
            self.declared = declared
            self.kernel = kernel

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        def clone(self) -> Any:
            return Plugin(self.declared, self.kernel)

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            self.declared = input_types[0]
            return [self.declared]

        def get_output_shapes(self, inputs: list[Any], shape_inputs: list[Any], builder: Any) -> list[Any]:
            return [inputs[0]]

        def supports_format_combination(self, position: int, tensors: list[Any], input_count: int) -> bool:
            tensor = tensors[position].desc
            size = element_bytes.get(tensor.type, 0)
            # Were the builder to quantise a float tensor here, the two sides could get different scales.
            exact = size > 1 or (size == 1 and tensor.type == self.declared)
            return exact and tensor.type == tensors[0].desc.type and tensor.format.name == "LINEAR"

        def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
            pass

        def get_fields_to_serialize(self) -> Any:
            # The C++ type itself: the bindings convert a list only while Python is calling TensorRT.
            return trt.PluginFieldCollection_(trt.PluginFieldCollection([]))

        def set_tactic(self, tactic: int) -> None:
            pass

        def attach_to_context(self, context: Any) -> Any:
            return Plugin(self.declared, load_kernel() or self.kernel)

        def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
            # The builder times plugins that it has attached to no context.
            self.kernel = self.kernel or load_kernel()

        def enqueue(
            self, tensors: list[Any], _: Any, inputs: list[int], outputs: list[int], __: int, stream: int
        ) -> None:
            if self.kernel is None:
                raise Unavailable(f"No CUDA context was current when TensorRT set the {NAME} plugin up.")
            size, dims = element_bytes[tensors[0].type], tensors[0].dims
            for axis in range(len(dims)):  # iterating over Dims ends in a slow C++ exception
                size *= dims[axis]
            self.kernel.launch(outputs[0], inputs[0], size, stream)

    return Plugin
