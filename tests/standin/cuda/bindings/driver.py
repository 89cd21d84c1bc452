"""A stand-in for the CUDA driver, in host memory."""

import ctypes

_blocks = {}


def _gives(*values):
    return lambda *arguments: (0, *values)


cuInit = cuCtxSetCurrent = cuCtxPushCurrent = cuCtxPopCurrent = cuCtxSynchronize = _gives()
cuStreamSynchronize = cuStreamDestroy = _gives()
cuDeviceGetCount = cuDeviceGet = cuDevicePrimaryCtxRetain = cuStreamCreate = _gives(1)
cuDriverGetVersion = _gives(13000)
cuDeviceGetName = _gives(b"stand-in GPU\0")
cuMemGetInfo = _gives(16 << 30, 16 << 30)


def cuMemAlloc(size):
    block = ctypes.create_string_buffer(size + 256)
    address = (ctypes.addressof(block) + 255) // 256 * 256
    _blocks[address] = block
    return 0, address


def cuMemFree(address):
    del _blocks[address]
    return (0,)


def cuMemsetD8Async(address, byte, size, stream):
    ctypes.memset(address, byte, size)
    return (0,)


def cuMemcpyHtoDAsync(target, source, size, stream=0):
    ctypes.memmove(target, source, size)
    return (0,)


cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = cuMemcpyHtoD = cuMemcpyDtoH = cuMemcpyHtoDAsync
