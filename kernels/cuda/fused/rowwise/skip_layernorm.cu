#include "rows.cuh"
using Geometry = Rows;

struct NormIO {
  const T* x;
  const T* y;
  T* out;
  T* sum;

  static constexpr int INPUTS = 2;

  INLINE Inputs<2> open(const ThreadSlice& slice) const { return {{x + slice.origin, y + slice.origin}}; }
  INLINE bool needs_apply() const { return out || sum; }

  INLINE void write(i64 offset, const Vector& value, const Vector& result) const {
    if (sum) store(sum + offset, value);
    if (out) store(out + offset, result);
  }
};

#include "norm.cuh"

KERNEL(skip_layernorm_small, Norm, 256, 3) { one_pass<SMALL>(args); }
KERNEL(skip_layernorm_large, Norm, 512, 1) { one_pass<LARGE>(args); }
KERNEL(skip_layernorm_reduce, Norm, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(skip_layernorm_apply, Norm, 256, 3) { apply_pass<SMALL>(args); }
