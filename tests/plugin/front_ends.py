"""The Python plugin and the native one behind one interface, for the checks and benchmarks/copy_speed.py.

`attach()` gives what an execution context would hold, as a function
`enqueue(type, shape, source, destination, stream, repeats=1)` that returns the host seconds of one call.
"""

import ctypes
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace as Record

from fusionsplit import native
from fusionsplit.engine import python_plugin
from fusionsplit.engine.cuda import checked, driver

TYPE_CODES = {
    "FLOAT": 0,
    "HALF": 1,
    "INT8": 2,
    "INT32": 3,
    "BOOL": 4,
    "UINT8": 5,
    "FP8": 6,
    "BF16": 7,
    "INT64": 8,
}
FORMAT_CODES = {"LINEAR": 0, "CHW2": 1}
TYPES_OF_8 = {"FLOAT": 4, "HALF": 2, "INT32": 4, "INT8": 1}
TYPES_OF_10 = {**TYPES_OF_8, "INT64": 8, "BF16": 2, "FP8": 1}


class PythonFrontEnd:
    """Goes through the registry of TensorRT's lean runtime."""

    types = TYPES_OF_10

    def __init__(self):
        import tensorrt_lean as trt

        python_plugin.register(trt)
        creator = trt.get_plugin_registry().get_creator("FusionBarrier", "1", "")
        self.trt = trt
        self.name = f"Python plugin, TensorRT {trt.__version__} lean"
        self.plugin = creator.create_plugin("barrier", trt.PluginFieldCollection([]), trt.TensorRTPhase.BUILD)

    def describe(self, type_name, shape=()):
        tensor = self.trt.PluginTensorDesc()
        tensor.type = getattr(self.trt.DataType, type_name)
        tensor.dims = self.trt.Dims(list(shape))
        return tensor

    def supports(self, declared, input_type, output_type, layout):
        declared = getattr(self.trt.DataType, declared)
        assert self.plugin.get_output_data_types([declared]) == [declared]
        # The lean runtime has no TensorFormat with which to fill a real descriptor.
        types = [getattr(self.trt.DataType, each) for each in (input_type, output_type)]
        tensors = [Record(desc=Record(type=each, format=Record(name=layout))) for each in types]
        return all(self.plugin.clone().supports_format_combination(each, tensors, 1) for each in (0, 1))

    def attach(self):
        attached = self.plugin.attach_to_context(None)
        attached.on_shape_change([self.describe("FLOAT")], [self.describe("FLOAT")])

        def enqueue(type_name, shape, source, destination, stream, repeats=1):
            tensors = [self.describe(type_name, shape)]
            start = time.perf_counter()
            for _ in range(repeats):
                attached.enqueue(tensors, tensors, [source], [destination], 0, int(stream))
            return (time.perf_counter() - start) / repeats

        return enqueue


class NativeFrontEnd:
    """Builds the library, and harness.cpp to call it."""

    def __init__(self, include=None, interface=None):
        headers = native.find_headers(include)
        interface = interface or ("v2" if headers.major < 10 else "v3")
        self.types = TYPES_OF_8 if headers.major < 10 else TYPES_OF_10
        self.name = f"native {interface} plugin, {headers.major}.{headers.minor} headers"
        with tempfile.TemporaryDirectory() as folder:
            library = native.build_library(Path(folder, "barrier.so"), include=include, interface=interface)
            command = [
                *native.find_compiler(),
                *native.library_flags(headers),
                f"-DFUSIONSPLIT_{interface.upper()}",
            ]
            source = Path(__file__).with_name("harness.cpp")
            subprocess.run([*command, source, "-ldl", "-o", f"{folder}/harness.so"], check=True)
            self.harness = ctypes.CDLL(f"{folder}/harness.so")
            self.harness.harness_create.restype = self.harness.harness_attach.restype = ctypes.c_void_p
            self.harness.harness_enqueue.restype = ctypes.c_double
            self.plugin = ctypes.c_void_p(self.harness.harness_create(bytes(library)))
        assert self.plugin

    def supports(self, declared, input_type, output_type, layout):
        types = (TYPE_CODES[each] for each in (declared, input_type, output_type))
        return bool(self.harness.harness_supports(self.plugin, *types, FORMAT_CODES[layout]))

    def attach(self):
        attached = ctypes.c_void_p(self.harness.harness_attach(self.plugin))
        if not attached:
            raise RuntimeError("The plugin could not load its kernel.")

        def enqueue(type_name, shape, source, destination, stream, repeats=1):
            dims = (ctypes.c_int64 * len(shape))(*shape)
            pointers = (ctypes.c_void_p(int(each)) for each in (source, destination, stream))
            seconds = self.harness.harness_enqueue(
                attached, TYPE_CODES[type_name], len(shape), dims, *pointers, repeats
            )
            assert seconds >= 0, "enqueue failed"
            return seconds

        return enqueue


def open_front_end(name, include=None):
    """`name` is "python", "native", "v2" or "v3"."""
    if name == "python":
        return PythonFrontEnd()
    return NativeFrontEnd(include and Path(include), None if name == "native" else name)


@contextmanager
def allocated(size):
    address = int(checked(driver().cuMemAlloc(max(size, 1))))
    try:
        yield address
    finally:
        driver().cuMemFree(address)


def fill_repeating(address, size, pattern):
    """Upload once and double on the GPU, which is quick for gigabytes."""
    filled = min(size, pattern.nbytes)
    checked(driver().cuMemcpyHtoD(address, pattern.ctypes.data, filled))
    while filled < size:
        step = min(filled, size - filled)
        checked(driver().cuMemcpyDtoD(address + filled, address, step))
        filled += step
    checked(driver().cuCtxSynchronize())


def new_stream():
    return checked(driver().cuStreamCreate(int(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)))


def capture(stream, work):
    cuda = driver()
    checked(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    try:
        work()
    finally:
        graph = checked(cuda.cuStreamEndCapture(stream))
    return graph
