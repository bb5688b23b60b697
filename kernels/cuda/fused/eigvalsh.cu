// eigvalsh for batches of matrices with n <= V, and its gradient. V lanes share a matrix, and
// lane i owns row i. As in LAPACK, Householder reflections make it real and tridiagonal, and the
// implicit QL method then finds the eigenvalues. A block is one warp, whose matrices move in step.
#include "complex.cuh"

constexpr int MATRICES = WARP / V;
constexpr int MAX_SWEEPS = 60;
constexpr Real EPSILON = IS_DOUBLE ? 0x1p-52 : 0x1p-23;
// Matrices are scaled to a peak near 1, beside which a square below this is nothing.
constexpr Real NEGLIGIBLE = IS_DOUBLE ? 0x1p-900 : 0x1p-100;

using Matrix = T[V][V + 1];  // padded, so that lanes reading a column hit different banks

template <class Value, class Merge>
INLINE Value over_rows(Value value, Merge merge) { return merge_lanes(value, 1, V, merge); }

// Moves the warp's matrices between device and shared memory, in coalesced order.
template <class Move>
INLINE void for_elements(i64 first, i64 batch, int n, Move move) {
  __syncwarp();
  const int count = int(smaller(MATRICES, batch - first)) * n * n;
  for (int k = threadIdx.x; k < count; k += WARP) move(first * n * n + k, k / (n * n), k / n % n, k % n);
  __syncwarp();
}

// Leaves the diagonal in d and the subdiagonal in e, and multiplies z by the reflections.
INLINE void tridiagonalise(T* a, T* z, int n, int row, Real& d, Real& e) {
  for (int k = 0; k + 1 < n; ++k) {
    // H = I - tau v vᴴ takes the column below the diagonal to (beta, 0, ...), with beta real.
    const T below = row > k && row < n ? a[k] : element(0), alpha = from_lane(below, k + 1);
    const Real length = over_rows(square(below), Sum());
    const bool skip = length < NEGLIGIBLE;
    const Real beta = skip ? 0 : -copysign(sqrt(length), re(alpha));
    const T gap = alpha - element(beta), tau = skip ? element(0) : gap * (-1 / beta);
    const T v = skip ? element(0) : row == k + 1 ? element(1) : below * conjugate(gap) * (1 / square(gap));
    if (row == k) e = beta;

    T av = element(0), zv = element(0);
    for (int j = k + 1; j < n; ++j) {
      const T v_j = from_lane(v, j);
      av = av + a[j] * v_j;
      if (z) zv = zv + z[j] * v_j;
    }
    // Hᴴ A H = A - v wᴴ - w vᴴ
    const T p = row > k && row < n ? tau * av : element(0);
    const T w = p - v * (re(tau * over_rows(conjugate(p) * v, Sum())) / 2);
    zv = zv * tau;
    for (int j = k + 1; j < n; ++j) {
      const T v_j = conjugate(from_lane(v, j)), w_j = conjugate(from_lane(w, j));
      a[j] = a[j] - v * w_j - w * v_j;
      if (z) z[j] = z[j] - zv * v_j;
    }
  }
  if (row < n) d = re(a[row]);
}

// Turns d into the eigenvalues, and rotates the columns of z with them. False if it gives up.
INLINE bool diagonalise(T* z, int n, int row, Real& d, Real& e) {
  bool converged = true;
  for (int l = 0; l + 1 < n; ++l) {
    for (int sweep = 0;; ++sweep) {
      // The block from l to m has no negligible subdiagonal element.
      const Real next = from_lane(d, min(row + 1, V - 1));
      const bool ends = row >= n - 1 || fabs(e) <= EPSILON / 2 * (Real(0.25) + fabs(d) + fabs(next));
      const int m = __ffs(__ballot_sync(ALL_LANES, ends && row >= l) >> (threadIdx.x - row)) - 1;
      if (sweep == MAX_SWEEPS && m > l) converged = false;
      const bool active = m > l && converged;
      if (!__any_sync(ALL_LANES, active)) break;

      const Real d_l = from_lane(d, l), e_l = from_lane(e, l);
      const Real half = (from_lane(d, l + 1) - d_l) / 2;  // for Wilkinson's shift
      Real g = from_lane(d, m) - d_l + e_l * e_l / (half + copysign(sqrt(half * half + e_l * e_l), half));
      Real s = 1, c = 1, p = 0;
      for (int i = n - 2; i >= l; --i) {
        const Real e_i = from_lane(e, i), d_i = from_lane(d, i), d_next = from_lane(d, i + 1);
        if (!active || i >= m) continue;
        const Real f = s * e_i, b = c * e_i, radius2 = f * f + g * g;
        const bool skip = radius2 < NEGLIGIBLE;
        const Real radius = sqrt(radius2), inverse = 1 / radius;
        s = skip ? 0 : f * inverse;
        c = skip ? 1 : g * inverse;
        g = d_next - p;
        const Real r = (d_i - g) * s + 2 * c * b;
        p = s * r;
        if (row == i + 1) d = g + p, e = row == m ? 0 : radius;
        g = c * r - b;
        if (z) {
          const T left = z[i], right = z[i + 1];
          z[i] = left * c - right * s;
          z[i + 1] = left * s + right * c;
        }
      }
      if (active && row == l) d -= p, e = g;
    }
  }
  return converged;
}

KERNEL(32) solve(const T* __restrict__ x, Real* __restrict__ values, T* __restrict__ vectors, i64 batch,
                 int n, int lower) {
  __shared__ Matrix as[MATRICES], zs[MATRICES];
  const int own = threadIdx.x / V, row = threadIdx.x % V;
  T *a = as[own][row], *z = vectors ? zs[own][row] : nullptr;
  for (i64 first = i64(blockIdx.x) * MATRICES; first < batch; first += i64(gridDim.x) * MATRICES) {
    __syncwarp();  // the last round's vectors may still be on their way out
    for (int j = 0; j < n; ++j) a[j] = element(0), zs[own][row][j] = element(j == row);
    for_elements(first, batch, n, [&](i64 at, int matrix, int i, int j) {
      if (i == j) as[matrix][i][i] = element(re(x[at]));
      else if ((i > j) == bool(lower)) as[matrix][i][j] = x[at], as[matrix][j][i] = conjugate(x[at]);
    });

    Real peak = 0, poison = 0;
    for (int j = 0; j < n; ++j) {
      peak = fmax(peak, fmax(fabs(re(a[j])), fabs(im(a[j]))));
      poison += square(a[j] * Real(0));
    }
    bool sound = over_rows(poison, Sum()) == 0;
    const Real unit = unit_for(over_rows(peak, Max()));
    for (int j = 0; j < n; ++j) a[j] = sound ? a[j] * unit : element(0);

    Real d = 0, e = 0;
    tridiagonalise(a, z, n, row, d, e);
    sound &= diagonalise(z, n, row, d, e);

    int rank = 0;
    for (int j = 0; j < n; ++j) {
      const Real other = from_lane(d, j);
      rank += other < d || (other == d && j < row);
    }
    const Real spoil = sound ? 1 : Real(__uint_as_float(0x7fc00000u));
    if (!sound) rank = row;
    if (values && row < n && first + own < batch) values[(first + own) * n + rank] = d / unit * spoil;
    if (!z) continue;
    for (int j = 0; j < n; ++j) a[__shfl_sync(ALL_LANES, rank, j, V)] = z[j] * spoil;
    for_elements(first, batch, n, [&](i64 at, int matrix, int i, int j) { vectors[at] = as[matrix][i][j]; });
  }
}

// x_grad = V diag(g) Vᴴ. Lane j makes column j.
KERNEL(32) gradient(const T* __restrict__ vectors, const Real* __restrict__ values_grad,
                    T* __restrict__ x_grad, i64 batch, int n) {
  __shared__ Matrix plain[MATRICES], weighted[MATRICES];
  const int own = threadIdx.x / V, j = threadIdx.x % V;
  for (i64 first = i64(blockIdx.x) * MATRICES; first < batch; first += i64(gridDim.x) * MATRICES) {
    for_elements(first, batch, n, [&](i64 at, int matrix, int i, int k) {
      plain[matrix][i][k] = conjugate(vectors[at]);
      weighted[matrix][i][k] = vectors[at] * values_grad[(first + matrix) * n + k];
    });
    if (j >= n || first + own >= batch) continue;
    for (int i = 0; i < n; ++i) {
      T sum = element(0);
      for (int k = 0; k < n; ++k) sum = sum + weighted[own][i][k] * plain[own][j][k];
      x_grad[((first + own) * n + i) * n + j] = sum;
    }
  }
}
