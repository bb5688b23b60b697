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

// Starts a read into the L2 cache, which takes no register.
INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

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

// A sign, 7 - MANTISSA bits of exponent, and the mantissa. The conversions of sm_89 would saturate,
// so these are written out.
template <int MANTISSA, bool HAS_INFINITY>
struct Float8 {
  static constexpr int BIAS = (1 << (6 - MANTISSA)) - 1, DROPPED = 23 - MANTISSA;
  static constexpr unsigned NAN_CODE = 0x7f;
  static constexpr unsigned OVERFLOW_CODE = HAS_INFINITY ? 0x80 - (1 << MANTISSA) : NAN_CODE;
  unsigned char bits;
  Float8() = default;

  INLINE explicit Float8(float value) {
    const unsigned word = __float_as_uint(value), size = word & 0x7fffffffu;
    // The last place of `shift` is the smallest subnormal, so adding it rounds to a multiple of that.
    const unsigned shift = (127 + 1 - BIAS + DROPPED) << 23;
    const unsigned subnormal = __float_as_uint(__uint_as_float(size) + __uint_as_float(shift)) - shift;
    const unsigned to_even = (1u << (DROPPED - 1)) - 1 + (size >> DROPPED & 1);
    const unsigned normal = ((size + to_even) >> DROPPED) - ((127 - BIAS) << MANTISSA);
    const unsigned code = size < (127u + 1 - BIAS) << 23 ? subnormal
                          : normal < OVERFLOW_CODE       ? normal
                          : size > 0x7f800000u           ? NAN_CODE
                                                         : OVERFLOW_CODE;
    bits = (unsigned char)((word >> 24 & 0x80) | code);
  }

  // With the mantissas lined up, it is a float16 but for the bias, also where it is subnormal.
  INLINE explicit operator float() const {
    const unsigned size = bits & 0x7fu;
    const unsigned half = !HAS_INFINITY && size == NAN_CODE ? 0x7e00u : size << (10 - MANTISSA);
    return half_to_float((unsigned short)((bits & 0x80u) << 8 | half)) * (1 << (15 - BIAS));
  }
};
using Float8E4M3 = Float8<3, false>;
using Float8E5M2 = Float8<2, true>;

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};
using Complex64 = Complex<float>;
using Complex128 = Complex<double>;

// The type that arithmetic is done in. A source with an element type T also gets AccT.
template <class Element> struct Accumulator { using type = Element; };
template <> struct Accumulator<Half> { using type = float; };
template <> struct Accumulator<BFloat16> { using type = float; };
template <int M, bool I> struct Accumulator<Float8<M, I>> { using type = float; };
template <class Element> using acc_type = typename Accumulator<Element>::type;

// One of two constants, by the precision of Real.
template <class Real>
INLINE constexpr Real by_precision(double for_float, double for_double) {
  return Real(sizeof(Real) == 4 ? for_float : for_double);
}
