// Swaps the innermost axis of x with another, through a tile in shared memory, so that both the
// loads and the stores are coalesced. x has rows of `columns` elements, and out rows of `rows`.
#include "offsets.cuh"

constexpr int THREADS = 256;
constexpr int V = 16 / sizeof(T);
constexpr int PADDING = sizeof(T) < 4 ? 4 / sizeof(T) : 1;  // moves each row on by a bank

struct Transposition {
  const T* x;
  T* out;
  i64 rows, columns, x_stride, out_stride;
  int row_bits, column_bits;  // a tile's sides are powers of two, and it has TILE elements
  int vector_loads, vector_stores;
  Divisor row_tiles, column_tiles;
  OffsetCalculator batch;  // in x and in out
};

// The part of the tile that lies inside the matrix.
struct Tile {
  T* elements;
  int pitch, rows, columns;
  INLINE T& operator()(int row, int column) const { return elements[row * pitch + column]; }
};

template <int N>
INLINE void load_tile(const Transposition& args, const T* x, const Tile& tile) {
  constexpr int ITEMS = TILE / (THREADS * N);
  const int mask = (1 << args.column_bits) - 1;
  Packed<T, N> packed[ITEMS] = {};
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const int at = (item * THREADS + threadIdx.x) * N, row = at >> args.column_bits, column = at & mask;
    if (row < tile.rows && column < tile.columns) {
      packed[item] = load_packed<N>(x + row * args.x_stride + column);
    }
  }
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const int at = (item * THREADS + threadIdx.x) * N, row = at >> args.column_bits, column = at & mask;
    const auto values = unpack(packed[item]);
    UNROLL for (int k = 0; k < N; ++k) tile(row, column + k) = values[k];
  }
}

template <int N>
INLINE void store_tile(const Transposition& args, T* out, const Tile& tile) {
  const int mask = (1 << args.row_bits) - 1;
  UNROLL for (int item = 0; item < TILE / (THREADS * N); ++item) {
    const int at = (item * THREADS + threadIdx.x) * N, column = at >> args.row_bits, row = at & mask;
    if (row < tile.rows && column < tile.columns) {
      Array<T, N> values;
      UNROLL for (int k = 0; k < N; ++k) values[k] = tile(row + k, column);
      store(out + column * args.out_stride + row, values);
    }
  }
}

KERNEL(transpose, Transposition, THREADS, 4) {
  __shared__ T elements[TILE + TILE / MIN_SIDE * PADDING];
  const int tile_row = args.column_tiles.quotient32(blockIdx.x), matrix = args.row_tiles.quotient32(tile_row);
  const i64 column = (blockIdx.x - tile_row * args.column_tiles.value) << args.column_bits;
  const i64 row = (tile_row - matrix * args.row_tiles.value) << args.row_bits;
  const Tile tile{elements, (1 << args.column_bits) + PADDING, int(min(args.rows - row, i64(TILE))),
                  int(min(args.columns - column, i64(TILE)))};
  const Offsets offsets = args.batch(matrix);
  const T* const x = args.x + offsets[0] + row * args.x_stride + column;
  T* const out = args.out + offsets[1] + column * args.out_stride + row;
  if (args.vector_loads) load_tile<V>(args, x, tile);
  else load_tile<1>(args, x, tile);
  __syncthreads();
  if (args.vector_stores) store_tile<V>(args, out, tile);
  else store_tile<1>(args, out, tile);
}
