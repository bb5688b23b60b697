// Repeats 16 bytes over an array of any dtype.
#include "vector.cuh"

struct Pattern {
  void* out;
  i64 bytes;
  u64 halves[2];
};

KERNEL(fill, Pattern, 256, 1) {
  const i64 at = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * 16;
  unsigned char* const out = static_cast<unsigned char*>(args.out);
  if (at + 16 <= args.bytes) {
    store(reinterpret_cast<u64*>(out + at), Array<u64, 2>{args.halves[0], args.halves[1]});
    return;
  }
#pragma unroll 1
  for (int k = 0; at + k < args.bytes; ++k) {
    out[at + k] = (unsigned char)(args.halves[k >> 3] >> 8 * (k & 7));
  }
}
