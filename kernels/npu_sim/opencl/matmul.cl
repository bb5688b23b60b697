// Both operands are first packed into float panels, which takes care of dtypes and transposes.
// An item then multiplies TILE_ROWS rows by LANES columns.
// int8 is exact this way: a block's sum is at most PACKED_TERMS * 2^14 = 2^22, and blocks add as int32.

// A panel is `width` lines of a matrix, stored as [terms, width]. The last one is narrower rather
// than padded, so that the panels hold no more elements than x. An item packs PACKED_TERMS terms.
kernel void pack(global const void* x, global float* panels, long items, int kind, int width,
                 long lines, long terms, long line_stride, long term_stride) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long chunks = (terms + PACKED_TERMS - 1) / PACKED_TERMS, per_matrix = (lines + width - 1) / width;
  const long panel = item / chunks, first_line = panel % per_matrix * width;
  const long start = item % chunks * PACKED_TERMS, stop = min(start + PACKED_TERMS, terms);
  const long matrix = panel / per_matrix * lines * terms, base = matrix + first_line * line_stride;
  const int present = min((long)width, lines - first_line);
  global float* target = panels + matrix + first_line * terms;
  for (long k = start; k < stop; ++k) {
    for (int line = 0; line < present; ++line) {
      target[k * present + line] = load1(x, kind, base + line * line_stride + k * term_stride);
    }
  }
}

INLINE void store_sums(global void* out, int kind, long at, long count, uint16 sums) {
  if (kind != KIND_INT32) {
    store(out, kind, at, count, as_float16(sums));
    return;
  }
  uint lanes[LANES];
  vstore16(sums, 0, lanes);
  for (int k = 0; k < count; ++k) ((global uint*)out)[at + k] = lanes[k];
}

// `sizes` and the strides broadcast the batch. A narrow panel is read as if it were whole, up to
// LANES floats beyond its end, and the surplus sums are not stored.
kernel void multiply(global const float* a, global const float* b, global void* out, long items, int kind,
                     long rows, long columns, long terms, long8 sizes, long8 a_strides, long8 b_strides) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long down = (rows + TILE_ROWS - 1) / TILE_ROWS, across = (columns + LANES - 1) / LANES;
  const long matrix = item / down / across, row = item % down * TILE_ROWS;
  const long column = item / down % across * LANES;
  const long height = min((long)TILE_ROWS, rows - row), width = min((long)LANES, columns - column);
  a += offset_of(matrix, sizes, a_strides) + row * terms;
  b += offset_of(matrix, sizes, b_strides) + column * terms;
  uint16 sums[TILE_ROWS];  // the bits of floats, or of int32
#pragma unroll
  for (int r = 0; r < TILE_ROWS; ++r) sums[r] = 0;
  for (long start = 0; start < terms; start += PACKED_TERMS) {  // in blocks, for less rounding error
    float16 block[TILE_ROWS];
#pragma unroll
    for (int r = 0; r < TILE_ROWS; ++r) block[r] = 0;
    for (long k = start; k < min(start + PACKED_TERMS, terms); ++k) {
      const float16 line = vload16(0, b + k * width);
#pragma unroll
      for (int r = 0; r < TILE_ROWS; ++r) block[r] += a[k * height + r] * line;
    }
#pragma unroll
    for (int r = 0; r < TILE_ROWS; ++r) {
      if (kind == KIND_INT32) sums[r] += as_uint16(convert_int16(block[r]));
      else sums[r] = as_uint16(as_float16(sums[r]) + block[r]);
    }
  }
#pragma unroll
  for (int r = 0; r < TILE_ROWS; ++r) {
    if (row + r < rows) store_sums(out, kind, (matrix * rows + row + r) * columns + column, width, sums[r]);
  }
}
