// out[i, j, :] = x[i, indices[j], :], where a slice is copied as words of 1 to 16 bytes.
#include "divisor.cuh"
#include "indices.cuh"
#include "vector.cuh"

constexpr int THREADS = 256;

struct Gather {
  const void* x;
  const Index* indices;
  void* out;
  i64* extremes;
  i64 words, axis_size;
  Divisor slice_words, count;  // of indices
};

template <int BYTES>
INLINE void gather(const Gather& args) {
  using Word = typename Access<BYTES>::type;
  const i64 first = i64(blockIdx.x) * (WORDS_PER_THREAD * THREADS) + threadIdx.x;
  Word words[WORDS_PER_THREAD] = {};
  UNROLL for (int item = 0; item < WORDS_PER_THREAD; ++item) {
    const i64 at = first + item * THREADS;
    if (at >= args.words) continue;
    const i64 slice = args.slice_words.quotient(at), outer = args.count.quotient(slice);
    const i64 index = __ldg(args.indices + (slice - outer * args.count.value));
    if (u64(index) >= u64(args.axis_size)) continue;
    const i64 slices_ahead = outer * args.axis_size + index - slice;
    words[item] = __ldg(static_cast<const Word*>(args.x) + (at + slices_ahead * args.slice_words.value));
  }
  UNROLL for (int item = 0; item < WORDS_PER_THREAD; ++item) {
    const i64 at = first + item * THREADS;
    if (at < args.words) static_cast<Word*>(args.out)[at] = words[item];
  }
  // Apart from the copy, since the indices are checked even if the slices are empty.
#pragma unroll 1
  for (i64 at = first; at < min(args.count.value, first + WORDS_PER_THREAD * THREADS); at += THREADS) {
    check_index(__ldg(args.indices + at), args.axis_size, args.extremes);
  }
}

KERNEL(gather_1, Gather, THREADS, 4) { gather<1>(args); }
KERNEL(gather_2, Gather, THREADS, 4) { gather<2>(args); }
KERNEL(gather_4, Gather, THREADS, 4) { gather<4>(args); }
KERNEL(gather_8, Gather, THREADS, 4) { gather<8>(args); }
KERNEL(gather_16, Gather, THREADS, 4) { gather<16>(args); }
