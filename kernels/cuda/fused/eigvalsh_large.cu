// What goes before and after cuSOLVER: scaling, so that its squares stay in range, and NaN for a
// matrix that is not finite or does not converge. A block has one matrix at a time, since these
// passes are short beside the solver's n³ operations.
#include "complex.cuh"
#include "divisor.cuh"
#include "reduce.cuh"

constexpr int THREADS = 512;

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
  Real* units;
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
  const Real unit = scale_for(block_reduce(peak, Max()));
  for_elements(args.n, [&](i64 at, i64 j, i64 i) {
    args.matrices[start + at] = unit == unit ? hermitian(i, j) * unit : element(0);
  });
  if (threadIdx.x == 0) args.units[blockIdx.x] = unit, args.info[blockIdx.x] = 0;
}

struct FinishArguments {
  const T* matrices;
  const Real* units;
  const int* info;
  Real* values;
  T* vectors;
  Divisor n;
};

KERNEL(finish, FinishArguments, THREADS, 2) {
  const i64 n = args.n.value, start = blockIdx.x * n * n;
  const Real unit = args.info[blockIdx.x] ? not_a_number() : args.units[blockIdx.x];
  for (i64 i = threadIdx.x; i < n; i += THREADS) args.values[blockIdx.x * n + i] /= unit;
  if (!args.vectors) return;
  const Real one_or_nan = unit == unit ? 1 : unit;
  for_elements(args.n, [&](i64 at, i64 i, i64 j) {
    args.vectors[start + at] = args.matrices[start + j * n + i] * one_or_nan;
  });
}
