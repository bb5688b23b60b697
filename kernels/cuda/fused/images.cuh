// What the kernels on images share: one thread for each element, in the order of memory.
#include "divisor.cuh"

constexpr int THREADS = 256;

INLINE i64 thread_in_grid() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

// Takes the last digit off a mixed-radix number.
INLINE i64 pop_digit(i64& number, const Divisor& radix) {
  const i64 rest = radix.quotient(number), digit = number - rest * radix.value;
  number = rest;
  return digit;
}
