// softmax along the last axis, with Rows as the Geometry, or along another, with Columns.
#include "columns.cuh"
#include "passes.cuh"
#include "rows.cuh"

// Σexp(x - max)
struct ExpSum {
  AccT max, sum;

  INLINE ExpSum operator+(const ExpSum& other) const {
    if (sum == 0) return other;
    if (other.sum == 0) return *this;
    const AccT factor = exponential<T>(-fabs(max - other.max));
    return max < other.max ? ExpSum{other.max, sum * factor + other.sum} : ExpSum{max, other.sum * factor + sum};
  }
};

struct Softmax {
  const T* x;
  T* out;
  void* partials;
  Geometry geometry;

  static constexpr int LANES = Geometry::LANES;
  using Lanes = Array<AccT, LANES>;
  using State = Array<ExpSum, LANES>;
  using Combine = Lanewise<Sum>;

  struct Result {
    Lanes max, inverse_sum;
  };

  static INLINE Vector exponentials(const Vector& values) {
    return generate<V>([&](int k) { return exponential<T>(values[k]); });
  }

  INLINE Inputs<1> open(const ThreadSlice& slice) const { return {{x + slice.origin}}; }

  template <class Tile, class Group>
  INLINE State reduce(const Inputs<1>&, const Tile& tile, const ThreadSlice&, Group group) const {
    Lanes max = filled<LANES>(lowest()), sum = {};
    tile.for_each([&](const Item<1>& item) { max = Lanewise<Max>()(max, fold<LANES>(item.values[0], Max())); });
    max = group.reduce(max, Lanewise<Max>());
    tile.for_each([&](const Item<1>& item) { accumulate(sum, exponentials(item.values[0] - max)); });
    sum = group.reduce(sum, Lanewise<Sum>());
    return generate<LANES>([&](int k) { return ExpSum{max[k], sum[k]}; });
  }

  INLINE Result finish(const Inputs<1>&, const State& state, const ThreadSlice&) const {
    return {generate<LANES>([&](int k) { return state[k].max; }), generate<LANES>([&](int k) { return 1 / state[k].sum; })};
  }

  INLINE bool needs_apply() const { return true; }

  INLINE void apply(const Result& row, const Item<1>& item, const ThreadSlice& slice) const {
    store(out + slice.offset(item.position), exponentials(item.values[0] - row.max) * row.inverse_sum);
  }
};

constexpr int MIN_BLOCKS = sizeof(AccT) == 8 ? 2 : 3;  // a float64 exp takes many registers

KERNEL(softmax_small, Softmax, 256, MIN_BLOCKS) { one_pass<SMALL>(args); }
KERNEL(softmax_large, Softmax, 512, 1) { one_pass<LARGE>(args); }
KERNEL(softmax_reduce, Softmax, 256, 2) { reduce_pass<SMALL>(args); }
KERNEL(softmax_apply, Softmax, 256, MIN_BLOCKS) { apply_pass<SMALL>(args); }
