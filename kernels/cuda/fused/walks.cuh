// How kernels walk a tensor. A block takes one piece of work at a time.
#include "common.cuh"

// Channels first. A piece is one of `parts` stretches of a run of `length` elements, shared by
// `threads` threads. This is the share of the thread `rank`: vectors at first, first + step, ...
struct Stretch {
  i64 run, first, stop, step;
  INLINE Stretch(i64 piece, i64 parts, i64 length, int rank, int threads) {
    const i64 size = (length / V + parts - 1) / parts * V;
    run = piece / parts;
    const i64 start = (piece - run * parts) * size;
    first = start + rank * V;
    stop = smaller(start + size, length);
    step = threads * V;
  }
};

// Channels last. A piece is one of `parts` bands of a sample's positions, `columns` vectors wide.
// A thread keeps the same V channels, and has the vectors at first, first + step, ... of the tensor.
struct Band {
  i64 sample, part, channel, first, stop, step;
  bool inside;
  INLINE Band(i64 piece, i64 parts, i64 positions, i64 channels, int columns) {
    const i64 across = count(channels, columns), rows = (positions + parts - 1) / parts;
    sample = piece / across / parts;
    part = piece / across % parts;
    channel = (piece % across * columns + threadIdx.x % columns) * V;
    inside = channel < channels;
    const i64 base = sample * positions * channels + channel;
    first = base + (part * rows + threadIdx.x / columns) * channels;
    stop = inside ? base + smaller((part + 1) * rows, positions) * channels : first;
    step = blockDim.x / columns * channels;
  }
  static INLINE i64 count(i64 channels, int columns) { return (channels / V + columns - 1) / columns; }
  INLINE bool leads(int columns) const { return inside && int(threadIdx.x) < columns; }
};

#define FOR_PIECES(piece, pieces) for (i64 piece = blockIdx.x; piece < (pieces); piece += gridDim.x)
#define FOR_VECTORS(at, walk) _Pragma("unroll 4") for (i64 at = walk.first; at < walk.stop; at += walk.step)

// A team takes a whole row. A team beyond the last row has an empty one, and still joins merges.
struct Row : Stretch {
  bool inside;
  INLINE Row(i64 round, i64 rows, i64 length, Team team)
      : Stretch(0, 1, length, team.rank(), team.size) {
    run = round * team.per_block() + team.number();
    inside = run < rows;
    first += run * length;
    stop = inside ? (run + 1) * length : first;
  }
};

#define FOR_ROUNDS(round, rows, team) FOR_PIECES(round, ((rows) + team.per_block() - 1) / team.per_block())

// A walk that no launch cuts short goes in legs of 32 loads, each with a sum of its own.
// Otherwise small terms would be lost, one by one, beside a large sum.
struct Leg {
  i64 first, stop, step;
  template <class Walk>
  INLINE Leg(const Walk& walk, i64 from) : first(from), stop(smaller(from + 32 * walk.step, walk.stop)), step(walk.step) {}
};

#define FOR_LEGS(leg, walk) for (Leg leg(walk, walk.first); leg.first < walk.stop; leg = Leg(walk, leg.stop))
