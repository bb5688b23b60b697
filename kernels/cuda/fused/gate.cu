// out = x F(x), where F(-x) = 1 - F(x). With a = |x|, out = max(x, 0) - a F(-a): only the small
// tail is computed, so nothing cancels.
#include "common.cuh"

struct Tail {
  Real lower, density;  // F(-a) and F'(a)
};

struct Normal {
  INLINE Tail operator()(Real a) const {
    constexpr Real ROOT_HALF = 0.7071067811865476, PEAK_DENSITY = 0.3989422804014327;
    return {erfc(a * ROOT_HALF) / 2, exp(a * a / -2) * PEAK_DENSITY};
  }
};

struct Logistic {  // F(x) = sigmoid(linear x + cubic x³)
  Real linear, cubic;
  INLINE Tail operator()(Real a) const {
    const Real power = exp(-a * (linear + cubic * a * a)), upper = 1 / (1 + power);
    return {power * upper, power * upper * upper * (linear + 3 * cubic * a * a)};
  }
};

// Writes x F(x), or with an out_grad its product with the slope. The comparisons keep a NaN.
template <class Distribution>
INLINE void gate(const T* x, const T* out_grad, T* result, i64 size, Real saturated, Distribution tail) {
  const i64 step = i64(gridDim.x) * blockDim.x * V;
  for (i64 at = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * V; at < size; at += step) {
    Vector<> values = load(x + at);
    if (out_grad) {
      const Vector<> dy = load(out_grad + at);
      FOR_LANES(k) {
        const Real a = fabs(values[k]) > saturated ? saturated : fabs(values[k]);
        const Tail own = tail(a);
        const Real slope = own.lower - a * own.density;
        values[k] = dy[k] * (values[k] < 0 ? slope : 1 - slope);
      }
    } else {
      FOR_LANES(k) {
        const Real a = fabs(values[k]) > saturated ? saturated : fabs(values[k]);
        values[k] = (values[k] < 0 ? 0 : values[k]) - a * tail(a).lower;
      }
    }
    values.store(result + at);
  }
}

KERNEL(256) normal_gate(const T* __restrict__ x, const T* __restrict__ out_grad,
                        T* __restrict__ result, i64 size, Real saturated) {
  gate(x, out_grad, result, size, saturated, Normal());
}

KERNEL(256) logistic_gate(const T* __restrict__ x, const T* __restrict__ out_grad,
                          T* __restrict__ result, i64 size, Real saturated, Real linear, Real cubic) {
  gate(x, out_grad, result, size, saturated, Logistic{linear, cubic});
}
