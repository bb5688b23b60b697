// What attention's kernels share: the mask, and a softmax that is taken piece by piece.
#include "tile.cuh"

INLINE AccT hidden_score() { return AccT(__uint_as_float(0xff800000u)); }  // -inf

// One query's row of the mask, which may be null.
struct MaskRow {
  const Mask* first;
  i64 step;

  // Applies it to a key's score, and says whether the query sees that key.
  INLINE bool shows(i64 key, AccT& score) const {
    if (!first) return true;
    const AccT given = AccT(load_scalar(first + key * step));
    if constexpr (is_same<Mask, bool>) score = given ? score : hidden_score();
    else score += given;
    return given != (is_same<Mask, bool> ? 0 : hidden_score());
  }
};

INLINE AccT inverse_or_zero(AccT sum) { return sum == 0 ? 0 : 1 / sum; }

// For some of a query's keys: Σexp(score - max), and the mean of N values under those weights.
// Unlike a weighted sum, a mean cannot overflow.
template <int N>
struct Weighted {
  AccT max, sum;
  AccT seen;  // above 0 if the mask shows any of the keys
  Array<AccT, N> mean;

  // Only a mask makes a query blind. Scores that are all -inf of themselves give NaN.
  INLINE bool is_undefined() const { return sum == 0 && seen > 0; }
};

// Element is the type of the results, which decides how exact an exponential must be.
template <class Element>
struct Merge {
  template <int N>
  INLINE Weighted<N> operator()(const Weighted<N>& a, const Weighted<N>& b) const {
    const AccT max = a.sum == 0 ? b.max : b.sum == 0 ? a.max : fmax(a.max, b.max);
    const auto share = [&](const Weighted<N>& x) { return x.sum == 0 ? 0 : x.sum * exponential<Element>(x.max - max); };
    const AccT of_a = share(a), of_b = share(b), inverse = inverse_or_zero(of_a + of_b);
    return {max, of_a + of_b, a.seen + b.seen, a.mean * (of_a * inverse) + b.mean * (of_b * inverse)};
  }
};
