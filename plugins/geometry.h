// How the kernel is launched. The Python plugin reads these lines too, so each stays a plain number.
#pragma once

namespace fusionsplit {

constexpr unsigned kThreads = 256;
// The words that a thread loads before it stores any.
constexpr unsigned kUnroll = 2;
constexpr unsigned kWordBytes = 16;
// A launch has one block per kThreads * kUnroll * kWordBytes bytes, and at most this many.
constexpr unsigned kMaxBlocks = 1048576;

}  // namespace fusionsplit
