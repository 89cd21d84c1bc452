// The barrier as an IPluginV3: for TensorRT 10 and 11.
#pragma once

#include <new>

#include "barrier.h"

#if NV_TENSORRT_MAJOR < 10
#error "The V3 interface needs TensorRT 10 or newer."
#endif

namespace fusionsplit {

using namespace nvinfer1;

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
public:
    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }
    Plugin* copy() const noexcept { return new (std::nothrow) Plugin(*this); }
    IPluginV3* clone() noexcept override { return copy(); }

    char const* getPluginName() const noexcept override { return kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    char const* getPluginNamespace() const noexcept override { return ""; }

    int32_t getNbOutputs() const noexcept override { return 1; }
    int32_t getOutputDataTypes(DataType* outputs, int32_t, DataType const* inputs, int32_t) const noexcept override {
        outputs[0] = mBarrier.declare(inputs[0]);
        return 0;
    }
    int32_t getOutputShapes(DimsExprs const* inputs, int32_t, DimsExprs const*, int32_t, DimsExprs* outputs, int32_t,
                            IExprBuilder&) noexcept override {
        outputs[0] = inputs[0];
        return 0;
    }
    bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const* tensors, int32_t,
                                   int32_t) noexcept override {
        return mBarrier.supports(tensors[position].desc, tensors[0].desc);
    }
    int32_t configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*,
                            int32_t) noexcept override {
        return 0;
    }

    PluginFieldCollection const* getFieldsToSerialize() noexcept override { return noFields(); }
    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
        Plugin* const attached = copy();
        // A failure is reported by onShapeChange, which can return one.
        if (attached) attached->mBarrier.load();
        return attached;
    }
    int32_t onShapeChange(PluginTensorDesc const*, int32_t, PluginTensorDesc const*, int32_t) noexcept override {
        return mBarrier.load();
    }
    int32_t enqueue(PluginTensorDesc const* tensors, PluginTensorDesc const*, void const* const* inputs,
                    void* const* outputs, void*, cudaStream_t stream) noexcept override {
        return mBarrier.copy(tensors[0], inputs[0], outputs[0], stream);
    }

private:
    Barrier mBarrier;
};

class Creator final : public IPluginCreatorV3One {
public:
    char const* getPluginName() const noexcept override { return kName; }
    char const* getPluginVersion() const noexcept override { return kVersion; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    PluginFieldCollection const* getFieldNames() noexcept override { return noFields(); }
    IPluginV3* createPlugin(char const*, PluginFieldCollection const*, TensorRTPhase) noexcept override {
        return new (std::nothrow) Plugin;
    }
};

}  // namespace fusionsplit
