// Attention of one query for each head, in one read of the keys and values.
// A warp takes a part of one head's keys, for all the queries that share it: at most HEADS.
#include "attention.cuh"
#include "divisor.cuh"

constexpr int THREADS = 128;

struct Decode {
  const T* query;
  const T* key;
  const T* value;
  const Mask* mask;
  AccT* partials;  // [queries][value_dim + 3][parts]: a part's mean, and then its max, sum and seen
  i64 warps, keys, chunk;  // chunk: the keys in a part
  i64 mask_strides[3];     // of a sample, a head and a key
  Divisor kv_heads, parts;
  int sharers, dim, value_dim;
  int lanes;  // the threads that share a key: a power of two
  AccT before, after;  // the factors of the query and of its products
};

KERNEL(attention_decode, Decode, THREADS, 2) {
  i64 sample = (i64(blockIdx.x) * THREADS + threadIdx.x) / WARP;
  if (sample >= args.warps) return;
  const i64 kv_head = pop_digit(sample, args.kv_heads), part = pop_digit(sample, args.parts);
  const i64 first_query = (sample * args.kv_heads.value + kv_head) * args.sharers;
  const int lane = threadIdx.x % WARP, bits = __ffs(args.lanes) - 1;
  const int column = (lane & (args.lanes - 1)) * V, slot = lane >> bits, slots = WARP >> bits;
  const auto load_row = [&](const T* x, i64 row, int size, bool exists) {
    return exists && column < size ? load_packed<V>(x + row * size + column) : Packed<T, V>{};
  };

  Vector queries[HEADS];
  Weighted<V> states[HEADS];
  UNROLL for (int h = 0; h < HEADS; ++h) {
    queries[h] = unpack(load_row(args.query, first_query + h, args.dim, h < args.sharers)) * args.before;
    states[h] = {lowest(), 0, 0, {}};
  }
  const i64 stop = min((part + 1) * args.chunk, args.keys);
#pragma unroll 1
  for (i64 first = part * args.chunk; first < stop; first += KEYS * slots) {
    Packed<T, V> keys[KEYS], values[KEYS];
    UNROLL for (int j = 0; j < KEYS; ++j) {
      const i64 key = first + j * slots + slot, row = (sample * args.keys + key) * args.kv_heads.value + kv_head;
      keys[j] = load_row(args.key, row, args.dim, key < stop);
      values[j] = load_row(args.value, row, args.value_dim, key < stop);
    }
    auto scores = generate<HEADS * KEYS>([&](int k) {
      const Vector key = unpack(keys[k % KEYS]);
      AccT sum = 0;
      UNROLL for (int d = 0; d < V; ++d) sum = fma(queries[k / KEYS][d], key[d], sum);
      return sum;
    });
    scores = warp_reduce(scores, Lanewise<Sum>(), 1, args.lanes) * args.after;
    UNROLL for (int h = 0; h < HEADS; ++h) {
      if (h >= args.sharers) break;
      const i64 in_mask = sample * args.mask_strides[0] + (kv_head * args.sharers + h) * args.mask_strides[1];
      const MaskRow mask = {args.mask ? args.mask + in_mask : nullptr, args.mask_strides[2]};
      Weighted<V>& state = states[h];
      AccT* const own = &scores[h * KEYS];
      AccT max = state.max;
      UNROLL for (int j = 0; j < KEYS; ++j) {
        const i64 key = first + j * slots + slot;
        if (key >= stop) own[j] = hidden_score();
        else if (mask.shows(key, own[j])) state.seen = 1;
        max = fmax(max, own[j]);
      }
      const AccT kept = state.sum * exponential<T>(state.max - max);
      state.max = max, state.sum = kept;
      UNROLL for (int j = 0; j < KEYS; ++j) state.sum += own[j] = exponential<T>(own[j] - max);
      const AccT inverse = inverse_or_zero(state.sum);
      state.mean = state.mean * (kept * inverse);
      UNROLL for (int j = 0; j < KEYS; ++j) state.mean = state.mean + unpack(values[j]) * (own[j] * inverse);
    }
  }

  UNROLL for (int h = 0; h < HEADS; ++h) {
    if (h >= args.sharers) break;
    const Weighted<V> state = warp_reduce(states[h], Merge<T>(), args.lanes);
    const auto partial = [&](int field) -> AccT& {
      return args.partials[((first_query + h) * (args.value_dim + 3) + field) * args.parts.value + part];
    };
    if (slot == 0 && column < args.value_dim) {
      UNROLL for (int d = 0; d < V; ++d) partial(column + d) = state.mean[d];
    }
    if (lane == 0) {
      partial(args.value_dim) = state.max, partial(args.value_dim + 1) = state.sum;
      partial(args.value_dim + 2) = state.seen;
    }
  }
}

struct MergeParts {
  const AccT* partials;
  T* out;
  i64 elements;
  Divisor value_dim;
  int parts, group_size;
};

// A group of threads makes one element of out.
KERNEL(attention_merge, MergeParts, THREADS, 4) {
  const ThreadGroup group = {args.group_size};
  const i64 at = min(group.index_in_grid(), args.elements - 1), size = args.value_dim.value;
  i64 query = at;
  const i64 column = pop_digit(query, args.value_dim);
  const auto read = [&](int part) {
    const auto field = [&](i64 k) { return args.partials[(query * (size + 3) + k) * args.parts + part]; };
    return Weighted<1>{field(size), field(size + 1), field(size + 2), {field(column)}};
  };
  auto state = combine_range<Weighted<1>>(group.rank(), args.parts, group.size, read, Merge<T>());
  state = warp_reduce(state, Merge<T>(), 1, group.size);
  if (group.rank() == 0 && at == group.index_in_grid()) {
    args.out[at] = T(state.is_undefined() ? hidden_score() * state.sum : state.mean[0]);
  }
}
