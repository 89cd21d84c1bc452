#include "kernel.h"

#include <map>
#include <mutex>

#include "geometry.h"
#include "images.h"  // written by `fusionsplit plugin build`
#include "system.h"

namespace fusionsplit {
namespace {

constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;

// The part of cuda.h that is used here.
struct Driver {
    int (*getErrorName)(int, char const**);
    int (*getContext)(void**);
    int (*getContextId)(void*, unsigned long long*);  // null before CUDA 12
    int (*pushContext)(void*);
    int (*popContext)(void**);
    int (*getDevice)(int*);
    int (*getAttribute)(int*, int, int);
    int (*loadModule)(void**, void const*);
    int (*getFunction)(void**, void*, char const*);
    int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);
    bool found;
};

Driver findDriver() {
    Library const library = openLibrary(kDriverFile);
    Driver cuda{};
    findFunction(library, "cuCtxGetId", cuda.getContextId);
    cuda.found = findFunction(library, "cuGetErrorName", cuda.getErrorName)
        && findFunction(library, "cuCtxGetCurrent", cuda.getContext)
        && findFunction(library, "cuCtxPushCurrent_v2", cuda.pushContext)
        && findFunction(library, "cuCtxPopCurrent_v2", cuda.popContext)
        && findFunction(library, "cuCtxGetDevice", cuda.getDevice)
        && findFunction(library, "cuDeviceGetAttribute", cuda.getAttribute)
        && findFunction(library, "cuModuleLoadData", cuda.loadModule)
        && findFunction(library, "cuModuleGetFunction", cuda.getFunction)
        && findFunction(library, "cuLaunchKernel", cuda.launch);
    if (!cuda.found) complain(std::string("cannot load NVIDIA's driver, ") + kDriverFile);
    return cuda;
}

Driver const& driver() {
    static Driver const cuda = findDriver();
    return cuda;
}

bool succeeded(int status, char const* action) {
    if (status == 0) return true;
    char const* name = nullptr;
    driver().getErrorName(status, &name);
    complain(std::string("cannot ") + action + ": CUDA error " + std::to_string(status) + " " + (name ? name : ""));
    return false;
}

// A cubin runs on its own architecture and on later minor ones. The driver compiles the PTX for the rest.
void const* imageFor(int major, int minor) {
    void const* image = kPtx;
    for (Cubin const& cubin : kCubins) {
        if (cubin.architecture / 10 == major && cubin.architecture % 10 <= minor) image = cubin.code;
    }
    return image;
}

void* loadFunction() {
    Driver const& cuda = driver();
    int device = 0, major = 0, minor = 0;
    void* module = nullptr;
    void* function = nullptr;
    bool const loaded = succeeded(cuda.getDevice(&device), "find the GPU")
        && succeeded(cuda.getAttribute(&major, kCapabilityMajor, device), "query the GPU")
        && succeeded(cuda.getAttribute(&minor, kCapabilityMinor, device), "query the GPU")
        && succeeded(cuda.loadModule(&module, imageFor(major, minor)), "load the kernel, built by " FUSIONSPLIT_NVRTC)
        && succeeded(cuda.getFunction(&function, module, "fusion_barrier"), "find the kernel");
    return loaded ? function : nullptr;
}

}  // namespace

bool Kernel::load() noexcept {
    Driver const& cuda = driver();
    void* context = nullptr;
    if (!cuda.found || cuda.getContext(&context) != 0 || !context) return mFunction != nullptr;

    // After a reset a context has its old address and none of its old code, but a new id.
    unsigned long long id = reinterpret_cast<std::uintptr_t>(context);
    if (cuda.getContextId && !succeeded(cuda.getContextId(context, &id), "query the context")) return false;

    // Never destroyed: other threads may still be here while the process exits.
    static auto& mutex = *new std::mutex;
    static auto& functions = *new std::map<unsigned long long, void*>;
    std::lock_guard<std::mutex> const lock(mutex);
    void*& function = functions[id];
    if (!function) function = loadFunction();
    mContext = context;
    mFunction = function;
    return function != nullptr;
}

bool Kernel::launch(void* to, void const* from, std::uint64_t size, void* stream) const noexcept {
    if (size == 0 || to == from) return true;
    if (!mFunction) {
        complain("the kernel is not loaded: no CUDA context was current when TensorRT set the plugin up");
        return false;
    }
    Driver const& cuda = driver();
    // A thread that has made no CUDA call yet has no context.
    void* current = nullptr;
    cuda.getContext(&current);
    bool const borrowed = current != mContext;
    if (borrowed && !succeeded(cuda.pushContext(mContext), "enter the context")) return false;

    std::uint64_t const tiles = (size - 1) / (kThreads * kUnroll * kWordBytes) + 1;
    unsigned const blocks = tiles < kMaxBlocks ? static_cast<unsigned>(tiles) : kMaxBlocks;
    void* arguments[] = {&to, &from, &size};
    int const status = cuda.launch(mFunction, blocks, 1, 1, kThreads, 1, 1, 0, stream, arguments, nullptr);
    if (borrowed) cuda.popContext(&current);
    return succeeded(status, "launch the kernel");
}

}  // namespace fusionsplit
