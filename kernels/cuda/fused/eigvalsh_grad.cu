// x_grad = V diag(g) Vᴴ.
#include "complex.cuh"
#include "divisor.cuh"

constexpr int THREADS = 256;
constexpr int TILE = 1056;  // one 32x32 matrix with its padding, or several smaller ones

struct Arguments {
  const T* vectors;
  const Real* values_grad;
  T* out;
  i64 batch;
  Divisor n;
  int per_block;
};

// The whole product, for `per_block` matrices that fit a tile.
KERNEL(gradient, Arguments, THREADS, 2) {
  __shared__ T adjoint[TILE], weighted[TILE];
  const int n = int(args.n.value), pitch = n | 1;  // odd, so that rows start in different banks
  const i64 first = i64(blockIdx.x) * args.per_block, start = first * n * n;
  const int count = int(min(i64(args.per_block), args.batch - first)) * n * n;
  for (int at = threadIdx.x; at < count; at += THREADS) {
    const int line = args.n.quotient32(at), k = at - line * n;
    const T value = args.vectors[start + at];
    adjoint[line * pitch + k] = conjugate(value);
    weighted[line * pitch + k] = value * args.values_grad[(first + args.n.quotient32(line)) * n + k];
  }
  __syncthreads();
  for (int at = threadIdx.x; at < count; at += THREADS) {
    const int line = args.n.quotient32(at), other = args.n.quotient32(line) * n + at - line * n;
    T sum = element(0);
    for (int k = 0; k < n; ++k) sum = sum + weighted[line * pitch + k] * adjoint[other * pitch + k];
    args.out[start + at] = sum;
  }
}

// V diag(g) alone, for cuBLAS to multiply by Vᴴ.
KERNEL(scale_columns, Arguments, THREADS, 2) {
  const i64 n = args.n.value, at = i64(blockIdx.x) * THREADS + threadIdx.x, line = args.n.quotient(at);
  if (at >= args.batch * n * n) return;
  args.out[at] = args.vectors[at] * args.values_grad[args.n.quotient(line) * n + at - line * n];
}
