"""Checks that need no GPU, each run in a process of its own: two TensorRTs cannot share one."""

import ctypes
import sys

import pytest
from front_ends import TYPE_CODES, open_front_end

from fusionsplit.engine import kernel, python_plugin
from fusionsplit.errors import Unavailable


def barrier_creators(trt):
    return [each for each in trt.get_plugin_registry().all_creators if each.name == "FusionBarrier"]


def formats(name, include=None):
    front_end = open_front_end(name, include)
    for each in TYPE_CODES:
        assert front_end.supports(each, each, each, "LINEAR") == (each in front_end.types), each
    assert front_end.supports("FLOAT", "HALF", "HALF", "LINEAR")
    assert not front_end.supports("FLOAT", "FLOAT", "HALF", "LINEAR")
    assert not front_end.supports("HALF", "HALF", "HALF", "CHW2")
    assert not front_end.supports("FLOAT", "INT8", "INT8", "LINEAR")


def static_registration(library, creator_class):
    import tensorrt_lean as trt

    assert not barrier_creators(trt)
    ctypes.CDLL(library)
    python_plugin.register(trt)  # leaves the native plugin in place
    (creator,) = barrier_creators(trt)
    assert type(creator).__name__ == creator_class
    assert (creator.plugin_version, creator.plugin_namespace) == ("1", "")


def dynamic_registration(library, creator_class):
    import tensorrt_lean as trt

    registry = trt.get_plugin_registry()
    registry.deregister_library(registry.load_library(library))
    assert not barrier_creators(trt)
    assert registry.load_library(library) is not None
    assert [type(each).__name__ for each in barrier_creators(trt)] == [creator_class]


def other_release(library):
    import tensorrt_lean as trt

    ctypes.CDLL(library)
    assert not barrier_creators(trt)


def python_methods():
    front_end = open_front_end("python")
    trt, plugin = front_end.trt, front_end.plugin
    python_plugin.register(trt)
    assert len(barrier_creators(trt)) == 1

    # Through the C++ interface, as TensorRT asks.
    core = trt.IPluginV3.get_capability_interface(plugin, trt.PluginCapabilityType.CORE)
    assert (core.plugin_name, core.plugin_version, core.plugin_namespace) == ("FusionBarrier", "1", "")
    assert trt.IPluginV3.get_capability_interface(plugin, trt.PluginCapabilityType.BUILD).num_outputs == 1
    assert [len(each) for each in plugin.get_output_shapes([trt.DimsExprs(3)], [], None)] == [3]
    plugin.configure_plugin([trt.DynamicPluginTensorDesc()], [trt.DynamicPluginTensorDesc()])
    fields = plugin.get_fields_to_serialize()
    assert isinstance(fields, trt.PluginFieldCollection_) and len(fields) == 0
    plugin.set_tactic(0)
    with pytest.raises(Unavailable, match="No CUDA context"):
        plugin.enqueue([front_end.describe("FLOAT")], [], [16], [32], 0, 0)

    launches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel.Kernel, "launch", lambda self, *arguments: launches.append(arguments))
        patch.setattr(python_plugin, "load_kernel", lambda: kernel.Kernel(None, None, 1, 1, 1))
        enqueue = front_end.attach()
        patch.delattr(python_plugin, "load_kernel")  # enqueue must load nothing
        for type_name, shape in [
            ("FLOAT", ()),
            ("HALF", (3, 5)),
            ("INT64", (65536, 65536)),
            ("INT32", (2, 0)),
        ]:
            enqueue(type_name, shape, 16, 32, 7)
    assert launches == [(32, 16, size, 7) for size in (4, 30, 8 << 32, 0)]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
