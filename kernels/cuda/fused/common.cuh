// Element types, vector loads and reductions. The launch code defines ELEMENT and V in front.
// No CUDA header is included, so NVRTC is all that a user needs.

// Asking for two blocks at a time stops the compiler from spilling registers to fit more.
#define KERNEL(max_threads) extern "C" __global__ void __launch_bounds__(max_threads, 2)
#define INLINE __device__ __forceinline__

using i64 = long long;
[[maybe_unused]] constexpr int WARP = 32;
[[maybe_unused]] constexpr unsigned ALL_LANES = 0xffffffffu;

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
  INLINE explicit BFloat16(float value) {
    const unsigned word = __float_as_uint(value);  // to nearest, ties to even
    bits = value != value ? 0x7fc0u : (word + 0x7fffu + (word >> 16 & 1u)) >> 16;
  }
  INLINE explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

template <class R>
struct alignas(2 * sizeof(R)) Complex {
  R re, im;
};

template <class Element> struct Arithmetic { using type = float; };
template <> struct Arithmetic<double> { using type = double; };
template <> struct Arithmetic<Complex<double>> { using type = double; };

using T = ELEMENT;
using Real = Arithmetic<T>::type;

[[maybe_unused]] constexpr bool IS_DOUBLE = sizeof(Real) == 8;

// The e for which |value| / 2^e lies in [0.5, 1), and 0 for zero, infinity and NaN.
template <class R>
INLINE int exponent_of(R value) {
  int exponent = 0;
  if (value - value == 0) frexp(value, &exponent);
  return exponent;
}

// A power of two that brings `peak` near 1. It stays normal, since CuPy flushes subnormals to zero.
INLINE Real unit_for(Real peak) {
  constexpr int LIMIT = IS_DOUBLE ? 1020 : 124;
  return ldexp(Real(1), -max(-LIMIT, min(LIMIT, exponent_of(peak))));
}

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

// V neighbouring elements, moved by one instruction and held in the precision of the arithmetic.
template <class Element = T>
struct Vector {
  struct alignas(V * sizeof(Element) < 16 ? V * sizeof(Element) : 16) Stored { Element lanes[V]; };
  Real lanes[V];

  INLINE Real& operator[](int k) { return lanes[k]; }
  INLINE Real operator[](int k) const { return lanes[k]; }

  INLINE void store(Element* address) const {
    Stored stored;
#pragma unroll
    for (int k = 0; k < V; ++k) stored.lanes[k] = Element(lanes[k]);
    *reinterpret_cast<Stored*>(address) = stored;
  }
};

template <class Element>
INLINE Vector<Element> load(const Element* address) {
  const auto stored = *reinterpret_cast<const typename Vector<Element>::Stored*>(address);
  Vector<Element> vector;
#pragma unroll
  for (int k = 0; k < V; ++k) vector[k] = Real(stored.lanes[k]);
  return vector;
}

#define FOR_LANES(k) _Pragma("unroll") for (int k = 0; k < V; ++k)

// Any plain struct from the lane whose number differs by `mask`.
template <class Value>
INLINE Value shuffle_xor(const Value& value, int mask) {
  int words[sizeof(Value) / 4];
  memcpy(words, &value, sizeof(Value));
#pragma unroll
  for (int& word : words) word = __shfl_xor_sync(ALL_LANES, word, mask);
  Value result;
  memcpy(&result, words, sizeof(Value));
  return result;
}

// Merges lanes whose numbers differ only in the bits from `low` up to, not including, `high`.
// Both partners merge in the same order, so that all of them get the same bits.
template <class Value, class Merge>
INLINE Value merge_lanes(Value value, int low, int high, Merge merge) {
  for (int mask = low; mask < high; mask *= 2) {
    Value lower = value, upper = shuffle_xor(value, mask);
    if (threadIdx.x & mask) lower = upper, upper = value;
    value = merge(lower, upper);
  }
  return value;
}

// Merges the block's threads that have the same threadIdx.x % columns, for a power of two up to
// WARP, and gives each the result. Every thread of the block must call it.
template <class Value, class Merge>
INLINE Value merge_columns(Value value, int columns, Merge merge) {
  constexpr int MAX_WARPS = 16;
  __shared__ Value of_warps[MAX_WARPS * WARP];
  const int warps = blockDim.x / WARP, lane = threadIdx.x % WARP, column = lane % columns;
  value = merge_lanes(value, columns, WARP, merge);
  if (warps == 1) return value;
  __syncthreads();  // the last call may still be reading
  if (lane < columns) of_warps[threadIdx.x / WARP * columns + column] = value;
  __syncthreads();
  // A warp's rows of lanes share out the warps, and then merge among themselves.
  const int rows = min(warps, WARP / columns);
  int warp = lane / columns % rows;
  value = of_warps[warp * columns + column];
  for (warp += rows; warp < warps; warp += rows) value = merge(value, of_warps[warp * columns + column]);
  return merge_lanes(value, columns, rows * columns, merge);
}

template <class Value, class Merge>
INLINE Value merge_block(Value value, Merge merge) { return merge_columns(value, 1, merge); }

// A team is `size` neighbouring threads: a power of two up to WARP, or else the whole block.
struct Team {
  int size;
  INLINE int rank() const { return threadIdx.x & (size - 1); }
  INLINE int per_block() const { return blockDim.x / size; }
  INLINE int number() const { return threadIdx.x / size; }

  template <class Value, class Merge>
  INLINE Value merge(Value value, Merge how) const {
    return size > WARP ? merge_block(value, how) : merge_lanes(value, 1, size, how);
  }
};

INLINE Team whole_block() { return {int(blockDim.x)}; }

template <class R, int N>
struct Several {
  R values[N];
  INLINE R& operator[](int k) { return values[k]; }
  INLINE R operator[](int k) const { return values[k]; }
};

// Merges `Several` place by place.
template <class Combine>
struct EachOf {
  template <class R, int N>
  INLINE Several<R, N> operator()(Several<R, N> a, const Several<R, N>& b) const {
#pragma unroll
    for (int k = 0; k < N; ++k) a[k] = Combine()(a[k], b[k]);
    return a;
  }
};

struct Sum {
  template <class R> INLINE R operator()(R a, R b) const { return a + b; }
};

struct Max {  // ignores NaN
  template <class R> INLINE R operator()(R a, R b) const { return fmax(a, b); }
};
