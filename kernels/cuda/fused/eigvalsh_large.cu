// What goes before and after cuSOLVER: scaling, so that its squares stay in range, and NaN for a
// matrix that is not finite or does not converge. A block has one matrix at a time, since these
// passes are short beside the solver's n³ operations.
#include "complex.cuh"
#include "divisor.cuh"
#include "reduce.cuh"

constexpr int THREADS = 512;

// cuSOLVER's reflections are not orthogonal where the squares of a column are subnormal. In a matrix
// of exactly low rank, such as all ones, each step leaves only the rounding errors of the last, so
// some column gets there. Adding SHIFT to the diagonal keeps those errors from shrinking. It is
// odd, so that no ordinary matrix has its negative as an eigenvalue. Elements that are tiny from
// the start become 0, and GAIN moves the rest further from the subnormals.
constexpr Real SHIFT = 0.0461928, GAIN = 0x1p24, TINY = by_precision<Real>(0x1p-40, 0x1p-80);

INLINE Real shift_for(Real peak) { return peak * scale_for(peak) * SHIFT; }

template <class Visit>
INLINE void for_elements(const Divisor& n, Visit visit) {
#pragma unroll 4
  for (i64 at = threadIdx.x; at < n.value * n.value; at += THREADS) {
    const i64 i = n.quotient(at);
    visit(at, i, at - i * n.value);
  }
}

struct PrepareArguments {
  const T* x;
  T* matrices;  // column-major
  Real* peaks;
  int* info;
  Divisor n;
  int lower;
};

KERNEL(prepare, PrepareArguments, THREADS, 2) {
  const i64 n = args.n.value, start = blockIdx.x * n * n;
  const T* x = args.x + start;
  const auto hermitian = [&](i64 i, i64 j) {
    const bool is_given = (i > j) == bool(args.lower);
    const T value = x[is_given ? i * n + j : j * n + i];
    return i == j ? element(re(value)) : is_given ? value : conjugate(value);
  };
  Real peak = 0;
  for_elements(args.n, [&](i64, i64 i, i64 j) { peak = fmax(peak, magnitude(hermitian(i, j))); });
  peak = block_reduce(peak, Max());
  const Real unit = scale_for(peak);
  for_elements(args.n, [&](i64 at, i64 j, i64 i) {
    const T value = hermitian(i, j) * unit + element(i == j ? shift_for(peak) : 0);
    args.matrices[start + at] = unit == unit && magnitude(value) >= TINY ? value * GAIN : element(0);
  });
  if (threadIdx.x == 0) args.peaks[blockIdx.x] = peak, args.info[blockIdx.x] = 0;
}

struct FinishArguments {
  const T* matrices;
  const Real* peaks;
  const int* info;
  Real* values;
  T* vectors;
  Divisor n;
};

KERNEL(finish, FinishArguments, THREADS, 2) {
  const i64 n = args.n.value, start = blockIdx.x * n * n;
  const Real peak = args.peaks[blockIdx.x], unit = args.info[blockIdx.x] ? not_a_number() : scale_for(peak);
  Real* values = args.values + blockIdx.x * n;
  for (i64 i = threadIdx.x; i < n; i += THREADS) values[i] = (values[i] / GAIN - shift_for(peak)) / unit;
  if (!args.vectors) return;
  const Real one_or_nan = unit == unit ? 1 : unit;
  for_elements(args.n, [&](i64 at, i64 i, i64 j) {
    args.vectors[start + at] = args.matrices[start + j * n + i] * one_or_nan;
  });
}
