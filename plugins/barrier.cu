// The barrier's kernel. It copies bytes, so it is exact for every type, and it is right on any grid.
#include "geometry.h"

namespace fusionsplit {

using Size = unsigned long long;

template <unsigned Bytes> struct WordOf;
template <> struct WordOf<16> { using Type = uint4; };
template <> struct WordOf<8> { using Type = unsigned long long; };
template <> struct WordOf<4> { using Type = unsigned; };
template <> struct WordOf<2> { using Type = unsigned short; };
template <> struct WordOf<1> { using Type = unsigned char; };

template <typename Word>
__device__ __forceinline__ void copyWords(Word* __restrict__ to, Word const* __restrict__ from, Size count) {
    constexpr Size tile = kThreads * kUnroll;
#pragma unroll 1
    for (Size first = blockIdx.x * tile + threadIdx.x; first < count; first += gridDim.x * tile) {
        Word held[kUnroll] = {};
#pragma unroll
        for (unsigned step = 0; step < kUnroll; ++step) {
            Size const index = first + step * kThreads;
            if (index < count) held[step] = from[index];
        }
#pragma unroll
        for (unsigned step = 0; step < kUnroll; ++step) {
            Size const index = first + step * kThreads;
            if (index < count) to[index] = held[step];
        }
    }
}

// Uses the widest word, up to Bytes, to which both pointers can be aligned together.
template <unsigned Bytes>
__device__ __forceinline__ void copy(char* to, char const* from, Size size) {
    if ((reinterpret_cast<Size>(to) ^ reinterpret_cast<Size>(from)) % Bytes != 0) {
        copy<(Bytes + 1) / 2>(to, from, size);
        return;
    }
    using Word = typename WordOf<Bytes>::Type;
    Size const toBoundary = (0 - reinterpret_cast<Size>(to)) % Bytes;
    Size const head = toBoundary < size ? toBoundary : size;
    Size const count = (size - head) / Bytes;
    copyWords(reinterpret_cast<Word*>(to + head), reinterpret_cast<Word const*>(from + head), count);
    if (blockIdx.x == 0) {
        Size const tail = head + count * Bytes + threadIdx.x;
        if (threadIdx.x < head) to[threadIdx.x] = from[threadIdx.x];
        if (tail < size) to[tail] = from[tail];
    }
}

static_assert(kThreads >= kWordBytes, "one block copies the bytes around the words, one per thread");

}  // namespace fusionsplit

extern "C" __global__ void __launch_bounds__(fusionsplit::kThreads)
    fusion_barrier(char* to, char const* from, unsigned long long size) {
    fusionsplit::copy<fusionsplit::kWordBytes>(to, from, size);
}
