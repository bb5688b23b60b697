// The gradient of filters that have one channel each. A block takes TAPS taps of a strip of filters,
// and sums over a part of the pixels. With V above 1 the channels are last, and each has one filter.
#include "reduce.cuh"
#include "windows.cuh"

struct FilterGrad {
  const T* x;
  const T* grad;
  AccT* partials;  // [parts, filters, taps]
  i64 pixels, chunk, filters;  // chunk: the pixels in a part
  i64 grad_strides[3];         // of a sample, a pixel and a filter
  Divisor strips, tap_runs, group_filters;
  int columns;  // the threads across a strip: a power of two
  Input input;
};

KERNEL(depthwise_filter_grad, FilterGrad, THREADS, 1) {
  const Input& input = args.input;
  const int bits = __ffs(args.columns) - 1;
  i64 part = blockIdx.x;
  const i64 filter = ((pop_digit(part, args.strips) << bits) + (threadIdx.x & (args.columns - 1))) * V;
  const i64 first_tap = pop_digit(part, args.tap_runs) * TAPS;
  const i64 taps = input.rows.taps.value * input.columns.taps.value, group = args.group_filters.quotient(filter);
  const i64 stop = filter < args.filters ? min((part + 1) * args.chunk, args.pixels) : 0;
  i64 first_row = first_tap;
  const int first_column = int(pop_digit(first_row, input.columns.taps));
  Array<AccT, V> sums[TAPS] = {};
#pragma unroll 1
  for (i64 pixel = part * args.chunk + (threadIdx.x >> bits); pixel < stop; pixel += THREADS >> bits) {
    i64 sample = pixel;
    const i64 across = pop_digit(sample, input.columns.count), down = pop_digit(sample, input.rows.count);
    const i64 in_image = down * input.columns.count.value + across;
    const auto grads = load<V>(args.grad + sample * args.grad_strides[0] + in_image * args.grad_strides[1] + filter * args.grad_strides[2]);
    const T* const image = args.x + sample * input.sample_pitch + group * input.group_pitch;
    i64 row = input.rows.position(down, first_row), column = input.columns.position(across, first_column);
    int t = first_column;
    UNROLL for (int tap = 0; tap < TAPS; ++tap) {  // those past the last are not stored
      const bool is_inside = input.rows.has(row) && input.columns.has(column);
      const i64 at = row * input.rows.pitch + column * input.columns.pitch;
      const auto values = unpack(is_inside ? load_packed<V>(image + at) : Packed<T, V>{});
      UNROLL for (int k = 0; k < V; ++k) sums[tap][k] = fma(values[k], grads[k], sums[tap][k]);
      column += input.columns.dilation;
      if (++t == input.columns.taps.value) t = 0, column = input.columns.position(across, 0), row += input.rows.dilation;
    }
  }
  UNROLL for (int tap = 0; tap < TAPS; ++tap) {
    const auto total = block_reduce<THREADS / WARP, WARP>(sums[tap], Lanewise<Sum>(), args.columns);
    if (threadIdx.x < args.columns && filter < args.filters && first_tap + tap < taps) {
      UNROLL for (int k = 0; k < V; ++k) args.partials[(part * args.filters + filter + k) * taps + first_tap + tap] = total[k];
    }
  }
}
