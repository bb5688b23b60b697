// group_norm. Each thread sums about a shift of its own, and the summaries are merged pairwise,
// so an offset in the data costs no accuracy. A group too large for one block takes three
// launches: summarise, settle, apply.
#include "group_norm.cuh"

// Some of a group's n elements: their number over n, their mean as shift + offset, and their
// squared deviations from that mean, summed and divided by n. None of these can overflow unless
// the group's variance does.
struct Summary {
  Real weight, shift, offset, spread;
};

struct MergeSummaries {  // Chan, Golub and LeVeque's update
  INLINE Summary operator()(const Summary& a, const Summary& b) const {
    if (a.weight == 0) return b;
    if (b.weight == 0) return a;
    const Real weight = a.weight + b.weight, share = b.weight / weight;
    const Real gap = (b.shift - a.shift) + (b.offset - a.offset);
    return {weight, a.shift, a.offset + gap * share, a.spread + b.spread + gap * a.weight * share * gap};
  }
};

struct Moments {
  Real shift, linear, square;
  INLINE void add(Real value, Real weight) {
    const Real d = value - shift, weighted = d * weight;
    linear += weighted;
    square += weighted * d;
  }
  INLINE Summary summary(Real weight) const {
    const Real offset = linear / weight;
    return {weight, shift, offset, square - linear * offset};
  }
};

// Three of a thread's own vectors. Their median is a shift that one outlier cannot drag away.
template <class Walk>
INLINE Vector<> typical(const T* x, const Walk& walk) {
  const i64 second = walk.first + walk.step, third = second + walk.step;
  Vector<> a = load(x + walk.first);
  if (third >= walk.stop) return a;
  const Vector<> b = load(x + second), c = load(x + third);
  FOR_LANES(k) a[k] = fmax(fmin(a[k], b[k]), fmin(fmax(a[k], b[k]), c[k]));
  return a;
}

// xn = (x - mean) * rstd + offset, where offset makes up for the rounding of the mean.
struct Normaliser {
  Real mean, rstd, offset;
};

INLINE Normaliser settle(const Summary& all, double epsilon, i64 unit, Real* mean, Real* variance) {
  const Real rounded = all.shift + all.offset, spread = all.spread < 0 ? 0 : all.spread;
  const Real rstd = inverse_std(spread, epsilon);
  if (threadIdx.x == 0) {
    if (mean) mean[unit] = rounded;
    if (variance) variance[unit] = spread;
  }
  return {rounded, rstd, ((rounded - all.shift) - all.offset) * rstd};
}

INLINE Summary summarise(const T* run, const Stretch& walk, i64 length) {
  Summary own = {};
  if (walk.first < walk.stop) {
    const Real weight = 1 / Real(length);
    const Vector<> shifts = typical(run, walk);
    Moments moments = {shifts[0]};
    int vectors = 0;
    FOR_VECTORS(at, walk) {
      const Vector<> values = load(run + at);
      FOR_LANES(k) moments.add(values[k], weight);
      ++vectors;
    }
    own = moments.summary(vectors * V * weight);
  }
  return merge_block(own, MergeSummaries());
}

INLINE void apply(const T* run, T* out, const Stretch& walk, const Normaliser& group, Affine scale,
                  Affine bias, i64 first_channel, i64 span) {
  FOR_VECTORS(at, walk) {
    Vector<> values = load(run + at);
    const i64 channel = first_channel + at / span;
    const Real gain = scale[channel], intercept = bias[channel];
    FOR_LANES(k) values[k] = ((values[k] - group.mean) * group.rstd + group.offset) * gain + intercept;
    values.store(out + at);
  }
}

// Channels first, one block per group. The second read finds the group in cache.
KERNEL(512) whole_runs(const T* __restrict__ x, const void* scale, const void* bias,
                       T* __restrict__ y, Real* mean, Real* variance, int scale_is_wide,
                       int bias_is_wide, i64 units, i64 groups, i64 size, i64 positions,
                       double epsilon) {
  const i64 length = size * positions;
  FOR_PIECES(unit, units) {
    const Stretch walk(unit, 1, length, threadIdx.x, blockDim.x);
    const T* run = x + unit * length;
    const Normaliser group = settle(summarise(run, walk, length), epsilon, unit, mean, variance);
    if (y) {
      apply(run, y + unit * length, walk, group, {scale, scale_is_wide, 1}, {bias, bias_is_wide, 0},
            unit % groups * size, positions);
    }
  }
}

// summaries is [N, groups, parts].
KERNEL(256) summarise_runs(const T* __restrict__ x, Real* summaries, i64 units, i64 parts, i64 length) {
  FOR_PIECES(piece, units * parts) {
    const Stretch walk(piece, parts, length, threadIdx.x, blockDim.x);
    const Summary summary = summarise(x + walk.run * length, walk, length);
    if (threadIdx.x == 0) reinterpret_cast<Summary*>(summaries)[piece] = summary;
  }
}

// summaries is [N, channels, parts], so that a group's are again neighbours.
KERNEL(256) summarise_bands(const T* __restrict__ x, Real* summaries, i64 samples, i64 parts,
                            i64 positions, i64 channels, int columns, i64 length) {
  const Real weight = 1 / Real(length);
  FOR_PIECES(piece, samples * parts * Band::count(channels, columns)) {
    const Band walk(piece, parts, positions, channels, columns);
    Moments moments[V] = {};
    int rows = 0;
    if (walk.first < walk.stop) {
      const Vector<> shifts = typical(x, walk);
      FOR_LANES(k) moments[k].shift = shifts[k];
    }
    FOR_VECTORS(at, walk) {
      const Vector<> values = load(x + at);
      FOR_LANES(k) moments[k].add(values[k], weight);
      ++rows;
    }
    FOR_LANES(k) {
      const Summary own = rows ? moments[k].summary(rows * weight) : Summary{};
      const Summary summary = merge_columns(own, columns, MergeSummaries());
      const i64 slot = (walk.sample * channels + walk.channel + k) * parts + walk.part;
      if (walk.leads(columns)) reinterpret_cast<Summary*>(summaries)[slot] = summary;
    }
  }
}

KERNEL(256) settle_groups(const Real* summaries, Real* normalisers, Real* mean, Real* variance,
                          i64 units, i64 slots, double epsilon) {
  FOR_PIECES(unit, units) {
    Summary own = {};
    for (i64 slot = threadIdx.x; slot < slots; slot += blockDim.x) {
      own = MergeSummaries()(own, reinterpret_cast<const Summary*>(summaries)[unit * slots + slot]);
    }
    const Normaliser group = settle(merge_block(own, MergeSummaries()), epsilon, unit, mean, variance);
    if (threadIdx.x == 0) reinterpret_cast<Normaliser*>(normalisers)[unit] = group;
  }
}

// Both apply kernels go backwards, to start with what the summaries left in the L2 cache.
KERNEL(256) apply_runs(const T* __restrict__ x, const void* scale, const void* bias,
                       const Real* normalisers, T* __restrict__ y, int scale_is_wide,
                       int bias_is_wide, i64 units, i64 parts, i64 groups, i64 size, i64 positions) {
  const i64 length = size * positions;
  FOR_PIECES(piece, units * parts) {
    const Stretch walk(units * parts - 1 - piece, parts, length, threadIdx.x, blockDim.x);
    const Normaliser group = reinterpret_cast<const Normaliser*>(normalisers)[walk.run];
    apply(x + walk.run * length, y + walk.run * length, walk, group, {scale, scale_is_wide, 1},
          {bias, bias_is_wide, 0}, walk.run % groups * size, positions);
  }
}

KERNEL(256) apply_bands(const T* __restrict__ x, const void* scale, const void* bias,
                        const Real* normalisers, T* __restrict__ y, int scale_is_wide,
                        int bias_is_wide, i64 samples, i64 parts, i64 positions, i64 channels,
                        int columns, i64 size) {
  const i64 pieces = samples * parts * Band::count(channels, columns);
  FOR_PIECES(piece, pieces) {
    const Band walk(pieces - 1 - piece, parts, positions, channels, columns);
    if (!walk.inside) continue;
    Vector<> means, gains, intercepts;
    FOR_LANES(k) {
      const i64 channel = walk.channel + k, unit = (walk.sample * channels + channel) / size;
      const Normaliser group = reinterpret_cast<const Normaliser*>(normalisers)[unit];
      const Real gain = Affine{scale, scale_is_wide, 1}[channel];
      means[k] = group.mean;
      gains[k] = group.rstd * gain;
      intercepts[k] = group.offset * gain + Affine{bias, bias_is_wide, 0}[channel];
    }
    FOR_VECTORS(at, walk) {
      Vector<> values = load(x + at);
      FOR_LANES(k) values[k] = (values[k] - means[k]) * gains[k] + intercepts[k];
      values.store(y + at);
    }
  }
}
