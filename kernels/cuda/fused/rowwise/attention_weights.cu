// From rows of products q·k to attention's weights: scale, mask and softmax.
// With GRADIENT, a second input has the gradient of each weight, which gives that of each score.
#include "attention.cuh"
#include "offsets.cuh"
#include "passes.cuh"
#include "rows.cuh"

constexpr int INPUTS = 1 + GRADIENT;

struct ScoreRow {
  Inputs<INPUTS> products;
  MaskRow mask;
  int keys, visible;  // the rest of a row is padding, and then what is_causal hides
  AccT scale;
};

template <int ITEMS>
struct ScoreTile : Tile<ITEMS, INPUTS> {
  bool has_seen = false;
};

// Turns the products into scores as they are loaded, so that the mask is read once.
template <int ITEMS>
INLINE ScoreTile<ITEMS> load_tile(const ScoreRow& row, const ThreadSlice& slice) {
  ScoreTile<ITEMS> tile = {{row.products, slice}};
  tile.for_each([&](Item<INPUTS> item) {
    item.values[0] = item.values[0] * row.scale;
    if (!row.mask.first && int(item.position) + V <= row.visible) {
      tile.has_seen = true;
    } else {
      UNROLL for (int k = 0; k < V; ++k) {
        const int key = int(item.position) + k;
        if (key < row.visible) tile.has_seen |= row.mask.shows(key, item.values[0][k]);
        else item.values[0][k] = hidden_score();
        if (GRADIENT && key >= row.keys) item.values[INPUTS - 1][k] = 0;
      }
    }
    UNROLL for (int n = 0; n < INPUTS; ++n) tile.packed[item.index][n] = pack<T>(item.values[n]);
  });
  return tile;
}

struct AttentionWeights {
  const T* products;
  const T* weights_grad;
  const Mask* mask;
  Weight* weights;  // times weight_scale
  ProductGrad* products_grad;
  T* scores_grad;  // null unless the mask has a gradient
  void* partials;
  Rows geometry;
  OffsetCalculator rows;  // from a row to its offset in the mask, and to its query
  i64 first_mask, mask_step, first_query;
  int keys;
  bool is_causal;
  AccT scale, weight_scale;

  static constexpr int LANES = 1;
  using State = Weighted<1>;  // of the weights' gradients
  using Combine = Merge<Weight>;

  struct Result {
    AccT max, inverse_sum, mean;
  };

  static INLINE Vector powers(const Item<INPUTS>& item, AccT max) {
    return generate<V>([&](int k) { return exponential<Weight>(item.values[0][k] - max); });
  }

  INLINE ScoreRow open(const ThreadSlice& slice) const {
    const Offsets at = rows(slice.line);
    ScoreRow row = {{{products + slice.origin}}, {mask ? mask + first_mask + at[0] : nullptr, mask_step}, keys, keys, scale};
    if (GRADIENT) row.products.origins[INPUTS - 1] = weights_grad + slice.origin;
    if (is_causal) row.visible = int(min(i64(keys), first_query + at[1] + 1));
    return row;
  }

  template <class Tile, class Group>
  INLINE State reduce(const ScoreRow&, const Tile& tile, const ThreadSlice&, Group group) const {
    AccT max = lowest();
    tile.for_each([&](const Item<INPUTS>& item) { max = fmax(max, fold<1>(item.values[0], Max())[0]); });
    max = group.reduce(max, Max());
    Array<AccT, 2> sums = {0, AccT(tile.has_seen)};
    tile.for_each([&](const Item<INPUTS>& item) { sums[0] += fold<1>(powers(item, max), Sum())[0]; });
    sums = group.reduce(sums, Lanewise<Sum>());
    State state = {max, sums[0], sums[1], {}};
    if constexpr (GRADIENT) {
      const AccT inverse = inverse_or_zero(state.sum);
      tile.for_each([&](const Item<INPUTS>& item) { accumulate(state.mean, powers(item, max) * inverse * item.values[INPUTS - 1]); });
      state.mean = group.reduce(state.mean, Lanewise<Sum>());
    }
    return state;
  }

  INLINE Result finish(const ScoreRow&, const State& state, const ThreadSlice&) const {
    return {state.sum == 0 ? 0 : state.max, state.is_undefined() ? hidden_score() : inverse_or_zero(state.sum), state.mean[0]};
  }

  INLINE bool needs_apply() const { return true; }

  INLINE void apply(const Result& row, const Item<INPUTS>& item, const ThreadSlice& slice) const {
    const i64 at = slice.offset(item.position);
    const Vector shares = powers(item, row.max) * row.inverse_sum;
    if (weights) store(weights + at, shares * weight_scale);
    if constexpr (GRADIENT) {
      const Vector slopes = shares * (item.values[INPUTS - 1] - row.mean);
      if (products_grad) store(products_grad + at, slopes * scale);
      if (scores_grad) store(scores_grad + at, slopes);
    }
  }
};

KERNEL(attention_weights_small, AttentionWeights, 256, 2) { one_pass<SMALL>(args); }
KERNEL(attention_weights_large, AttentionWeights, 512, 1) { one_pass<LARGE>(args); }
KERNEL(attention_weights_reduce, AttentionWeights, 256, 2) { reduce_pass<SMALL>(args); }
KERNEL(attention_weights_apply, AttentionWeights, 256, 2) { apply_pass<SMALL>(args); }
