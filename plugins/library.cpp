// The two ways into TensorRT: the plugin registers itself when it is loaded, and it answers loadLibrary.
#include <NvInferRuntime.h>

#if defined(FUSIONSPLIT_V2) || NV_TENSORRT_MAJOR < 10
#include "plugin_v2.h"
#else
#include "plugin_v3.h"
#endif
#include "system.h"

#ifdef _WIN32
#define FUSIONSPLIT_EXPORT extern "C" __declspec(dllexport)
#else
#define FUSIONSPLIT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace fusionsplit {
namespace {

#if NV_TENSORRT_MAJOR < 10
using CreatorInterface = IPluginCreator;
#else
using CreatorInterface = IPluginCreatorInterface;
#endif

// Never destroyed: the registry may outlive this library's statics.
CreatorInterface* const& creator() {
    static CreatorInterface* const instance = new Creator;
    return instance;
}

bool registerIn(Library tensorrt) {
    IPluginRegistry* (*getRegistry)() = nullptr;
    if (!findFunction(tensorrt, "getPluginRegistry", getRegistry) || !getRegistry()) return false;
    getRegistry()->registerCreator(*creator(), "");
    return true;
}

// TensorRT is looked up by a file name that holds its major release: another release has another ABI, and a
// pip wheel's symbols are not global.
bool registerAtLoad() {
    bool found = false;
    for (char const* stem : {"nvinfer", "nvinfer_lean", "nvinfer_dispatch"}) {
        found |= registerIn(findLoadedLibrary(tensorrtFile(stem, NV_TENSORRT_MAJOR).c_str()));
    }
    // Under LD_PRELOAD, and in programs that load TensorRT late, this library comes first.
    std::string const file = tensorrtFile("nvinfer", NV_TENSORRT_MAJOR);
    if (found || registerIn(openLibrary(file.c_str()))) return true;
    complain("not registered: this library is built for " + file + ", which was not found");
    return false;
}

bool const registered = registerAtLoad();

}  // namespace
}  // namespace fusionsplit

FUSIONSPLIT_EXPORT void setLoggerFinder(void*) {}

#if NV_TENSORRT_MAJOR < 10
FUSIONSPLIT_EXPORT fusionsplit::CreatorInterface* const* getPluginCreators(int32_t& count) {
#else
FUSIONSPLIT_EXPORT fusionsplit::CreatorInterface* const* getCreators(int32_t& count) {
#endif
    count = 1;
    return &fusionsplit::creator();
}
