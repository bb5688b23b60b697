// Every elementwise primitive, and transpose, which is a copy with other strides.

INLINE float16 apply(int op, float16 a, float16 b, float16 c, float value) {
  switch (op) {
    case OP_ADD: return a + b;
    case OP_ADD_SCALAR: return a + value;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_DIVIDE: return a / b;
    case OP_DIV_NO_NAN: return select(a / b, (float16)0, b == 0);
    case OP_MAXIMUM: return LARGER(a, b);
    case OP_MINIMUM: return -LARGER(-a, -b);
    case OP_EQUAL: return select((float16)0, (float16)1, a == b);
    case OP_ABS: return fabs(a);
    case OP_SQRT: return sqrt(a);
    case OP_EXP: return exp(a);
    case OP_ERF: return erf(a);
    case OP_TANH: return tanh(a);
    case OP_WHERE: return select(c, b, a != 0);
    case OP_FULL_LIKE: return value;
    default: return a;
  }
}

// The output is rows of `length`. An item does one of a row's `stretches`, each of STRETCH elements.
// `sizes` and the strides lead to a row, and `steps` along it.
kernel void elementwise(global const void* a, global const void* b, global const void* c,
                        global void* out, long items, int op, int arity, float value, int4 kinds,
                        long length, long stretches, long4 steps, long8 sizes, long8 a_strides,
                        long8 b_strides, long8 c_strides) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long row = item / stretches, start = item % stretches * STRETCH;
  const long stop = min(start + STRETCH, length);
  const long a_row = offset_of(row, sizes, a_strides);
  const long b_row = arity > 1 ? offset_of(row, sizes, b_strides) : 0;
  const long c_row = arity > 2 ? offset_of(row, sizes, c_strides) : 0;
  for (long at = start; at < stop; at += LANES) {
    float16 x = 1, y = 1, z = 1;
    if (arity > 0) x = load(a, kinds.s0, a_row + at * steps.s0, steps.s0, stop - at, 1);
    if (arity > 1) y = load(b, kinds.s1, b_row + at * steps.s1, steps.s1, stop - at, 1);
    if (arity > 2) z = load(c, kinds.s2, c_row + at * steps.s2, steps.s2, stop - at, 1);
    store(out, kinds.s3, row * length + at, stop - at, apply(op, x, y, z, value));
  }
}

// x is [outer, size, inner] and out is [outer, count, inner]. The host has checked the indices.
kernel void gather(global const void* x, global const void* indices, global void* out, long items,
                   int kind, int long_indices, long size, long count, long inner) {
  const long item = get_global_id(0);
  if (item >= items) return;
  const long k = item % count;
  const long index = long_indices ? ((global const long*)indices)[k] : ((global const int*)indices)[k];
  const long source = (item / count * size + index) * inner;
  for (long at = 0; at < inner; at += LANES) {
    store(out, kind, item * inner + at, inner - at, load(x, kind, source + at, 1, inner - at, 0));
  }
}
