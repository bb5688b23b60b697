// The symmetric eigenproblem, one matrix to an item: Householder reflections make it tridiagonal,
// and the implicit QL method finishes. Eigenvectors are built as rows, so all work is on rows.

#define MAX_SWEEPS 60
#define EPSILON ((REAL)(sizeof(REAL) == 4 ? 0x1p-23f : 0x1p-52f))
// For a square, in a matrix scaled to a peak near 1.
#define NEGLIGIBLE (EPSILON * EPSILON * EPSILON * EPSILON / 256)

INLINE REAL dot_rows(GLOBAL const REAL* a, GLOBAL const REAL* b, INDEX n) {
  REAL lanes[8] = {0}, sum = 0;
  INDEX at = 0;
  for (; at + 8 <= n; at += 8) {
    for (int k = 0; k < 8; ++k) lanes[k] += a[at + k] * b[at + k];
  }
  for (int k = 0; k < 8; ++k) sum += lanes[k];
  for (; at < n; ++at) sum += a[at] * b[at];
  return sum;
}

INLINE void add_row(GLOBAL REAL* target, REAL factor, GLOBAL const REAL* row, INDEX n) {
  for (INDEX k = 0; k < n; ++k) target[k] += factor * row[k];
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
  for (INDEX k = 0; k < n; ++k) {
    const INDEX m = n - k - 1;
    GLOBAL REAL *v = a + k * n + k + 1, *rest = v + n;
    const REAL length = dot_rows(v, v, m);
    d[k] = a[k * n + k];
    e[k] = m == 1 ? v[0] : 0;
    if (m < 2 || length < NEGLIGIBLE) continue;
    // H = I - tau v vᵀ takes the row right of the diagonal to (e, 0, ...).
    e[k] = -copysign(sqrt(length), v[0]);
    v[0] -= e[k];
    const REAL tau = -1 / (e[k] * v[0]);
    for (INDEX i = 0; i < m; ++i) w[i] = tau * dot_rows(rest + i * n, v, m);
    add_row(w, -tau / 2 * dot_rows(w, v, m), v, m);
    for (INDEX i = 0; i < m; ++i) {
      add_row(rest + i * n, -v[i], w, m);
      add_row(rest + i * n, -w[i], v, m);
    }
    if (!z) continue;
    for (INDEX j = 0; j < n; ++j) w[j] = 0;
    for (INDEX i = 0; i < m; ++i) add_row(w, tau * v[i], z + (k + 1 + i) * n, n);
    for (INDEX i = 0; i < m; ++i) add_row(z + (k + 1 + i) * n, -v[i], w, n);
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
        if (z) rotate_rows(z + i * n, z + (i + 1) * n, c, s, n);
      }
      d[l] -= p;
      e[l] = g;
      e[m] = 0;
    }
  }
  return true;
}

// `scratch` has 2 n² + 3 n values for each matrix.
INLINE void eigh(GLOBAL const REAL* x, GLOBAL REAL* values, GLOBAL REAL* vectors,
                 GLOBAL REAL* scratch, INDEX item, INDEX n, bool lower, bool with_vectors) {
  GLOBAL REAL* a = scratch + item * n * (2 * n + 3);
  GLOBAL REAL *d = a + n * n, *e = d + n, *w = e + n, *z = with_vectors ? w + n : 0;
  x += item * n * n;
  REAL peak = 0;
  for (INDEX i = 0; i < n; ++i) {
    for (INDEX j = 0; j <= i; ++j) {
      const REAL value = a[i * n + j] = a[j * n + i] = lower ? x[i * n + j] : x[j * n + i];
      peak = fabs(value) > peak || value != value ? fabs(value) : peak;
      if (z) z[i * n + j] = z[j * n + i] = i == j;
    }
  }
  bool sound = isfinite(peak);
  const int exponent = sound && peak > 0 ? ilogb(peak) + 1 : 0;  // a power of two scales exactly
  if (sound) {
    for (INDEX k = 0; k < n * n; ++k) a[k] = ldexp(a[k], -exponent);
    tridiagonalize(a, z, d, e, w, n);
    sound = diagonalize(z, d, e, n);
  }
  for (INDEX i = 0; i < n; ++i) {
    INDEX rank = sound ? 0 : i;
    for (INDEX j = 0; sound && j < n; ++j) rank += d[j] < d[i] || (d[j] == d[i] && j < i);
    values[item * n + rank] = sound ? ldexp(d[i], exponent) : NAN;
    for (INDEX k = 0; z && k < n; ++k) vectors[(item * n + k) * n + rank] = sound ? z[i * n + k] : NAN;
  }
}
