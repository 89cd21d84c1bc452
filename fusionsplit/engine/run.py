"""Running engines: one stage, and the stages of a model in turn."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Iterable, Mapping, Union

import numpy as np

from fusionsplit.engine import compat
from fusionsplit.engine.compat import TensorRTError
from fusionsplit.engine.cuda import Buffer, CudaError, checked, driver
from fusionsplit.engine.tensors import DeviceTensor, convert, download, numpy_type, upload

Tensor = Union[np.ndarray, DeviceTensor]

#: All-ones is NaN in every float type. Integers and bools get a byte that no kernel means to write.
FLOAT_POISON, OTHER_POISON = 0xFF, 0x7B
#: TensorRT's kernels may assume this much of a tensor's address.
ALIGNMENT = 256


class StageEngine:
    """One engine, with a context for each of its profiles."""

    def __init__(self, runtime: Any, serialized: Any, stream: int) -> None:
        self._engine = runtime.deserialize_cuda_engine(serialized)
        if self._engine is None:
            raise TensorRTError("The engine could not be deserialised.")
        engine, self._stream = self._engine, stream
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._types = {name: numpy_type(engine.get_tensor_dtype(name)) for name in names}
        self._inputs = [name for name in names if engine.get_tensor_mode(name).name == "INPUT"]
        self._outputs = [name for name in names if name not in self._inputs]
        self._on_host = {name for name in names if engine.get_tensor_location(name).name == "HOST"}
        self._on_host.update(filter(engine.is_shape_inference_io, self._inputs))
        self._buffers: dict[str, Buffer] = defaultdict(Buffer)
        self._retired: list[Buffer] = []
        self._activations: Buffer | None = None
        self._contexts: list[Any] = []
        self._allocators: dict[str, Any] = {}
        self._host_inputs: dict[str, np.ndarray] = {}

    def create_contexts(self, user_memory: bool) -> None:
        # Before 10, a profile belongs to one context at a time.
        self._destroy_contexts()
        self._activations = Buffer() if user_memory else None
        for profile in range(self._engine.num_optimization_profiles):
            self._contexts.append(compat.create_context(self._engine, user_memory))
            if self._contexts[-1] is None:
                raise TensorRTError(f"No context could be created for profile {profile}.")
            if profile and not self._contexts[-1].set_optimization_profile_async(profile, self._stream):
                raise TensorRTError(f"The context could not select profile {profile}.")
        checked(driver().cuStreamSynchronize(self._stream))

    def enqueue(self, profile: int, tensors: Mapping[str, Tensor], poison: bool) -> dict[str, Tensor]:
        context = self._contexts[profile]
        if poison:
            self._move_buffers()
        for name in self._inputs:
            self._bind_input(context, name, tensors[compat.onnx_name(name, tensors)])
        outputs = {name: self._bind_output(context, name, poison) for name in self._outputs}
        if self._activations is not None:
            size = compat.device_memory_size(self._engine)
            compat.set_device_memory(context, self._activations.reserve(size), size)
            if poison:
                self._activations.fill(FLOAT_POISON, self._stream)
        if not context.execute_async_v3(self._stream):
            raise TensorRTError("The enqueue failed.")
        if not self._on_host.isdisjoint(outputs) or any(tensor is None for tensor in outputs.values()):
            checked(driver().cuStreamSynchronize(self._stream))
        return {name: self._allocated(name) if tensor is None else tensor for name, tensor in outputs.items()}

    def close(self) -> None:
        self._destroy_contexts()
        self._engine = None
        for buffer in (*self._buffers.values(), *self._retired):
            buffer.free()

    def _move_buffers(self) -> None:
        """Callers bind other memory from run to run. An engine that kept an old address must not get by."""
        for buffer in self._retired:
            buffer.free()
        self._retired = list(self._buffers.values())
        self._buffers.clear()
        self._allocators.clear()
        for buffer in self._retired:
            buffer.fill(FLOAT_POISON, self._stream)

    def _destroy_contexts(self) -> None:
        self._contexts.clear()
        if self._activations is not None:
            self._activations.free()

    def _bind_input(self, context: Any, name: str, tensor: Tensor) -> None:
        dtype = self._types[name]
        if isinstance(tensor, DeviceTensor) and (name in self._on_host or tensor.dtype != dtype):
            tensor = download(tensor, self._stream)
        if isinstance(tensor, DeviceTensor):
            address = self._aligned(name, tensor)
        elif name in self._on_host:
            self._host_inputs[name] = convert(name, tensor, dtype)
            address = self._host_inputs[name].ctypes.data
        else:
            address = upload(name, tensor, dtype, self._buffers[name], self._stream).address
        context.set_tensor_address(name, address)
        if not context.set_input_shape(name, tensor.shape):
            raise TensorRTError(f"The context refused the shape {list(tensor.shape)} for {name}.")

    def _aligned(self, name: str, tensor: DeviceTensor) -> int:
        if tensor.address and not tensor.address % ALIGNMENT:
            return tensor.address
        address = self._buffers[name].reserve(tensor.nbytes)
        if tensor.nbytes:
            checked(driver().cuMemcpyDtoDAsync(address, tensor.address, tensor.nbytes, self._stream))
        return address

    def _bind_output(self, context: Any, name: str, poison: bool) -> Tensor | None:
        """None when the shape depends on the data, and is known only after the run."""
        try:
            shape, dtype = tuple(context.get_tensor_shape(name)), self._types[name]
        except ValueError:  # the length of invalid Dims is negative
            raise TensorRTError(f"The shape of {name} could not be computed.") from None
        if min(shape, default=0) < 0:
            if name not in self._allocators:
                self._allocators[name] = _output_allocator(self._buffers[name])
            context.set_output_allocator(name, self._allocators[name])
            return None
        if name in self._on_host:
            array = np.zeros(shape, dtype)
            context.set_tensor_address(name, array.ctypes.data)
            return array
        buffer = self._buffers[name]
        tensor = DeviceTensor(buffer.reserve(DeviceTensor(0, shape, dtype).nbytes), shape, dtype)
        if poison:
            buffer.fill(FLOAT_POISON if dtype.kind == "f" else OTHER_POISON, self._stream)
        context.set_tensor_address(name, tensor.address)
        return tensor

    def _allocated(self, name: str) -> DeviceTensor:
        return DeviceTensor(self._buffers[name].address, self._allocators[name].shape, self._types[name])


class Pipeline:
    """The stages of a model, on one stream. Tensors between stages stay on the GPU."""

    def __init__(self, engines: Iterable[Any]) -> None:
        self._runtime = compat.tensorrt().Runtime(compat.logger())
        self.stream = int(checked(driver().cuStreamCreate(1)))  # CU_STREAM_NON_BLOCKING
        self._stages: list[StageEngine] = []
        try:
            for serialized in engines:
                self._stages.append(StageEngine(self._runtime, serialized, self.stream))
        except BaseException:
            self.close()
            raise

    def create_contexts(self, user_memory: bool = False) -> None:
        for stage in self._stages:
            stage.create_contexts(user_memory)

    def enqueue(self, profile: int, inputs: Mapping[str, Tensor], poison: bool = False) -> dict[str, Tensor]:
        tensors = dict(inputs)
        for stage in self._stages:
            tensors.update(stage.enqueue(profile, tensors, poison))
        return tensors

    def run(
        self, profile: int, inputs: Mapping[str, Tensor], outputs: Iterable[str], poison: bool = False
    ) -> dict[str, np.ndarray]:
        tensors = self.enqueue(profile, inputs, poison)
        results = {}
        for name in outputs:
            if name not in tensors:
                raise TensorRTError(f"The engine has no output {name}.")
            tensor = tensors[name]
            results[name] = download(tensor, self.stream) if isinstance(tensor, DeviceTensor) else tensor
        checked(driver().cuStreamSynchronize(self.stream))
        return results

    def close(self) -> None:
        """Contexts, then engines, then the runtime: TensorRT allows no other order."""
        if self._runtime is not None:
            for stage in self._stages:
                stage.close()
            self._stages.clear()
            self._runtime = None
            driver().cuStreamDestroy(self.stream)


def _output_allocator(buffer: Buffer) -> Any:
    base: Any = compat.tensorrt().IOutputAllocator

    class Allocator(base):
        shape: tuple[int, ...] = ()

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                return buffer.reserve(size)
            except CudaError:
                return 0

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, _: int) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()
