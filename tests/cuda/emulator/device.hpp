// Enough of CUDA to run the .cu files on the host. Each thread of a block is a fiber.
//
// A warp runs as far as it can before the next one starts, and so does a lane within its warp.
// That is the schedule most likely to expose a missing barrier, and `reversed` mirrors it.
#pragma once
#include <algorithm>
#include <math.h>  // with overloads for float, as in CUDA
#include <cstring>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static

using std::exchange, std::max, std::memcpy, std::min;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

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

#define __shfl_down_sync(mask, value, distance) \
  shuffle(mask, value, threadIdx.x % 32 + (threadIdx.x % 32 + (distance) < 32 ? (distance) : 0), __LINE__)

// Inlined, a load could be repeated by the compiler, and traffic.cpp would count it twice.
template <class Value> [[gnu::noipa]] Value __ldg(const Value* address) { return *address; }
template <class Value> Value __ldcg(const Value* address) { return *address; }
inline void __threadfence() {}
inline void prefetch(const void*) {}
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline int __ffs(unsigned bits) { return __builtin_ffs(int(bits)); }

template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
Integer atomicAdd(Integer* address, Integer step) { return (*address += step) - step; }
template <class Integer> Integer atomicMax(Integer* address, Integer value) { return exchange(*address, max(*address, value)); }
template <class Integer> Integer atomicMin(Integer* address, Integer value) { return exchange(*address, min(*address, value)); }
template <class Integer> Integer atomicExch(Integer* address, Integer value) { return exchange(*address, value); }

inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }

// The hardware's approximations are an ulp or two off; these are not.
inline float __fdividef(float a, float b) { return fabs(b) > 0x1p126f ? a * 0 : a / b; }
inline float __frsqrt_rn(float value) { return float(1 / sqrt(double(value))); }
inline float rsqrt(float value) { return __frsqrt_rn(value); }
inline double rsqrt(double value) { return double(1 / sqrtl(value)); }
inline float fast_exp2(float value) { return value < -126 ? 0 : exp2(value); }
inline float fast_reciprocal(float value) { return fabs(value) > 0x1p126f ? value * 0 : 1 / value; }

template <class To, class From>
To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
inline long long __double_as_longlong(double value) { return bits_as<long long>(value); }
inline double __longlong_as_double(long long bits) { return bits_as<double>(bits); }
inline float half_to_float(unsigned short bits) { return float(bits_as<_Float16>(bits)); }
inline unsigned short float_to_half(float value) { return bits_as<unsigned short>(_Float16(value)); }

// Calls a kernel on arguments laid out as cuLaunchKernel takes them.
template <class... Parameters>
void call_with(void (*kernel)(Parameters...), void** arguments) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<Parameters*>(*arguments++)...};  // braces evaluate left to right
}
