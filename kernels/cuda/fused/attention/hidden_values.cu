// A value that is not finite gives NaN even with a weight of 0. This adds those NaNs to the outputs
// of the queries whose blocks skipped it.
#include "divisor.cuh"
#include "vector.cuh"

struct HiddenValues {
  const T* value;
  T* out;
  i64 threads, queries, keys, sharers;
  Divisor value_dim, kv_heads, parts;
};

// A thread reads one column of KEYS values. Threads that write the same element write the same NaN.
KERNEL(hidden_values, HiddenValues, 256, 4) {
  i64 sample = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (sample >= args.threads) return;
  const i64 column = pop_digit(sample, args.value_dim), kv_head = pop_digit(sample, args.kv_heads);
  const i64 first = pop_digit(sample, args.parts) * KEYS, stop = min(first + KEYS, args.keys);
  const i64 size = args.value_dim.value, heads = args.kv_heads.value;
  AccT zero = 0;
#pragma unroll 8
  for (i64 key = first; key < stop; ++key) {
    zero += 0 * load_scalar(args.value + ((sample * args.keys + key) * heads + kv_head) * size + column);
  }
  if (zero == 0) return;
  for (i64 query = 0; query < min(stop, args.queries); ++query) {
    for (i64 sharer = 0; sharer < args.sharers; ++sharer) {
      T& result = args.out[(((sample * args.queries + query) * heads + kv_head) * args.sharers + sharer) * size + column];
      if (0 * AccT(result) == 0) result = T(zero);
    }
  }
}
