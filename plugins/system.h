// Finding the driver and TensorRT at run time: the plugin links to neither.
#pragma once

#include <cstdio>
#include <string>

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace fusionsplit {

#ifdef _WIN32
using Library = HMODULE;
constexpr char const* kDriverFile = "nvcuda.dll";

inline std::string tensorrtFile(std::string const& stem, int major) {
    return stem + (major < 10 ? "" : "_" + std::to_string(major)) + ".dll";
}
inline Library openLibrary(char const* file) { return LoadLibraryA(file); }
inline Library findLoadedLibrary(char const* file) { return GetModuleHandleA(file); }
inline void* findAddress(Library library, char const* name) {
    return reinterpret_cast<void*>(GetProcAddress(library, name));
}
#else
using Library = void*;
constexpr char const* kDriverFile = "libcuda.so.1";

inline std::string tensorrtFile(std::string const& stem, int major) {
    return "lib" + stem + ".so." + std::to_string(major);
}
inline Library openLibrary(char const* file) { return dlopen(file, RTLD_LAZY); }
inline Library findLoadedLibrary(char const* file) { return dlopen(file, RTLD_LAZY | RTLD_NOLOAD); }
inline void* findAddress(Library library, char const* name) { return dlsym(library, name); }
#endif

template <typename Function>
bool findFunction(Library library, char const* name, Function*& function) {
    function = library ? reinterpret_cast<Function*>(findAddress(library, name)) : nullptr;
    return function != nullptr;
}

// Static registration hands a plugin no logger.
inline void complain(std::string const& message) { std::fprintf(stderr, "FusionBarrier: %s\n", message.c_str()); }

}  // namespace fusionsplit
