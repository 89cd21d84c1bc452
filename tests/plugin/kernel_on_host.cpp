// Runs barrier.cu on the CPU, one thread after another, to check its indexing without a GPU.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;

#include "barrier.cu"

// Each buffer ends with its allocation, so that AddressSanitizer sees an access past it.
static bool copies(size_t size, size_t fromOffset, size_t toOffset, unsigned blocks) {
    char* const from = static_cast<char*>(std::malloc(fromOffset + size));
    char* const to = static_cast<char*>(std::calloc(toOffset + size, 1));
    for (size_t index = 0; index < fromOffset + size; ++index) from[index] = static_cast<char>(1 + index % 251);
    gridDim.x = blocks;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        for (threadIdx.x = 0; threadIdx.x < fusionsplit::kThreads; ++threadIdx.x) {
            fusion_barrier(to + toOffset, from + fromOffset, size);
        }
    }
    char const untouched[16] = {};
    bool const right = !std::memcmp(to + toOffset, from + fromOffset, size) && !std::memcmp(to, untouched, toOffset);
    std::free(from);
    std::free(to);
    return right;
}

int main() {
    size_t const tile = fusionsplit::kThreads * fusionsplit::kUnroll * fusionsplit::kWordBytes;
    for (size_t size : std::initializer_list<size_t>{1, 2, 15, 16, 17, 47, tile - 1, tile, 3 * tile + 21}) {
        for (size_t offsets = 0; offsets < 16 * 16; ++offsets) {
            for (unsigned blocks : {1, 2, 5}) {
                if (copies(size, offsets / 16, offsets % 16, blocks)) continue;
                std::printf("wrong: %zu bytes, offsets %zu and %zu, %u blocks\n", size, offsets / 16, offsets % 16, blocks);
                return 1;
            }
        }
    }
}
