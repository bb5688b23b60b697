// The symmetric eigenproblem, one matrix to an item: Householder reflections make it tridiagonal,
// and the implicit QL method finishes. Eigenvectors are built as rows, so all work is on rows.

#define MAX_SWEEPS 60
#define NEGLIGIBLE 0x1p-100f  // for a square, in a matrix scaled to a peak near 1

INLINE float dot_rows(global const float* a, global const float* b, long n) {
  float8 lanes = 0;
  long k = 0;
  for (; k + 8 <= n; k += 8) lanes += vload8(0, a + k) * vload8(0, b + k);
  float sum = dot(lanes.lo + lanes.hi, (float4)1);
  for (; k < n; ++k) sum += a[k] * b[k];
  return sum;
}

INLINE void add_row(global float* target, float factor, global const float* row, long n) {
  long k = 0;
  for (; k + 8 <= n; k += 8) vstore8(vload8(0, target + k) + factor * vload8(0, row + k), 0, target + k);
  for (; k < n; ++k) target[k] += factor * row[k];
}

INLINE void rotate_rows(global float* a, global float* b, float c, float s, long n) {
  long k = 0;
  for (; k + 8 <= n; k += 8) {
    const float8 upper = vload8(0, a + k), lower = vload8(0, b + k);
    vstore8(c * upper - s * lower, 0, a + k);
    vstore8(s * upper + c * lower, 0, b + k);
  }
  for (; k < n; ++k) {
    const float upper = a[k];
    a[k] = c * upper - s * b[k];
    b[k] = s * upper + c * b[k];
  }
}

// Leaves the diagonal in d and the subdiagonal in e. `w` is spare, and z may be null.
INLINE void tridiagonalize(global float* a, global float* z, global float* d, global float* e,
                           global float* w, long n) {
  for (long k = 0; k < n; ++k) {
    const long m = n - k - 1;
    global float *v = a + k * n + k + 1, *rest = v + n;
    const float length = dot_rows(v, v, m);
    d[k] = a[k * n + k];
    e[k] = m == 1 ? v[0] : 0;
    if (m < 2 || length < NEGLIGIBLE) continue;
    // H = I - tau v vᵀ takes the row right of the diagonal to (e, 0, ...).
    e[k] = -copysign(sqrt(length), v[0]);
    v[0] -= e[k];
    const float tau = -1 / (e[k] * v[0]);
    for (long i = 0; i < m; ++i) w[i] = tau * dot_rows(rest + i * n, v, m);
    add_row(w, -tau / 2 * dot_rows(w, v, m), v, m);
    for (long i = 0; i < m; ++i) {
      add_row(rest + i * n, -v[i], w, m);
      add_row(rest + i * n, -w[i], v, m);
    }
    if (!z) continue;
    for (long j = 0; j < n; ++j) w[j] = 0;
    for (long i = 0; i < m; ++i) add_row(w, tau * v[i], z + (k + 1 + i) * n, n);
    for (long i = 0; i < m; ++i) add_row(z + (k + 1 + i) * n, -v[i], w, n);
  }
}

INLINE bool diagonalize(global float* z, global float* d, global float* e, long n) {
  for (long l = 0; l < n; ++l) {
    for (int sweep = 0;; ++sweep) {
      long m = l;
      while (m + 1 < n && fabs(e[m]) > FLT_EPSILON / 2 * (0.25f + fabs(d[m]) + fabs(d[m + 1]))) ++m;
      if (m == l) break;
      if (sweep == MAX_SWEEPS) return false;
      const float gap = (d[l + 1] - d[l]) / 2;  // for Wilkinson's shift
      float g = d[m] - d[l] + e[l] * e[l] / (gap + copysign(sqrt(gap * gap + e[l] * e[l]), gap));
      float s = 1, c = 1, p = 0;
      for (long i = m - 1; i >= l; --i) {
        const float f = s * e[i], b = c * e[i], square = f * f + g * g;
        e[i + 1] = sqrt(square);
        s = square < NEGLIGIBLE ? 0 : f / e[i + 1];
        c = square < NEGLIGIBLE ? 1 : g / e[i + 1];
        g = d[i + 1] - p;
        const float r = (d[i] - g) * s + 2 * c * b;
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

// `scratch` has 2 n² + 3 n floats for each matrix.
kernel void eigh(global const float* x, global float* values, global float* vectors,
                 global float* scratch, long items, long n, int lower, int with_vectors) {
  const long item = get_global_id(0);
  if (item >= items) return;
  global float* a = scratch + item * n * (2 * n + 3);
  global float *d = a + n * n, *e = d + n, *w = e + n, *z = with_vectors ? w + n : 0;
  x += item * n * n;
  float peak = 0;
  for (long i = 0; i < n; ++i) {
    for (long j = 0; j <= i; ++j) {
      const float value = a[i * n + j] = a[j * n + i] = lower ? x[i * n + j] : x[j * n + i];
      peak = LARGER(fabs(value), peak);
      if (z) z[i * n + j] = z[j * n + i] = i == j;
    }
  }
  // A normal power of two, which scales exactly.
  const float unit = as_float(clamp(253 - (as_int(peak) >> 23), 2, 252) << 23);
  bool sound = isfinite(peak);
  if (sound) {
    for (long k = 0; k < n * n; ++k) a[k] *= unit;
    tridiagonalize(a, z, d, e, w, n);
    sound = diagonalize(z, d, e, n);
  }
  for (long i = 0; i < n; ++i) {
    long rank = sound ? 0 : i;
    for (long j = 0; sound && j < n; ++j) rank += d[j] < d[i] || (d[j] == d[i] && j < i);
    values[item * n + rank] = sound ? d[i] / unit : NAN;
    for (long k = 0; z && k < n; ++k) vectors[(item * n + k) * n + rank] = sound ? z[i * n + k] : NAN;
  }
}
