// Enough of CUDA to run the .cu files on the host. Each thread of a block is a fiber.
//
// A warp runs as far as it can before the next one starts, and so does a lane within its warp.
// That is the schedule most likely to expose a missing barrier, and `reversed` mirrors it.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstring>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static

using std::copysign, std::erfc, std::exp, std::fabs, std::fmax, std::fmin, std::frexp, std::ldexp, std::sqrt;
using std::max, std::memcpy, std::min;

struct Dim { unsigned x; };
extern Dim threadIdx, blockIdx, blockDim, gridDim;

// Both take the caller's line, so that threads meeting at different calls are an error.
void block_barrier(int line);
const unsigned long long* warp_exchange(unsigned long long value, int line);

template <class Value>
Value shuffle(unsigned mask, Value value, int source, int line) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  memcpy(&value, warp_exchange(bits, mask == 0xffffffffu ? line : -1) + source, sizeof value);
  return value;
}

inline unsigned ballot(unsigned mask, bool vote, int line) {
  const unsigned long long* votes = warp_exchange(vote, mask == 0xffffffffu ? line : -1);
  unsigned result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= unsigned(votes[lane]) << lane;
  return result;
}

#define __syncthreads() block_barrier(__LINE__)
#define __syncwarp() warp_exchange(0, __LINE__)
#define __ballot_sync(mask, vote) ballot(mask, vote, __LINE__)
#define __any_sync(mask, vote) (ballot(mask, vote, __LINE__) != 0)
#define __shfl_xor_sync(mask, value, flip) shuffle(mask, value, (threadIdx.x % 32) ^ (flip), __LINE__)
#define __shfl_sync(mask, value, source, width) \
  shuffle(mask, value, threadIdx.x % 32 / (width) * (width) + unsigned(source) % (width), __LINE__)

inline void __threadfence() {}
inline int __ffs(unsigned bits) { return __builtin_ffs(int(bits)); }
inline unsigned atomicAdd(unsigned* address, unsigned step) { return (*address += step) - step; }

template <class To, class From>
To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline float half_to_float(unsigned short bits) { return float(bits_as<_Float16>(bits)); }
inline unsigned short float_to_half(float value) { return bits_as<unsigned short>(_Float16(value)); }

// Calls a kernel on arguments laid out as cuLaunchKernel takes them.
template <class... Parameters>
void unpack(void (*kernel)(Parameters...), void** arguments) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<Parameters*>(*arguments++)...};  // braces evaluate left to right
}
