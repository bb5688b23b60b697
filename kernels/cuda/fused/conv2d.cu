// The patch gather that feeds cuBLAS, and a direct kernel for filters of one channel.
#include "images.cuh"

// Along one axis, tap t of window i is at i * stride + t * dilation - before.
struct Window {
  Divisor taps, out_size;
  i64 size, stride, dilation, before;

  INLINE i64 position(i64 out_index, i64 tap) const { return out_index * stride + tap * dilation - before; }
};

struct Input {
  Window rows, columns;
  Divisor channels;
  bool channels_last;

  INLINE i64 offset(i64 sample, i64 channel, i64 row, i64 column) const {
    const i64 pixel = row * columns.size + column, pixels = rows.size * columns.size;
    return channels_last ? (sample * pixels + pixel) * channels.value + channel
                         : (sample * channels.value + channel) * pixels + pixel;
  }

  INLINE T padded(const T* x, i64 sample, i64 channel, i64 row, i64 column) const {
    const bool inside = u64(row) < u64(rows.size) && u64(column) < u64(columns.size);
    return inside ? x[offset(sample, channel, row, column)] : T(0.0f);
  }
};

struct Im2col {
  const T* x;
  T* patches;
  i64 elements;
  Input input;
};

// patches is [samples, channels, row taps, column taps, rows, columns]. A thread writes one element.
KERNEL(im2col, Im2col, THREADS, 4) {
  const Input& input = args.input;
  const i64 at = thread_in_grid();
  if (at >= args.elements) return;
  i64 rest = at;
  const i64 column = pop_digit(rest, input.columns.out_size), row = pop_digit(rest, input.rows.out_size);
  const i64 across = pop_digit(rest, input.columns.taps), down = pop_digit(rest, input.rows.taps);
  const i64 channel = pop_digit(rest, input.channels);
  args.patches[at] = input.padded(args.x, rest, channel, input.rows.position(row, down),
                                  input.columns.position(column, across));
}

struct Depthwise {
  const T* x;
  const T* filter;
  T* out;
  i64 elements;
  Divisor filters, filters_per_channel;
  Input input;
};

// A thread makes one element of out.
KERNEL(depthwise, Depthwise, THREADS, 4) {
  const Input& input = args.input;
  const i64 at = thread_in_grid();
  if (at >= args.elements) return;
  i64 rest = at, filter = input.channels_last ? pop_digit(rest, args.filters) : 0;
  const i64 column = pop_digit(rest, input.columns.out_size), row = pop_digit(rest, input.rows.out_size);
  if (!input.channels_last) filter = pop_digit(rest, args.filters);
  const i64 channel = args.filters_per_channel.quotient(filter);
  const int height = int(input.rows.taps.value), width = int(input.columns.taps.value);
  const T* weight = args.filter + filter * height * width;
  AccT sum = 0;
#pragma unroll 1
  for (int down = 0; down < height; ++down) {
    for (int across = 0; across < width; ++across) {
      const T value = input.padded(args.x, rest, channel, input.rows.position(row, down),
                                   input.columns.position(column, across));
      sum = fma(AccT(value), AccT(*weight++), sum);
    }
  }
  args.out[at] = T(sum);
}
