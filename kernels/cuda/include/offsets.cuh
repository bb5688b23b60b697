// From a row-major index to the offsets of OPERANDS strided arrays. offsets.py fills it in.
#include "divisor.cuh"
#include "vector.cuh"

using Offsets = Array<i64, OPERANDS>;

struct OffsetCalculator {
  int rank;
  Divisor sizes[MAX_RANK];  // innermost first
  i64 strides[MAX_RANK][OPERANDS];

  INLINE Offsets operator()(i64 index) const { return from_axis(0, index, {}); }

  // Adds to `offsets` the part of the axes from `first` outward. The outermost needs no division.
  INLINE Offsets from_axis(int first, i64 index, Offsets offsets) const {
#pragma unroll 1
    for (int axis = first; axis < rank - 1; ++axis) {
      const i64 outer = sizes[axis].quotient(index);
      step(offsets, axis, index - outer * sizes[axis].value);
      index = outer;
    }
    if (first < rank) step(offsets, rank - 1, index);
    return offsets;
  }

  INLINE void step(Offsets& offsets, int axis, i64 count) const {
    UNROLL for (int n = 0; n < OPERANDS; ++n) offsets[n] += count * strides[axis][n];
  }
};
