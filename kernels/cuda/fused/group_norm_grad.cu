// group_norm_grad, from the Terms of each channel of each sample: [N, channels, parts].
#include "normalise.cuh"

// Channels first: a team of threads per stretch of one channel.
KERNEL(256) sum_runs(const T* __restrict__ x, const T* __restrict__ y_grad, const Real* mean,
                     const Real* variance, Real* sums, i64 runs, i64 parts, i64 positions, i64 size,
                     int team_size, double epsilon) {
  const Team team = {team_size};
  const i64 pieces = runs * parts;
  FOR_ROUNDS(round, pieces, team) {
    const i64 piece = round * team.per_block() + team.number();
    Terms terms = {};
    if (piece < pieces) {
      const Stretch walk(piece, parts, positions, team.rank(), team.size);
      const i64 base = walk.run * positions, unit = walk.run / size;
      const Real centre = mean[unit], rstd = inverse_std(variance[unit], epsilon);
      FOR_VECTORS(at, walk) {
        const Vector<> values = load(x + base + at), dy = load(y_grad + base + at);
        FOR_LANES(k) add(terms, (values[k] - centre) * rstd, dy[k]);
      }
    }
    terms = team.merge(terms, EachOf<Sum>());
    if (piece < pieces && team.rank() == 0) reinterpret_cast<Terms*>(sums)[piece] = terms;
  }
}

KERNEL(256) sum_bands(const T* __restrict__ x, const T* __restrict__ y_grad, const Real* mean,
                      const Real* variance, Real* sums, i64 samples, i64 parts, i64 positions,
                      i64 channels, int columns, i64 size, double epsilon) {
  FOR_PIECES(piece, samples * parts * Band::count(channels, columns)) {
    const Band walk(piece, parts, positions, channels, columns);
    const i64 run = walk.sample * channels + walk.channel;
    Vector<> centres = {}, rstds = {};
    if (walk.inside) {
      FOR_LANES(k) {
        centres[k] = mean[(run + k) / size];
        rstds[k] = inverse_std(variance[(run + k) / size], epsilon);
      }
    }
    Terms terms[V] = {};
    FOR_VECTORS(at, walk) {
      const Vector<> values = load(x + at), dy = load(y_grad + at);
      FOR_LANES(k) add(terms[k], (values[k] - centres[k]) * rstds[k], dy[k]);
    }
    FOR_LANES(k) {
      const Terms all = merge_columns(terms[k], columns, EachOf<Sum>());
      if (walk.leads(columns)) reinterpret_cast<Terms*>(sums)[(run + k) * parts + walk.part] = all;
    }
  }
}

KERNEL(256) fit_lines(const Real* sums, const void* scale, const Real* mean, const Real* variance,
                      Real* lines, int scale_is_wide, i64 units, i64 groups, i64 size, i64 parts,
                      i64 positions, double epsilon) {
  const Affine gains = {scale, scale_is_wide, 1};
  FOR_PIECES(unit, units) {
    Several<double, 3> total = {};
    for (i64 slot = threadIdx.x; slot < size * parts; slot += blockDim.x) {
      const Terms terms = reinterpret_cast<const Terms*>(sums)[unit * size * parts + slot];
      const double gain = gains[unit % groups * size + slot / parts];
      total = EachOf<Sum>()(total, {{terms[E], terms[DY] * gain, terms[DY_E] * gain}});
    }
    total = merge_block(total, EachOf<Sum>());
    if (threadIdx.x == 0) {
      const Real rstd = inverse_std(variance[unit], epsilon);
      reinterpret_cast<Line*>(lines)[unit] = fit_line(total, size * positions, mean[unit], rstd);
    }
  }
}

KERNEL(256) sum_affine(const Real* sums, const Real* lines, void* scale_grad, void* bias_grad,
                       int scale_is_wide, int bias_is_wide, i64 samples, i64 channels, i64 size,
                       i64 parts) {
  FOR_PIECES(channel, channels) {
    Several<double, 2> total = {};
    for (i64 slot = threadIdx.x; slot < samples * parts; slot += blockDim.x) {
      const i64 run = slot / parts * channels + channel;
      const Terms terms = reinterpret_cast<const Terms*>(sums)[run * parts + slot % parts];
      total[0] += terms[DY_E] + double(reinterpret_cast<const Line*>(lines)[run / size].offset) * terms[DY];
      total[1] += terms[DY];
    }
    total = merge_block(total, EachOf<Sum>());
    if (threadIdx.x == 0) {
      write(scale_grad, scale_is_wide, channel, total[0]);
      write(bias_grad, bias_is_wide, channel, total[1]);
    }
  }
}

// Both apply kernels go backwards, to start with what the sums left in the L2 cache.
KERNEL(256) apply_runs(const T* __restrict__ x, const T* __restrict__ y_grad, const void* scale,
                       const Real* lines, T* __restrict__ x_grad, int scale_is_wide, i64 units,
                       i64 parts, i64 groups, i64 size, i64 positions) {
  const Affine gains = {scale, scale_is_wide, 1};
  FOR_PIECES(piece, units * parts) {
    const Stretch walk(units * parts - 1 - piece, parts, size * positions, threadIdx.x, blockDim.x);
    const Line line = reinterpret_cast<const Line*>(lines)[walk.run];
    const i64 base = walk.run * size * positions, first_channel = walk.run % groups * size;
    FOR_VECTORS(at, walk) {
      Vector<> values = load(x + base + at);
      const Vector<> dy = load(y_grad + base + at);
      const Real gain = gains[first_channel + at / positions];
      FOR_LANES(k) values[k] = line.x_grad(values[k], dy[k] * gain);
      values.store(x_grad + base + at);
    }
  }
}

KERNEL(256) apply_bands(const T* __restrict__ x, const T* __restrict__ y_grad, const void* scale,
                        const Real* lines, T* __restrict__ x_grad, int scale_is_wide, i64 samples,
                        i64 parts, i64 positions, i64 channels, int columns, i64 size) {
  const i64 pieces = samples * parts * Band::count(channels, columns);
  FOR_PIECES(piece, pieces) {
    const Band walk(pieces - 1 - piece, parts, positions, channels, columns);
    if (!walk.inside) continue;
    Line own[V];
    Vector<> gains;
    FOR_LANES(k) {
      own[k] = reinterpret_cast<const Line*>(lines)[(walk.sample * channels + walk.channel + k) / size];
      gains[k] = Affine{scale, scale_is_wide, 1}[walk.channel + k];
    }
    FOR_VECTORS(at, walk) {
      Vector<> values = load(x + at);
      const Vector<> dy = load(y_grad + at);
      FOR_LANES(k) values[k] = own[k].x_grad(values[k], dy[k] * gains[k]);
      values.store(x_grad + at);
    }
  }
}
