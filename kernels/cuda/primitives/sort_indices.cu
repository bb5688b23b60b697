// A stable radix sort of the indices' positions, by one digit per pass from the lowest. A pass
// counts the digits in each tile, scans the counts, and scatters. A block is one warp.
#include "indices.cuh"
#include "reduce.cuh"

constexpr int RADIX = 1 << DIGIT_BITS;

struct RadixPass {
  const void* indices;
  const i64* order;  // from the last pass, or null
  i64* sorted;
  i64* counts;  // [RADIX][tiles], and after the scan how many of the digit are in earlier tiles
  i64* totals;  // [RADIX]
  i64 count, axis_size, tiles;
  int shift;
  bool is_int64;
};

struct Segments {
  const void* indices;
  const i64* order;
  i64* starts;  // [axis_size + 1]: where each index begins in `order`
  i64 count, axis_size;
  bool is_int64;
};

INLINE i64 position_at(const RadixPass& args, i64 at) { return args.order ? args.order[at] : at; }

INLINE int digit_of(const RadixPass& args, i64 position) {
  return int(load_safe_index(args, position) >> args.shift) & (RADIX - 1);
}

// `carry` plus the values of the lower lanes. It then grows by those of all lanes.
INLINE i64 warp_exclusive_scan(i64 value, i64& carry) {
  i64 below = carry;
  UNROLL for (int mask = 1; mask < WARP; mask *= 2) {
    const i64 other = shuffle_xor(value, mask);
    if (threadIdx.x & mask) below += other;
    value += other;
  }
  carry += value;
  return below;
}

KERNEL(radix_histogram, RadixPass, WARP, 1) {
  __shared__ int histogram[RADIX];
  for (int digit = threadIdx.x; digit < RADIX; digit += WARP) histogram[digit] = 0;
  __syncwarp();
  const i64 first = i64(blockIdx.x) * TILE, end = min(first + TILE, args.count);
  for (i64 at = first + threadIdx.x; at < end; at += WARP) {
    atomicAdd(histogram + digit_of(args, position_at(args, at)), 1);
  }
  __syncwarp();
  for (int digit = threadIdx.x; digit < RADIX; digit += WARP) {
    args.counts[digit * args.tiles + blockIdx.x] = histogram[digit];
  }
}

// A block for each digit.
KERNEL(radix_scan, RadixPass, WARP, 1) {
  i64* const counts = args.counts + blockIdx.x * args.tiles;
  i64 total = 0;
  for (i64 first = 0; first < args.tiles; first += WARP) {
    const i64 tile = first + threadIdx.x;
    const i64 earlier = warp_exclusive_scan(tile < args.tiles ? counts[tile] : 0, total);
    if (tile < args.tiles) counts[tile] = earlier;
  }
  if (threadIdx.x == 0) args.totals[blockIdx.x] = total;
}

KERNEL(radix_scatter, RadixPass, WARP, 1) {
  __shared__ i64 next[RADIX];  // where this tile's next position with each digit goes
  i64 total = 0;
  for (int digit = threadIdx.x; digit < RADIX; digit += WARP) {
    next[digit] = warp_exclusive_scan(args.totals[digit], total) + args.counts[digit * args.tiles + blockIdx.x];
  }
  const i64 start = i64(blockIdx.x) * TILE, end = min(start + TILE, args.count);
  for (i64 first = start; first < end; first += WARP) {
    const bool is_active = first + threadIdx.x < end;
    const i64 position = is_active ? position_at(args, first + threadIdx.x) : 0;
    const int digit = digit_of(args, position);
    unsigned peers = __ballot_sync(ALL_LANES, is_active);  // the lanes that have this digit
    UNROLL for (int bit = 1; bit < RADIX; bit *= 2) {
      const unsigned with_bit = __ballot_sync(ALL_LANES, (digit & bit) != 0);
      peers &= digit & bit ? with_bit : ~with_bit;
    }
    const int rank = __popc(peers & ((1u << threadIdx.x) - 1));
    __syncwarp();
    if (is_active) args.sorted[next[digit] + rank] = position;
    __syncwarp();
    if (is_active && rank == 0) next[digit] += __popc(peers);
  }
}

// A binary search for each index.
KERNEL(segment_starts, Segments, 256, 1) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index > args.axis_size) return;
  i64 low = 0, high = args.count;
  while (low < high) {
    const i64 middle = (low + high) >> 1;
    if (load_safe_index(args, args.order[middle]) < index) low = middle + 1;
    else high = middle;
  }
  args.starts[index] = low;
}
