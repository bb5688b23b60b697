// Mean and variance that lose nothing to an offset in the data.
#include "tile.cuh"

// Times this, no deviation's square overflows.
constexpr AccT SHRINK = by_precision<AccT>(0x1p-66, 0x1p-514);

// Some of a reduction's n elements. Sums are divided by n as they are taken, so that they overflow
// only if the variance does. Then they are those of the elements times SHRINK.
struct Welford {
  AccT weight;          // their number, over n; negated if they are shrunk, which spares a register
  AccT mean, residual;  // their mean is the sum of these two
  AccT m2;              // their squared deviations from it, summed, over n

  INLINE bool is_shrunk() const { return weight < 0; }
  INLINE Welford shrunk() const {
    return is_shrunk() ? *this : Welford{-weight, mean * SHRINK, residual * SHRINK, m2 * SHRINK * SHRINK};
  }
};

INLINE bool nears_overflow(AccT m2) { return !(m2 < by_precision<AccT>(0x1p126, 0x1p1022)); }

// The least m2 of elements that are not all equal, so that an underflow does not pass for equality.
INLINE AccT at_least_subnormal(AccT m2) {
  const AccT least = by_precision<AccT>(0x1p-149, 0x1p-1074);
  return m2 < least ? least : m2;
}

// An approximate reciprocal is enough, since its error reaches only terms that are corrections.
INLINE float inverse_weight(float weight) { return fast_reciprocal(weight); }
INLINE double inverse_weight(double weight) {  // by Newton's method, since a division takes many registers
  double inverse = fast_reciprocal(float(weight));
  UNROLL for (int step = 0; step < 2; ++step) inverse += inverse * (1 - weight * inverse);
  return inverse;
}

struct WelfordCombine {  // Chan, Golub and LeVeque's update
  INLINE Welford operator()(Welford a, Welford b) const {
    if (a.weight == 0) return b;
    if (b.weight == 0) return a;
    const AccT bound = a.m2 + b.m2 + (b.mean - a.mean) * (b.mean - a.mean);
    if (a.is_shrunk() || b.is_shrunk() || nears_overflow(bound)) a = a.shrunk(), b = b.shrunk();
    const AccT weight = a.weight + b.weight, share = b.weight * inverse_weight(weight);
    const AccT gap = (b.mean - a.mean) + (b.residual - a.residual), shift = a.residual + gap * share;
    const AccT mean = a.mean + shift, m2 = a.m2 + b.m2 + gap * fabs(a.weight) * share * gap;
    return {weight, mean, shift - (mean - a.mean), gap != 0 ? at_least_subnormal(m2) : m2};
  }
};

// What is normalized: the one input, or the sum of an input and its residual.
template <class Value, int INPUTS>
INLINE Value sum_inputs(const Value (&values)[INPUTS]) {
  if constexpr (INPUTS == 1) return values[0];
  else return values[0] + values[1];
}

// Two passes over registers: the mean, and then the sums about it. The first sums differences
// from `pivot`, one of the elements, so that equal elements have a variance of exactly 0.
template <int N, int ITEMS, int INPUTS, class Group>
INLINE Array<Welford, N> moments(const Inputs<INPUTS>& row, const Tile<ITEMS, INPUTS>& tile, const ThreadSlice& slice,
                                 const Array<AccT, N>& pivot, AccT inverse_count, AccT weight, bool may_underflow,
                                 Group group) {
  using Lanes = Array<AccT, N>;
  const AccT inverse = weight == 1 ? 1 : inverse_weight(weight);
  Lanes shift = {};
  tile.for_each([&](const auto& item) { shift = shift + fold<N>(sum_inputs(item.values) - pivot, Sum()) * inverse_count; });
  const Lanes mean = pivot + group.reduce(shift, Lanewise<Sum>()) * inverse;

  Array<Lanes, 2> sums = {};
  tile.for_each([&](const auto& item) {
    const Vector deviation = sum_inputs(item.values) - mean, weighted = deviation * inverse_count;
    accumulate(sums[0], weighted);
    accumulate(sums[1], weighted * deviation);
  });
  sums = group.reduce(sums, Lanewise<Sum>());
  const Lanes residual = sums[0] * inverse, m2 = sums[1] - sums[0] * residual;

  // Where m2 has left the range, the elements are combined one by one. They are loaded again, so
  // that this takes no registers from the usual path.
  bool is_lost = false;
  UNROLL for (int k = 0; k < N; ++k) is_lost |= nears_overflow(m2[k]) || (may_underflow && m2[k] <= 0);
  const auto state = generate<N>([&](int k) { return Welford{weight, mean[k], residual[k], m2[k]}; });
  if (!group.any(is_lost)) return state;
  Array<Welford, N> again = {};
#pragma unroll 1
  for (unsigned j = 0; j < ITEMS * V && tile.has(j / V); j += N) {
    const i64 at = (tile.first + j / V * tile.step) * slice.pitch + j % V;
    Lanes values[INPUTS];
    UNROLL for (int n = 0; n < INPUTS; ++n) values[n] = load<N>(row.origins[n] + at);
    UNROLL for (int k = 0; k < N; ++k) again[k] = WelfordCombine()(again[k], {inverse_count, sum_inputs(values)[k], 0, 0});
  }
  again = group.reduce(again, Lanewise<WelfordCombine>());
  return is_lost ? again : state;
}
