// group_norm. A group too large for one block takes three launches: summarise, settle, apply.
#include "normalise.cuh"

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
    const Normaliser group = settle(summarise(run, walk, length, whole_block()), epsilon,
                                    threadIdx.x == 0, unit, mean, variance);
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
    const Summary summary = summarise(x + walk.run * length, walk, length, whole_block());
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
    bool again = false;
    do {
      rows = 0;
      FOR_LANES(k) moments[k].linear = moments[k].square = 0;
      FOR_VECTORS(at, walk) {
        const Vector<> values = load(x + at);
        FOR_LANES(k) moments[k].add(values[k], weight);
        ++rows;
      }
      if (again || !rows) break;
      FOR_LANES(k) again |= moments[k].recentre(rows * weight);
    } while (again);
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
    const Normaliser group = settle(merge_block(own, MergeSummaries()), epsilon,
                                    threadIdx.x == 0, unit, mean, variance);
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
