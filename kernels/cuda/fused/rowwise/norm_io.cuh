// The NormIO of layer_norm and group_norm: y is the normalized x, or with SILU the silu of that.
using X = T;
#include "activation.cuh"
#include "tile.cuh"

struct NormIO {
  const T* x;
  T* y;

  static constexpr int INPUTS = 1;

  INLINE Inputs<1> open(const ThreadSlice& slice) const { return {{x + slice.origin}}; }
  INLINE bool needs_apply() const { return y; }

  INLINE void write(i64 offset, const Vector&, const Vector& result) const {
    store(y + offset, generate<V>([&](int k) { return SILU ? activation(result[k], SATURATED, Logistic()) : result[k]; }));
  }
};
