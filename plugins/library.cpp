// The two ways into TensorRT: the plugin registers itself when it is loaded, and it answers loadLibrary.
#include <NvInferRuntime.h>

#include <mutex>
#include <vector>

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

// Registers the plugin in every TensorRT runtime of the process: full, lean and dispatch.
class Registration {
public:
    // TensorRT is looked up by a file name that holds its major release: another release has another ABI,
    // and a pip wheel's symbols are not global.
    Registration() {
        bool found = false;
        for (char const* stem : {"nvinfer", "nvinfer_lean", "nvinfer_dispatch"}) {
            found |= enter(findLoadedLibrary(tensorrtFile(stem, NV_TENSORRT_MAJOR).c_str()));
        }
        // Under LD_PRELOAD, and in programs that load TensorRT late, this library comes first.
        std::string const file = tensorrtFile("nvinfer", NV_TENSORRT_MAJOR);
        if (!found && !enter(openLibrary(file.c_str()))) {
            complain("not registered: this library is built for " + file + ", which was not found");
        }
    }

    void withdraw() {
        std::lock_guard<std::mutex> const lock(mMutex);
        for (IPluginRegistry* registry : mRegistries) registry->deregisterCreator(*creator());
        mRegistries.clear();
    }

private:
    bool enter(Library tensorrt) {
        IPluginRegistry* (*getRegistry)() = nullptr;
        IPluginRegistry* const registry = findFunction(tensorrt, "getPluginRegistry", getRegistry) ? getRegistry() : nullptr;
        if (registry && registry->registerCreator(*creator(), "")) mRegistries.push_back(registry);
        return registry != nullptr;
    }

    std::mutex mMutex;
    std::vector<IPluginRegistry*> mRegistries;
} registration;

}  // namespace
}  // namespace fusionsplit

FUSIONSPLIT_EXPORT void setLoggerFinder(void*) {}

#if NV_TENSORRT_MAJOR < 10
FUSIONSPLIT_EXPORT fusionsplit::CreatorInterface* const* getPluginCreators(int32_t& count) {
#else
FUSIONSPLIT_EXPORT fusionsplit::CreatorInterface* const* getCreators(int32_t& count) {
#endif
    // loadLibrary has just loaded this library, and fails if it finds the creator registered already.
    fusionsplit::registration.withdraw();
    count = 1;
    return &fusionsplit::creator();
}
