// Copies a tile's windows to matrices for cuBLAS, with zeros for all padding. A thread writes 16 bytes.
// A line is what one row of the filter meets: its taps in turn, each with the channels of a group.
// A tile has fewer than 2^31 elements.
#include "windows.cuh"

constexpr int V = 16 / sizeof(T);

struct Patches {
  const T* x;
  T* patches;
  int vectors, pixel_count;
  Divisor pixels, lines, terms;  // the sizes of patches. The innermost counts vectors.
  Divisor depth;
  bool has_whole_vectors;  // are V channels of x one aligned load?
  Input input;
};

// The start of a row of x, or null in the padding.
INLINE const T* row_of(const Patches& args, int group, int sample, int window, int line) {
  const Input& input = args.input;
  const i64 row = input.rows.position(window, line);
  const i64 at = input.first + sample * input.sample_pitch + group * input.group_pitch + row * input.rows.pitch;
  return input.rows.has(row) ? args.x + at : nullptr;
}

template <int N>
INLINE Packed<T, N> read(const Input& input, const T* row, i64 column, int channel, bool exists) {
  if (!(exists && row && input.columns.has(column))) return {};
  return load_packed<N>(row + column * input.columns.pitch + channel * input.channel_pitch);
}

INLINE void write(const Patches& args, int vector, const Packed<T, 1> (&lanes)[V]) {
  Packed<T, V> packed;
  memcpy(&packed, lanes, sizeof packed);
  store_packed(args.patches + i64(vector) * V, packed);
}

// patches is [groups, pixels, lines, terms].
KERNEL(patches_channels_last, Patches, THREADS, 4) {
  const Window& columns = args.input.columns;
  const int vector = blockIdx.x * THREADS + threadIdx.x;
  if (vector >= args.vectors) return;
  int group = vector, tap = pop_digit(group, args.terms) * V;
  const int line = pop_digit(group, args.lines);
  int sample = pop_digit(group, args.pixels), channel = pop_digit(tap, args.depth);
  const int across = pop_digit(sample, columns.count), down = pop_digit(sample, args.input.rows.count);
  const T* const row = row_of(args, group, sample, down, line);
  i64 column = columns.position(across, tap);
  if (args.has_whole_vectors) {
    store_packed(args.patches + i64(vector) * V, read<V>(args.input, row, column, channel, true));
    return;
  }
  Packed<T, 1> lanes[V];
  UNROLL for (int k = 0; k < V; ++k) {
    lanes[k] = read<1>(args.input, row, column, channel, tap < columns.taps.value);
    if (++channel == args.depth.value) channel = 0, ++tap, column += columns.dilation;
  }
  write(args, vector, lanes);
}

// patches is [groups, lines, terms, pixels].
KERNEL(patches_channels_first, Patches, THREADS, 4) {
  const Window& columns = args.input.columns;
  const int vector = blockIdx.x * THREADS + threadIdx.x;
  if (vector >= args.vectors) return;
  int group = vector;
  const int pixel = pop_digit(group, args.pixels) * V;
  int tap = pop_digit(group, args.terms), sample = pixel;
  const int line = pop_digit(group, args.lines), channel = pop_digit(tap, args.depth);
  int across = pop_digit(sample, columns.count), down = pop_digit(sample, args.input.rows.count);
  const int existing = tap < columns.taps.value ? args.pixel_count - pixel : 0;
  const T* row = row_of(args, group, sample, down, line);
  i64 column = columns.position(across, tap);
  Packed<T, 1> lanes[V];
  UNROLL for (int k = 0; k < V; ++k) {
    lanes[k] = read<1>(args.input, row, column, channel, k < existing);
    column += columns.stride.value;
    if (++across == columns.count.value) {
      if (++down == args.input.rows.count.value) down = 0, ++sample;
      across = 0, column = columns.position(0, tap), row = row_of(args, group, sample, down, line);
    }
  }
  write(args, vector, lanes);
}
