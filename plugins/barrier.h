// What the barrier does, whichever plugin interface presents it to TensorRT.
#pragma once

#include <NvInferRuntime.h>

#include "kernel.h"

namespace fusionsplit {

constexpr char const* kName = "FusionBarrier";
constexpr char const* kVersion = "1";

// 0 for a type that the barrier does not take.
inline unsigned elementBytes(nvinfer1::DataType type) noexcept {
    using nvinfer1::DataType;
    switch (type) {
    case DataType::kFLOAT:
    case DataType::kINT32: return 4;
    case DataType::kHALF: return 2;
    case DataType::kINT8: return 1;
#if NV_TENSORRT_MAJOR >= 10
    case DataType::kINT64: return 8;
    case DataType::kBF16: return 2;
    case DataType::kFP8: return 1;
#endif
    default: return 0;
    }
}

inline nvinfer1::PluginFieldCollection const* noFields() noexcept {
    static nvinfer1::PluginFieldCollection const fields{};
    return &fields;
}

class Barrier {
public:
    // Takes note of the tensor's type in the network, which is also the output's.
    nvinfer1::DataType declare(nvinfer1::DataType type) const noexcept { return mDeclared = type; }

    bool supports(nvinfer1::PluginTensorDesc const& tensor, nvinfer1::PluginTensorDesc const& input) const noexcept {
        unsigned const bytes = elementBytes(tensor.type);
        // Were the builder to quantise a float tensor here, the two sides could get different scales.
        bool const quantised = bytes == 1 && tensor.type != mDeclared;
        // Vectorised layouts are padded, so their size does not follow from the dimensions.
        return bytes != 0 && !quantised && tensor.type == input.type
            && tensor.format == nvinfer1::TensorFormat::kLINEAR;
    }

    int32_t load() noexcept { return mKernel.load() ? 0 : -1; }

    int32_t copy(nvinfer1::PluginTensorDesc const& tensor, void const* from, void* to, void* stream) const noexcept {
        std::uint64_t size = elementBytes(tensor.type);
        if (size == 0 || tensor.dims.nbDims < 0) return -1;
        for (int32_t axis = 0; axis < tensor.dims.nbDims; ++axis) {
            if (tensor.dims.d[axis] < 0) return -1;
            size *= static_cast<std::uint64_t>(tensor.dims.d[axis]);
        }
        return mKernel.launch(to, from, size, stream) ? 0 : -1;
    }

private:
    Kernel mKernel;
    mutable nvinfer1::DataType mDeclared = nvinfer1::DataType::kFLOAT;
};

}  // namespace fusionsplit
