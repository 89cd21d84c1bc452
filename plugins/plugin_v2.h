// The barrier as an IPluginV2DynamicExt: for TensorRT 8, and for onnxruntime before 1.22.
#pragma once

#include <new>
#include <string>

#include "barrier.h"

// TensorRT 10 deprecates this interface.
#ifdef _MSC_VER
#pragma warning(disable : 4996)
#else
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#pragma GCC diagnostic ignored "-Woverloaded-virtual"
#endif

namespace fusionsplit {

using namespace nvinfer1;

class Plugin final : public IPluginV2DynamicExt {
public:
    char const* getPluginType() const noexcept override { return kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    char const* getPluginNamespace() const noexcept override { return mNamespace.c_str(); }
    void setPluginNamespace(char const* name) noexcept override { mNamespace = name ? name : ""; }
    IPluginV2DynamicExt* clone() const noexcept override { return new (std::nothrow) Plugin(*this); }
    void destroy() noexcept override { delete this; }
    size_t getSerializationSize() const noexcept override { return 0; }
    void serialize(void*) const noexcept override {}

    int32_t getNbOutputs() const noexcept override { return 1; }
    DataType getOutputDataType(int32_t, DataType const* inputs, int32_t) const noexcept override {
        return mBarrier.declare(inputs[0]);
    }
    DimsExprs getOutputDimensions(int32_t, DimsExprs const* inputs, int32_t, IExprBuilder&) noexcept override {
        return inputs[0];
    }
    bool supportsFormatCombination(int32_t position, PluginTensorDesc const* tensors, int32_t, int32_t) noexcept override {
        return mBarrier.supports(tensors[position], tensors[0]);
    }
    size_t getWorkspaceSize(PluginTensorDesc const*, int32_t, PluginTensorDesc const*, int32_t) const noexcept override {
        return 0;
    }

    // The builder and the runtime each call only some of these three on the copy that they enqueue.
    int32_t initialize() noexcept override { return mBarrier.load(); }
    void attachToContext(cudnnContext*, cublasContext*, IGpuAllocator*) noexcept override { mBarrier.load(); }
    void configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*, int32_t) noexcept override {
        mBarrier.load();
    }
    void terminate() noexcept override {}

    int32_t enqueue(PluginTensorDesc const* tensors, PluginTensorDesc const*, void const* const* inputs,
                    void* const* outputs, void*, cudaStream_t stream) noexcept override {
        return mBarrier.copy(tensors[0], inputs[0], outputs[0], stream);
    }

private:
    Barrier mBarrier;
    std::string mNamespace;
};

class Creator final : public IPluginCreator {
public:
    char const* getPluginName() const noexcept override { return kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    char const* getPluginNamespace() const noexcept override { return mNamespace.c_str(); }
    void setPluginNamespace(char const* name) noexcept override { mNamespace = name ? name : ""; }
    PluginFieldCollection const* getFieldNames() noexcept override { return noFields(); }

    IPluginV2* createPlugin(char const*, PluginFieldCollection const*) noexcept override {
        auto* const plugin = new (std::nothrow) Plugin;
        if (plugin) plugin->setPluginNamespace(mNamespace.c_str());
        return plugin;
    }
    IPluginV2* deserializePlugin(char const* name, void const*, size_t) noexcept override {
        return createPlugin(name, nullptr);
    }

private:
    std::string mNamespace;
};

}  // namespace fusionsplit
