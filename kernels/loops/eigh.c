// The Hermitian eigenproblem, one matrix to an item: Householder reflections make it tridiagonal and
// real, and the implicit QL method finishes. Eigenvectors are built as rows, so all work is on rows.
// An element of an array is PARTS values: 1, or 2 if it is complex.

#define MAX_SWEEPS 60
#define EPSILON ((REAL)(sizeof(REAL) == 4 ? 0x1p-23f : 0x1p-52f))
// For a square, in a matrix scaled to a peak near 1.
#define NEGLIGIBLE (EPSILON * EPSILON * EPSILON * EPSILON / 256)

typedef struct {
  REAL re, im;
} Number;

INLINE Number number(REAL re, REAL im) { return (Number){re, PARTS == 2 ? im : 0}; }
INLINE Number get(GLOBAL const REAL* x, INDEX k) { return number(x[k * PARTS], x[k * PARTS + PARTS - 1]); }
INLINE Number conjugate(Number a) { return number(a.re, -a.im); }
INLINE Number scaled(Number a, REAL factor) { return number(a.re * factor, a.im * factor); }

INLINE void set(GLOBAL REAL* x, INDEX k, Number a) {
  x[k * PARTS + PARTS - 1] = a.im;
  x[k * PARTS] = a.re;
}

// a b + c
INLINE Number plus_product(Number a, Number b, Number c) {
  return number(c.re + a.re * b.re - (PARTS == 2 ? a.im * b.im : 0), c.im + a.re * b.im + a.im * b.re);
}

// The sum of conj(a) b, in four chains.
INLINE Number dot_rows(GLOBAL const REAL* a, GLOBAL const REAL* b, INDEX n) {
  Number sums[4] = {{0, 0}};
  INDEX at = 0;
  for (; at + 4 <= n; at += 4) {
    UNROLL for (int k = 0; k < 4; ++k) sums[k] = plus_product(conjugate(get(a, at + k)), get(b, at + k), sums[k]);
  }
  for (; at < n; ++at) sums[0] = plus_product(conjugate(get(a, at)), get(b, at), sums[0]);
  return number(sums[0].re + sums[1].re + (sums[2].re + sums[3].re), sums[0].im + sums[1].im + (sums[2].im + sums[3].im));
}

INLINE void add_row(GLOBAL REAL* target, Number factor, GLOBAL const REAL* row, INDEX n) {
  for (INDEX k = 0; k < n; ++k) set(target, k, plus_product(factor, get(row, k), get(target, k)));
}

INLINE void scale_row(GLOBAL REAL* row, Number factor, INDEX n) {
  for (INDEX k = 0; k < n; ++k) set(row, k, plus_product(factor, get(row, k), number(0, 0)));
}

INLINE void rotate_rows(GLOBAL REAL* a, GLOBAL REAL* b, REAL c, REAL s, INDEX n) {
  for (INDEX k = 0; k < n; ++k) {
    const REAL upper = a[k];
    a[k] = c * upper - s * b[k];
    b[k] = s * upper + c * b[k];
  }
}

// Leaves the diagonal in d and the subdiagonal in e. `w` is spare, and z may be null.
INLINE void tridiagonalize(GLOBAL REAL* a, GLOBAL REAL* z, GLOBAL REAL* d, GLOBAL REAL* e,
                           GLOBAL REAL* w, INDEX n) {
  const INDEX pitch = n * PARTS;
  for (INDEX k = 0; k < n; ++k) {
    const INDEX m = n - k - 1;
    GLOBAL REAL *v = a + k * pitch + (k + 1) * PARTS, *rest = v + pitch;
    const REAL square = dot_rows(v, v, m).re;
    d[k] = a[k * pitch + k * PARTS];
    e[k] = square < NEGLIGIBLE ? 0 : sqrt(square);
    if (e[k] == 0) continue;
    // H = I - tau conj(v) v^T takes the row right of the diagonal to (e phase, 0, ...).
    const Number first = get(v, 0);
    const REAL size = hypot(first.re, first.im), tau = 1 / (e[k] * (e[k] + size));
    const Number phase = size < NEGLIGIBLE ? number(-1, 0) : number(-first.re / size, -first.im / size);
    set(v, 0, scaled(phase, -e[k] - size));
    for (INDEX i = 0; i < m; ++i) set(w, i, scaled(dot_rows(rest + i * pitch, v, m), tau));
    add_row(w, number(-tau / 2 * dot_rows(w, v, m).re, 0), v, m);
    for (INDEX i = 0; i < m; ++i) {
      add_row(rest + i * pitch, scaled(conjugate(get(v, i)), -1), w, m);
      add_row(rest + i * pitch, scaled(conjugate(get(w, i)), -1), v, m);
    }
    scale_row(rest + PARTS, phase, m - 1);  // the next basis vector takes the phase out of e
    if (!z) continue;
    GLOBAL REAL* lower = z + (k + 1) * pitch;
    for (INDEX j = 0; j < pitch; ++j) w[j] = 0;
    for (INDEX i = 0; i < m; ++i) add_row(w, scaled(conjugate(get(v, i)), tau), lower + i * pitch, n);
    for (INDEX i = 0; i < m; ++i) add_row(lower + i * pitch, scaled(get(v, i), -1), w, n);
    scale_row(lower, conjugate(phase), n);
  }
}

INLINE bool diagonalize(GLOBAL REAL* z, GLOBAL REAL* d, GLOBAL REAL* e, INDEX n) {
  for (INDEX l = 0; l < n; ++l) {
    for (int sweep = 0;; ++sweep) {
      INDEX m = l;
      while (m + 1 < n && fabs(e[m]) > EPSILON / 2 * (0.25f + fabs(d[m]) + fabs(d[m + 1]))) ++m;
      if (m == l) break;
      if (sweep == MAX_SWEEPS) return false;
      const REAL gap = (d[l + 1] - d[l]) / 2;  // for Wilkinson's shift
      REAL g = d[m] - d[l] + e[l] * e[l] / (gap + copysign(sqrt(gap * gap + e[l] * e[l]), gap));
      REAL s = 1, c = 1, p = 0;
      for (INDEX i = m - 1; i >= l; --i) {
        const REAL f = s * e[i], b = c * e[i], square = f * f + g * g;
        e[i + 1] = sqrt(square);
        s = square < NEGLIGIBLE ? 0 : f / e[i + 1];
        c = square < NEGLIGIBLE ? 1 : g / e[i + 1];
        g = d[i + 1] - p;
        const REAL r = (d[i] - g) * s + 2 * c * b;
        p = s * r;
        d[i + 1] = g + p;
        g = c * r - b;
        if (z) rotate_rows(z + i * n * PARTS, z + (i + 1) * n * PARTS, c, s, n * PARTS);
      }
      d[l] -= p;
      e[l] = g;
      e[m] = 0;
    }
  }
  return true;
}

// `scratch` has 2 n² + 3 n elements for each matrix.
INLINE void eigh(GLOBAL const REAL* x, GLOBAL REAL* values, GLOBAL REAL* vectors,
                 GLOBAL REAL* scratch, INDEX item, INDEX n, bool lower, bool with_vectors) {
  GLOBAL REAL* a = scratch + item * n * (2 * n + 3) * PARTS;
  GLOBAL REAL *d = a + n * n * PARTS, *e = d + n, *w = e + n, *z = with_vectors ? w + n * PARTS : 0;
  x += item * n * n * PARTS;
  for (INDEX i = 0; i < n; ++i) {
    for (INDEX j = 0; j <= i; ++j) {
      Number value = lower ? get(x, i * n + j) : conjugate(get(x, j * n + i));
      if (i == j) value.im = 0;
      set(a, i * n + j, value), set(a, j * n + i, conjugate(value));
      if (z) set(z, i * n + j, number(i == j, 0)), set(z, j * n + i, number(i == j, 0));
    }
  }
  REAL peak = 0;
  for (INDEX k = 0; k < n * n * PARTS; ++k) peak = fabs(a[k]) > peak || a[k] != a[k] ? fabs(a[k]) : peak;
  bool sound = peak < INFINITY;
  const int exponent = sound && peak > 0 ? ilogb(peak) + 1 : 0;  // a power of two scales exactly
  if (sound) {
    for (INDEX k = 0; k < n * n * PARTS; ++k) a[k] = ldexp(a[k], -exponent);
    tridiagonalize(a, z, d, e, w, n);
    sound = diagonalize(z, d, e, n);
  }
  for (INDEX i = 0; i < n; ++i) {
    INDEX rank = sound ? 0 : i;
    for (INDEX j = 0; sound && j < n; ++j) rank += d[j] < d[i] || (d[j] == d[i] && j < i);
    values[item * n + rank] = sound ? ldexp(d[i], exponent) : NAN;
    for (INDEX k = 0; z && k < n; ++k) {
      set(vectors, (item * n + k) * n + rank, sound ? get(z, i * n + k) : number(NAN, NAN));
    }
  }
}
