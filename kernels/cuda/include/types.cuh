// Element types and their conversions. It is in front of every source, and no source includes a
// CUDA header, so NVRTC is all that a user needs.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

// A kernel takes one struct, `args`. The compiler keeps its registers few enough for `min_blocks`
// blocks of `max_threads` to share a multiprocessor.
#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif
#define KERNEL(name, Arguments, max_threads, min_blocks)                \
  extern "C" __global__ void __launch_bounds__(max_threads, min_blocks) \
      name(const GRID_CONSTANT Arguments args)

using i64 = long long;
using u64 = unsigned long long;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

#ifdef __CUDACC__
INLINE float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// One instruction each, within 2 ulps and 1. They read and write subnormals as 0.
INLINE float fast_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

INLINE float fast_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
#endif

// Two values, rounded to nearest even, in one word. From sm_80 that is one instruction.
#if __CUDA_ARCH__ >= 800
INLINE unsigned floats_to_half2(float low, float high) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

INLINE unsigned floats_to_bfloat2(float low, float high) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
#else
INLINE unsigned floats_to_half2(float low, float high) {
  return float_to_half(low) | unsigned(float_to_half(high)) << 16;
}

INLINE unsigned floats_to_bfloat2(float low, float high) {
  const auto rounded = [](float value) {
    const unsigned word = __float_as_uint(value);
    return value != value ? 0x7fffu : (word + 0x7fffu + (word >> 16 & 1u)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}
#endif

struct Half {
  unsigned short bits;
  Half() = default;
  INLINE explicit Half(float value) : bits(float_to_half(value)) {}
  INLINE explicit operator float() const { return half_to_float(bits); }
};

struct BFloat16 {
  unsigned short bits;
  BFloat16() = default;
  INLINE explicit BFloat16(float value) : bits((unsigned short)floats_to_bfloat2(value, 0)) {}
  INLINE explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

// The type that arithmetic is done in. A source with an element type T also gets AccT.
template <class Element> struct Accumulator { using type = Element; };
template <> struct Accumulator<Half> { using type = float; };
template <> struct Accumulator<BFloat16> { using type = float; };
template <class Element> using acc_type = typename Accumulator<Element>::type;

// One of two constants, by the precision of Real.
template <class Real>
INLINE constexpr Real by_precision(double for_float, double for_double) {
  return Real(sizeof(Real) == 4 ? for_float : for_double);
}
