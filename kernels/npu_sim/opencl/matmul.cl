// Both operands are first packed into float panels, which takes care of halves, transposes,
// broadcasting and ragged edges. An item then multiplies TILE_ROWS rows by LANES columns.

// A panel is `width` lines of a matrix, zero-padded and stored as [terms, width]. An item packs
// PACKED_TERMS terms of one.
kernel void pack(global const void* x, global float* panels, long items, int kind, int width,
                 long lines, long terms, long line_stride, long term_stride, long8 sizes, long8 strides) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long stretches = (terms + PACKED_TERMS - 1) / PACKED_TERMS, per_matrix = (lines + width - 1) / width;
  const long panel = item / stretches, first_line = panel % per_matrix * width;
  const long start = item % stretches * PACKED_TERMS, stop = min(start + PACKED_TERMS, terms);
  const long base = offset_of(panel / per_matrix, sizes, strides) + first_line * line_stride;
  const int present = min((long)width, lines - first_line);
  global float* target = panels + panel * terms * width;
  for (long k = start; k < stop; ++k) {
    for (int line = 0; line < width; ++line) {
      target[k * width + line] = line < present ? load1(x, kind, base + line * line_stride + k * term_stride) : 0;
    }
  }
}

kernel void multiply(global const float* a, global const float* b, global void* out, long items,
                     int kind, long rows, long columns, long terms) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long down = (rows + TILE_ROWS - 1) / TILE_ROWS, across = (columns + LANES - 1) / LANES;
  const long matrix = item / down / across, row = item % down * TILE_ROWS;
  const long column = item / down % across * LANES;
  a += (matrix * down * TILE_ROWS + row) * terms;
  b += item / down * LANES * terms;
  float16 sums[TILE_ROWS];
#pragma unroll
  for (int r = 0; r < TILE_ROWS; ++r) sums[r] = 0;
  for (long start = 0; start < terms; start += PACKED_TERMS) {  // in blocks, for less rounding error
    float16 block[TILE_ROWS];
#pragma unroll
    for (int r = 0; r < TILE_ROWS; ++r) block[r] = 0;
    for (long k = start; k < min(start + PACKED_TERMS, terms); ++k) {
      const float16 line = vload16(k, b);
#pragma unroll
      for (int r = 0; r < TILE_ROWS; ++r) block[r] += a[k * TILE_ROWS + r] * line;
    }
#pragma unroll
    for (int r = 0; r < TILE_ROWS; ++r) sums[r] += block[r];
  }
#pragma unroll
  for (int r = 0; r < TILE_ROWS; ++r) {
    if (row + r < rows) store(out, kind, (matrix * rows + row + r) * columns + column, columns - column, sums[r]);
  }
}
