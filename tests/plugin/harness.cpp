// Calls the native library's plugin in the order that TensorRT does, for ctypes. It needs no TensorRT.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <chrono>

using namespace nvinfer1;

#if defined(FUSIONSPLIT_V2) || NV_TENSORRT_MAJOR < 10
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
using Plugin = IPluginV2DynamicExt;

static Plugin* create(void* creator) {
    return static_cast<Plugin*>(static_cast<IPluginCreator*>(creator)->deserializePlugin("barrier", nullptr, 0));
}
static Plugin* attach(Plugin* plugin) {
    if (plugin->initialize() != 0) return nullptr;
    Plugin* const copy = plugin->clone();
    copy->attachToContext(nullptr, nullptr, nullptr);
    return copy;
}
static Plugin* runtime(Plugin* plugin) { return plugin; }
static bool supports(Plugin* plugin, DataType declared, PluginTensorDesc const* tensors) {
    if (plugin->getOutputDataType(0, &declared, 1) != declared) return false;
    Plugin* const copy = plugin->clone();
    return copy->supportsFormatCombination(0, tensors, 1, 1) && copy->supportsFormatCombination(1, tensors, 1, 1);
}
#else
using Plugin = IPluginV3;

static Plugin* create(void* creator) {
    return static_cast<IPluginCreatorV3One*>(creator)->createPlugin("barrier", nullptr, TensorRTPhase::kBUILD);
}
static IPluginV3OneRuntime* runtime(Plugin* plugin) {
    return static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}
static IPluginV3OneBuild* build(Plugin* plugin) {
    return static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}
static Plugin* attach(Plugin* plugin) {
    Plugin* const copy = runtime(plugin)->attachToContext(nullptr);
    PluginTensorDesc const tensor{};
    return runtime(copy)->onShapeChange(&tensor, 1, &tensor, 1) == 0 ? copy : nullptr;
}
static bool supports(Plugin* plugin, DataType declared, PluginTensorDesc const* tensors) {
    DataType output{};
    if (build(plugin)->getOutputDataTypes(&output, 1, &declared, 1) != 0 || output != declared) return false;
    DynamicPluginTensorDesc dynamic[2]{};
    dynamic[0].desc = tensors[0];
    dynamic[1].desc = tensors[1];
    IPluginV3OneBuild* const copy = build(plugin->clone());
    return copy->supportsFormatCombination(0, dynamic, 1, 1) && copy->supportsFormatCombination(1, dynamic, 1, 1);
}
#endif

static PluginTensorDesc describe(DataType type, TensorFormat format) {
    PluginTensorDesc tensor{};
    tensor.type = type;
    tensor.format = format;
    return tensor;
}

extern "C" Plugin* harness_create(char const* path) {
    void* const library = dlopen(path, RTLD_NOW);
    void* const entry = dlsym(library, NV_TENSORRT_MAJOR < 10 ? "getPluginCreators" : "getCreators");
    int32_t count = 0;
    return entry ? create(reinterpret_cast<void* const* (*)(int32_t&)>(entry)(count)[0]) : nullptr;
}

extern "C" Plugin* harness_attach(Plugin* plugin) { return attach(plugin); }

extern "C" int harness_supports(Plugin* plugin, DataType declared, DataType input, DataType output, TensorFormat format) {
    PluginTensorDesc const tensors[] = {describe(input, format), describe(output, format)};
    return supports(plugin, declared, tensors);
}

// The seconds that one call took, or -1 if one failed.
extern "C" double harness_enqueue(Plugin* plugin, DataType type, int rank, int64_t const* dims, void const* from,
                                  void* to, cudaStream_t stream, int repeats) {
    PluginTensorDesc tensor = describe(type, TensorFormat::kLINEAR);
    tensor.dims.nbDims = rank;
    for (int axis = 0; axis < rank; ++axis) tensor.dims.d[axis] = dims[axis];
    auto const start = std::chrono::steady_clock::now();
    for (int done = 0; done < repeats; ++done) {
        if (runtime(plugin)->enqueue(&tensor, &tensor, &from, &to, nullptr, stream) != 0) return -1;
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / repeats;
}
