// A convolution or its transpose, in which a thread adds up all the terms of V outputs.
// With V above 1 it is depthwise, and the channels are last in x, in out and in the filter.
#include "epilogue.cuh"
#include "windows.cuh"

struct Direct {
  const T* x;
  const T* filter;
  const Bias* bias;
  const T* residual;
  const AccT* unless_zero;  // if given, there is nothing to do when this is 0
  T* out;
  i64 vectors;
  i64 filter_strides[4];  // of a group, a filter, a tap and a channel
  Divisor channel_vectors, group_filters;
  int depth;  // which is 1 unless IS_DEEP
  bool channels_last;
  Input input;
};

INLINE i64 source(const Window& axis, i64 index, int tap) {
  return TRANSPOSED ? axis.window_at(index, tap) : axis.position(index, tap);
}

INLINE void convolve(const Direct& args, i64 vector) {
  const Input& input = args.input;
  i64 sample = vector, channel = args.channels_last ? pop_digit(sample, args.channel_vectors) * V : 0;
  const i64 across = pop_digit(sample, input.columns.count), down = pop_digit(sample, input.rows.count);
  if (!args.channels_last) channel = pop_digit(sample, args.channel_vectors);
  i64 group = channel;
  const i64 filter = pop_digit(group, args.group_filters);
  const T* const image = args.x + sample * input.sample_pitch + group * input.group_pitch;
  const T* weights = args.filter + group * args.filter_strides[0] + filter * args.filter_strides[1];
  Array<AccT, V> sums = {};
#pragma unroll 1
  for (int s = 0; s < int(input.rows.taps.value); ++s) {
    const i64 row = source(input.rows, down, s);
#pragma unroll 3
    for (int t = 0; t < int(input.columns.taps.value); ++t, weights += args.filter_strides[2]) {
      const i64 column = source(input.columns, across, t);
      const bool is_inside = input.rows.has(row) && input.columns.has(column);
      // Padding is zeros, which an infinite weight makes NaN. The transpose has no such terms.
      if (TRANSPOSED && !is_inside) continue;
      const i64 pixel = row * input.rows.pitch + column * input.columns.pitch;
#pragma unroll 1
      for (int c = 0; c < (IS_DEEP ? args.depth : 1); ++c) {
        const auto values = unpack(is_inside ? load_packed<V>(image + pixel + c * input.channel_pitch) : Packed<T, V>{});
        const auto factors = load<V>(weights + c * args.filter_strides[3]);
        UNROLL for (int k = 0; k < V; ++k) sums[k] = fma(values[k], factors[k], sums[k]);
      }
    }
  }
  const auto add = [&](const Array<AccT, V>& terms) { UNROLL for (int k = 0; k < V; ++k) sums[k] += terms[k]; };
  if (args.bias) add(load<V>(args.bias + channel));
  if (args.residual) add(load<V>(args.residual + vector * V));
  UNROLL for (int k = 0; k < V; ++k) sums[k] = activated(sums[k]);
  store(args.out + vector * V, sums);
}

KERNEL(direct_convolution, Direct, THREADS, 3) {
  if (args.unless_zero && *args.unless_zero == 0) return;
#pragma unroll 1
  for (i64 vector = thread_in_grid(); vector < args.vectors; vector += i64(gridDim.x) * THREADS) convolve(args, vector);
}
