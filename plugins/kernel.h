#pragma once

#include <cstdint>

namespace fusionsplit {

// The kernel, as loaded into one CUDA context. Copies of this object share the loaded code.
class Kernel {
public:
    // Binds to the current context, loading the code on that context's first call. On a thread with no
    // context, keeps the binding that it has.
    bool load() noexcept;

    // Only launches, so a stream that is being captured can take it.
    bool launch(void* to, void const* from, std::uint64_t size, void* stream) const noexcept;

private:
    void* mContext = nullptr;
    void* mFunction = nullptr;
};

}  // namespace fusionsplit
