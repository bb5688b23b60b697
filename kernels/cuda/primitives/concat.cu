// Copies up to BATCH matrices into columns of a wider one, as words of 1 to 16 bytes.
#include "divisor.cuh"
#include "vector.cuh"

constexpr int THREADS = 256;

struct Part {
  i64 words, column;  // where its rows begin in those of out
  Divisor row_words;
  int first_block;
};

struct Concat {
  const void* inputs[BATCH];
  void* out;
  i64 row_words;
  int count;
  Part parts[BATCH];
};

template <int BYTES>
INLINE void concat(const Concat& args) {
  using Word = typename Access<BYTES>::type;
  int n = 0;  // the last part that starts at or before this block
  UNROLL for (int step = BATCH / 2; step > 0; step /= 2) {
    if (n + step < args.count && args.parts[n + step].first_block <= int(blockIdx.x)) n += step;
  }
  const Part& part = args.parts[n];
  const i64 first = i64(blockIdx.x - part.first_block) * (WORDS_PER_THREAD * THREADS) + threadIdx.x;
  Word words[WORDS_PER_THREAD] = {};
  UNROLL for (int item = 0; item < WORDS_PER_THREAD; ++item) {
    const i64 at = first + item * THREADS;
    if (at < part.words) words[item] = __ldg(static_cast<const Word*>(args.inputs[n]) + at);
  }
  UNROLL for (int item = 0; item < WORDS_PER_THREAD; ++item) {
    const i64 at = first + item * THREADS;
    const i64 skipped = part.row_words.quotient(at) * (args.row_words - part.row_words.value);
    if (at < part.words) static_cast<Word*>(args.out)[at + skipped + part.column] = words[item];
  }
}

KERNEL(concat_1, Concat, THREADS, 4) { concat<1>(args); }
KERNEL(concat_2, Concat, THREADS, 4) { concat<2>(args); }
KERNEL(concat_4, Concat, THREADS, 4) { concat<4>(args); }
KERNEL(concat_8, Concat, THREADS, 4) { concat<8>(args); }
KERNEL(concat_16, Concat, THREADS, 4) { concat<16>(args); }
