// Enough of CUDA to run the .cu files on the host. Each thread of a block is a fiber.
//
// A warp runs as far as it can before the next one starts, and so does a lane within its warp.
// That is the schedule most likely to expose a missing barrier, and `reversed` mirrors it.
// Blocks run one at a time, in another random order at each launch.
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
#define __grid_constant__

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

// As NVRTC does, g++ contracts any other product with the sum that it feeds.
template <class Real>
Real rounded_product(Real a, Real b) {
  Real product = a * b;
  asm("" : "+g"(product));
  return product;
}
inline float __fmul_rn(float a, float b) { return rounded_product(a, b); }
inline double __dmul_rn(double a, double b) { return rounded_product(a, b); }

// The hardware's approximations are an ulp or two off; these are not.
inline float __fdividef(float a, float b) { return fabs(b) > 0x1p126f ? a * 0 : a / b; }
inline float __frsqrt_rn(float value) { return float(1 / sqrt(double(value))); }
inline float rsqrt(float value) { return __frsqrt_rn(value); }
inline double rsqrt(double value) { return double(1 / sqrtl(value)); }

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

// The instructions of the sources' inline assembly, which modules.py turns into calls. The operands
// are in the order of the PTX manual.
namespace ptx {
inline void cvt_f32_f16(float& d, unsigned short a) { d = float(bits_as<_Float16>(a)); }
inline void cvt_rn_f16_f32(unsigned short& d, float a) { d = a != a ? 0x7fff : bits_as<unsigned short>(_Float16(a)); }

// Picks the nearer of the two neighbours in float64, and so shares no trick with the code for sm_75.
inline void cvt_rn_bf16_f32(unsigned short& d, float a) {
  const unsigned below = __float_as_uint(a) >> 16;
  const double size = fabs(a), low = fabs(__uint_as_float(below << 16));
  const double high = (below & 0x7fff) == 0x7f7f ? 0x1p128 : fabs(__uint_as_float((below + 1) << 16));
  d = a != a ? 0x7fff : below + (size - low > high - size || (size - low == high - size && below & 1));
}

template <auto convert>
void convert_pair(unsigned& d, float a, float b) {
  unsigned short upper, lower;
  convert(upper, a), convert(lower, b);
  d = unsigned(upper) << 16 | lower;
}
constexpr auto cvt_rn_f16x2_f32 = convert_pair<cvt_rn_f16_f32>;
constexpr auto cvt_rn_bf16x2_f32 = convert_pair<cvt_rn_bf16_f32>;

inline void ex2_approx_ftz_f32(float& d, float a) { d = a < -126 ? 0 : exp2(a); }
inline void rcp_approx_ftz_f32(float& d, float a) { d = fabs(a) > 0x1p126f ? a * 0 : 1 / a; }
inline void prefetch_global_L2(const void*) {}
}  // namespace ptx

// Calls a kernel on arguments laid out as cuLaunchKernel takes them.
template <class... Parameters>
void call_with(void (*kernel)(Parameters...), void** arguments) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<Parameters*>(*arguments++)...};  // braces evaluate left to right
}
