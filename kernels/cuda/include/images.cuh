// What the kernels on images share: one thread for each vector, in the order of memory.
#include "divisor.cuh"
#include "vector.cuh"

constexpr int THREADS = 256;

INLINE i64 thread_in_grid() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

// Images are [planes, rows, columns, inner]: the channels belong to the planes in NCHW, and are the
// inner axis in NHWC. `inner` counts vectors.
struct Pixel {
  i64 plane, row, column, inner;
};

struct Images {
  i64 vectors;
  Divisor rows, columns, inner;

  INLINE Pixel pixel(i64 vector) const {
    const i64 channel = pop_digit(vector, inner), column = pop_digit(vector, columns), row = pop_digit(vector, rows);
    return {vector, row, column, channel};
  }

  // The vector in this row and column, with the plane and the channels of `like`.
  INLINE i64 vector(const Pixel& like, i64 row, i64 column) const {
    return ((like.plane * rows.value + row) * columns.value + column) * inner.value + like.inner;
  }
};
