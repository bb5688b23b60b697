// eigvalsh for batches of matrices with n <= WIDTH. LANES threads share a matrix, and each owns
// ROWS of its rows. As in LAPACK, Householder reflections make it real and tridiagonal, and the
// implicit QL method then finds the eigenvalues. The eigenvectors take the matrix's place.
// A block is one warp, whose matrices move in step.
#include "complex.cuh"
#include "divisor.cuh"
#include "reduce.cuh"

constexpr int LANES = WIDTH < WARP ? WIDTH : WARP, ROWS = WIDTH / LANES, MATRICES = WARP / LANES;
constexpr int MAX_SWEEPS = 60;
constexpr Real EPSILON = sizeof(Real) == 8 ? 0x1p-52 : 0x1p-23;
// Matrices are scaled to a peak near 1, beside which a square below this is nothing.
constexpr Real NEGLIGIBLE = sizeof(Real) == 8 ? 0x1p-900 : 0x1p-100;

// Column-major, and padded so that lanes hit different banks along a row too.
struct Matrix {
  T columns[WIDTH][WIDTH + 1];
  INLINE T& operator()(int row, int column) { return columns[column][row]; }
};

// One lane's registers of a vector that is distributed over a matrix's lanes.
template <class Value> using Fragment = Array<Value, ROWS>;

INLINE int lane() { return threadIdx.x % LANES; }

// Loops over a Fragment: `r` is the register, and `index` its element's index in the whole vector.
#define FOR_FRAGMENT(r, index) UNROLL for (int r = 0, index = lane(); r < ROWS; ++r, index += LANES)

INLINE Real shuffle(Real a, int source) { return __shfl_sync(ALL_LANES, a, source, LANES); }
INLINE Pair shuffle(Pair a, int source) { return {shuffle(a.re, source), shuffle(a.im, source)}; }

// Gives one element of the vector to all of a matrix's lanes, which must ask for the same index.
template <class Value>
INLINE Value broadcast(const Fragment<Value>& vector, int index) {
  static_assert(ROWS <= 2);
  const Value low = vector[0], high = vector[ROWS - 1];
  return shuffle(index < LANES ? low : high, index);
}

template <class Value, class Combine>
INLINE Value reduce_lanes(Value value, Combine combine) { return warp_reduce(value, combine, 1, LANES); }

// Leaves the diagonal in d and the subdiagonal in e. Column k keeps the v of reflection k below
// the diagonal, and its tau on it.
INLINE void tridiagonalize(Matrix& a, int n, Fragment<Real>& d, Fragment<Real>& e) {
#pragma unroll 1
  for (int k = 0; k + 1 < n; ++k) {
    // H = I - tau v vᴴ takes the column below the diagonal to (beta, 0, ...), with beta real.
    Fragment<T> v, w = {};
    Real length = 0;
    FOR_FRAGMENT(r, row) v[r] = row > k && row < n ? a(row, k) : element(0), length += square(v[r]);
    length = reduce_lanes(length, Sum());
    const bool skip = length < NEGLIGIBLE;
    const T alpha = broadcast(v, k + 1);
    const Real beta = skip ? 0 : -copysign(sqrt(length), re(alpha));
    const T gap = alpha - element(beta), tau = skip ? element(0) : gap * (-1 / beta);
    const T over_gap = skip ? element(0) : conjugate(gap) * (1 / square(gap));
    FOR_FRAGMENT(r, row) {
      v[r] = row == k + 1 ? element(1) : v[r] * over_gap;
      if (row == k) d[r] = re(a(k, k)), e[r] = beta;
      if (row >= k) a(row, k) = row == k ? tau : v[r];
    }
    __syncwarp();

    // Hᴴ A H = A - v wᴴ - w vᴴ
#pragma unroll 2
    for (int j = k + 1; j < n; ++j) {
      FOR_FRAGMENT(r, row) w[r] = w[r] + a(row, j) * a(j, k);
    }
    T overlap = element(0);
    FOR_FRAGMENT(r, row) {
      w[r] = row > k && row < n ? tau * w[r] : element(0);
      overlap = overlap + conjugate(w[r]) * v[r];
    }
    const Real shift = re(tau * reduce_lanes(overlap, Sum())) / 2;
    FOR_FRAGMENT(r, row) w[r] = w[r] - v[r] * shift;
#pragma unroll 2
    for (int j = k + 1; j < n; ++j) {
      const T v_j = conjugate(a(j, k)), w_j = conjugate(broadcast(w, j));
      FOR_FRAGMENT(r, row) a(row, j) = a(row, j) - v[r] * w_j - w[r] * v_j;
    }
  }
  FOR_FRAGMENT(r, row) if (row == n - 1) d[r] = re(a(row, row));
}

// Replaces the reflections by their product, from the last one back, as LAPACK's orgtr does.
// Here a lane owns columns.
INLINE void accumulate_reflections(Matrix& a, int n) {
#pragma unroll 1
  for (int k = n - 2; k >= -1; --k) {
    __syncwarp();
    FOR_FRAGMENT(r, i) if (i > k) a(i, k + 1) = a(k + 1, i) = element(i == k + 1);
    __syncwarp();
    if (k < 0) break;
    FOR_FRAGMENT(r, column) {
      if (column <= k || column >= n) continue;
      T overlap = element(0);
#pragma unroll 2
      for (int i = k + 1; i < n; ++i) overlap = overlap + conjugate(a(i, k)) * a(i, column);
      overlap = overlap * a(k, k);
#pragma unroll 2
      for (int i = k + 1; i < n; ++i) a(i, column) = a(i, column) - a(i, k) * overlap;
    }
  }
}

// The first row from l on whose subdiagonal element is negligible.
INLINE int end_of_block(int l, int n, const Fragment<Real>& d, const Fragment<Real>& e) {
  int end = WIDTH;
  FOR_FRAGMENT(r, row) {
    const Real low = d[r], high = d[ROWS - 1];
    const Real next = shuffle(lane() == 0 ? high : low, lane() + 1);
    const bool ends = row >= n - 1 || fabs(e[r]) <= EPSILON / 2 * (Real(0.25) + fabs(d[r]) + fabs(next));
    const unsigned votes = __ballot_sync(ALL_LANES, ends && row >= l) >> (threadIdx.x - lane());
    if (votes) end = min(end, r * LANES + __ffs(votes) - 1);
  }
  return end;
}

// Turns d into the eigenvalues, and may rotate the columns of z with them. False if it gives up.
INLINE bool diagonalize(Matrix& z, bool with_vectors, int n, Fragment<Real>& d, Fragment<Real>& e) {
  bool converged = true;
#pragma unroll 1
  for (int l = 0; l + 1 < n; ++l) {
#pragma unroll 1
    for (int sweep = 0;; ++sweep) {
      const int m = end_of_block(l, n, d, e);
      if (sweep == MAX_SWEEPS && m > l) converged = false;
      const bool active = m > l && converged;
      if (!__any_sync(ALL_LANES, active)) break;

      const Real d_l = broadcast(d, l), e_l = broadcast(e, l);
      const Real half = (broadcast(d, l + 1) - d_l) / 2;  // for Wilkinson's shift
      Real d_next = broadcast(d, m);
      Real g = d_next - d_l + e_l * e_l / (half + copysign(sqrt(half * half + e_l * e_l), half));
      Real s = 1, c = 1, p = 0;
#pragma unroll 1
      for (int i = MATRICES == 1 ? m - 1 : n - 2; i >= l; --i) {
        const Real e_i = broadcast(e, i), d_i = broadcast(d, i);
        if (!active || i >= m) continue;
        const Real f = s * e_i, b = c * e_i, radius2 = f * f + g * g;
        const bool skip = radius2 < NEGLIGIBLE;
        const Real radius = sqrt(radius2), inverse = 1 / radius;
        s = skip ? 0 : f * inverse;
        c = skip ? 1 : g * inverse;
        g = d_next - p;
        const Real t = (d_i - g) * s + 2 * c * b;
        p = s * t;
        FOR_FRAGMENT(r, row) {
          if (row == i + 1) d[r] = g + p, e[r] = row == m ? 0 : radius;
          if (!with_vectors) continue;
          const T left = z(row, i), right = z(row, i + 1);
          z(row, i) = left * c - right * s;
          z(row, i + 1) = left * s + right * c;
        }
        g = c * t - b;
        d_next = d_i;
      }
      FOR_FRAGMENT(r, row) if (active && row == l) d[r] -= p, e[r] = g;
    }
  }
  return converged;
}

struct Arguments {
  const T* x;
  Real* values;
  T* vectors;
  T* workspace;  // a Matrix per block, where that is too large for shared memory
  i64 batch;
  Divisor n;
  int lower;
};

// Visits the warp's matrices in device memory, in coalesced order.
template <class Visit>
INLINE void for_elements(const Arguments& args, i64 first, Visit visit) {
  const int n = int(args.n.value), count = int(min(i64(MATRICES), args.batch - first)) * n * n;
  __syncwarp();
#pragma unroll 2
  for (int k = threadIdx.x; k < count; k += WARP) {
    const int line = args.n.quotient32(k), matrix = args.n.quotient32(line);
    visit(first * n * n + k, matrix, line - matrix * n, k - line * n);
  }
  __syncwarp();
}

KERNEL(solve, Arguments, WARP, 8) {
#if IN_SHARED_MEMORY
  __shared__ Matrix matrices[MATRICES];
#else
  Matrix* matrices = reinterpret_cast<Matrix*>(args.workspace) + i64(blockIdx.x) * MATRICES;
#endif
  __shared__ int ranks[MATRICES][WIDTH];
  const int own = threadIdx.x / LANES, n = int(args.n.value);
  Matrix& a = matrices[own];
  for (i64 first = i64(blockIdx.x) * MATRICES; first < args.batch; first += i64(gridDim.x) * MATRICES) {
    for (int j = 0; j < n; ++j) FOR_FRAGMENT(r, row) a(row, j) = element(0);
    for_elements(args, first, [&](i64 at, int matrix, int i, int j) {
      if (i != j && (i > j) != bool(args.lower)) return;
      const T value = i == j ? element(re(args.x[at])) : args.x[at];
      matrices[matrix](j, i) = conjugate(value);
      matrices[matrix](i, j) = value;
    });

    Real peak = 0;
    for (int j = 0; j < n; ++j) FOR_FRAGMENT(r, row) peak = fmax(peak, magnitude(a(row, j)));
    const Real unit = scale_for(reduce_lanes(peak, Max()));
    bool is_valid = unit == unit;
    for (int j = 0; j < n; ++j) FOR_FRAGMENT(r, row) a(row, j) = is_valid ? a(row, j) * unit : element(0);

    Fragment<Real> d = {}, e = {};
    tridiagonalize(a, n, d, e);
    if (args.vectors) accumulate_reflections(a, n);
    is_valid &= diagonalize(a, args.vectors, n, d, e);

    Fragment<int> rank = {};
    for (int j = 0; j < n; ++j) {
      const Real other = broadcast(d, j);
      FOR_FRAGMENT(r, row) rank[r] += other < d[r] || (other == d[r] && j < row);
    }
    const Real one_or_nan = is_valid ? 1 : not_a_number();
    FOR_FRAGMENT(r, row) {
      ranks[own][row] = rank[r] = is_valid ? rank[r] : row;
      if (args.values && row < n && first + own < args.batch) {
        args.values[(first + own) * n + rank[r]] = d[r] / unit * one_or_nan;
      }
      for (int j = 0; j < (is_valid ? 0 : n); ++j) a(row, j) = a(row, j) * one_or_nan;
    }
    if (!args.vectors) continue;
    for_elements(args, first, [&](i64 at, int matrix, int i, int j) {
      args.vectors[at - j + ranks[matrix][j]] = matrices[matrix](i, j);
    });
  }
}
