// The three tables of pointers that cublasGemmBatchedEx takes, for a batch of several axes.
#include "offsets.cuh"

struct PointerTable {
  const void* a;
  const void* b;
  const void* c;
  u64* table;
  i64 count;
  i64 first[3];  // the offset of each operand's first matrix
  int operand_bytes;
  int result_bytes;
  OffsetCalculator batch;
};

KERNEL(gemm_pointers, PointerTable, 128, 1) {
  const i64 matrix = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (matrix >= args.count) return;
  const Offsets offsets = args.batch(matrix);
  const void* const starts[] = {args.a, args.b, args.c};
  UNROLL for (int n = 0; n < OPERANDS; ++n) {
    const int bytes = n < 2 ? args.operand_bytes : args.result_bytes;
    args.table[n * args.count + matrix] = u64(starts[n]) + (args.first[n] + offsets[n]) * bytes;
  }
}
