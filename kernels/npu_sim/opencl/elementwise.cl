// Every elementwise primitive, and transpose, slice and concat, which are copies with other strides.

// Python's x % y and x // y, from C's exact remainder, which has the sign of x.
INLINE float16 floor_divmod(float16 x, float16 y, bool wants_quotient) {
  const float16 rest = fmod(x, y), zero = 0;
  const int16 signs_differ = (rest != 0) & ((rest < 0) != (y < 0));
  if (!wants_quotient) return select(select(rest, rest + y, signs_differ), copysign(zero, y), rest == 0);
  const float16 nearly_whole = (x - rest) / y - select(zero, zero + 1, signs_differ);
  const float16 below = floor(nearly_whole);
  const float16 whole = select(below, below + 1, nearly_whole - below > 0.5f);
  return select(select(whole, copysign(zero, x / y), nearly_whole == 0), x / y, y == 0);
}

// PoCL's vector forms get small angles wrong if another lane holds a huge one.
INLINE float16 sin_or_cos(float16 angles, bool is_sin) {
  if (all(fabs(angles) < 0x1p20f)) return is_sin ? sin(angles) : cos(angles);
  float lanes[LANES];
  vstore16(angles, 0, lanes);
  for (int k = 0; k < LANES; ++k) lanes[k] = is_sin ? sin(lanes[k]) : cos(lanes[k]);
  return vload16(0, lanes);
}

INLINE float16 apply(int op, float16 a, float16 b, float16 c, float value) {
  switch (op) {
    case OP_ADD: return a + b;
    case OP_ADD_SCALAR: return a + value;
    case OP_SUBTRACT: return a - b;
    case OP_MULTIPLY: return a * b;
    case OP_DIVIDE: return a / b;
    case OP_DIV_NO_NAN: return select(a / b, (float16)0, b == 0);
    case OP_FLOOR_DIVIDE:
    case OP_REMAINDER: return floor_divmod(a, b, op == OP_FLOOR_DIVIDE);
    case OP_POW: return pow(a, b);
    case OP_MAXIMUM: return LARGER(a, b);
    case OP_MINIMUM: return -LARGER(-a, -b);
    case OP_EQUAL: return select((float16)0, (float16)1, a == b);
    case OP_LESS: return select((float16)0, (float16)1, a < b);
    case OP_ABS: return fabs(a);
    case OP_FLOOR: return floor(a);
    case OP_SQRT: return sqrt(a);
    case OP_EXP: return exp(a);
    case OP_LOG: return log(a);
    case OP_SIN:
    case OP_COS: return sin_or_cos(a, op == OP_SIN);
    case OP_ERF: return erf(a);
    case OP_TANH: return tanh(a);
    case OP_TABLE_EXP:
    case OP_TABLE_ERF:
    case OP_TABLE_TANH: return look_up(op, a);
    case OP_WHERE: return select(c, b, a != 0);
    case OP_FULL_LIKE: return value;
    default: return a;
  }
}

INLINE long integer_floor_divmod(long x, long y, bool wants_quotient) {
  // The hardware traps on 0, and on the lowest long over -1.
  if (y == 0 || y == -1) return wants_quotient ? WRAPPING(x, *, y) : 0;
  const long quotient = x / y, rest = x - quotient * y;
  const bool signs_differ = rest != 0 && (rest < 0) != (y < 0);
  return wants_quotient ? quotient - signs_differ : rest + (signs_differ ? y : 0);
}

INLINE long integer_pow(long base, long exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  long power = 1;
  for (exponent = exponent < 0 ? exponent & 1 : exponent; exponent; exponent >>= 1) {
    if (exponent & 1) power = WRAPPING(power, *, base);
    base = WRAPPING(base, *, base);
  }
  return power;
}

INLINE long apply_to_integers(int op, long a, long b, long c, long value) {
  switch (op) {
    case OP_ADD: return WRAPPING(a, +, b);
    case OP_ADD_SCALAR: return WRAPPING(a, +, value);
    case OP_SUBTRACT: return WRAPPING(a, -, b);
    case OP_MULTIPLY: return WRAPPING(a, *, b);
    case OP_FLOOR_DIVIDE:
    case OP_REMAINDER: return integer_floor_divmod(a, b, op == OP_FLOOR_DIVIDE);
    case OP_POW: return integer_pow(a, b);
    case OP_MAXIMUM: return max(a, b);
    case OP_MINIMUM: return min(a, b);
    case OP_EQUAL: return a == b;
    case OP_LESS: return a < b;
    case OP_ABS: return as_long(abs(a));
    case OP_WHERE: return a ? b : c;
    case OP_FULL_LIKE: return value;
    default: return a;
  }
}

// Toward 0, stopping at the ends of the range, with NaN as 0.
INLINE long saturate(float x, int kind) {
  const int bits = kind == KIND_INT64 ? 63 : kind == KIND_INT32 ? 31 : kind == KIND_INT16 ? 15 : kind == KIND_INT8 ? 7 : 8;
  const long highest = (1UL << bits) - 1, lowest = kind == KIND_UINT8 ? 0 : -highest - 1;
  return x != x ? 0 : x >= power_of_two(bits) ? highest : x <= lowest ? lowest : (long)x;
}

// The work is rows of `length`, and an item does one chunk of a row. `sizes` and the strides lead
// from a's first element to a row, and `steps` along it. The output's rows are `out_pitch` apart.
#define ROW_PARAMETERS                                                                            \
  int op, int arity, int4 kinds, long length, long a_first, long out_first, long out_pitch,       \
  long4 steps, long8 sizes, long8 a_strides, long8 b_strides, long8 c_strides

#define FIND_CHUNK                                                                                \
  const long item = get_global_id(0), chunks = (length + CHUNK - 1) / CHUNK;                      \
  if (item >= items) return;                                                                      \
  const long row = item / chunks, start = item % chunks * CHUNK, stop = min(start + CHUNK, length); \
  const long a_row = a_first + offset_of(row, sizes, a_strides);                                  \
  const long b_row = arity > 1 ? offset_of(row, sizes, b_strides) : 0;                            \
  const long c_row = arity > 2 ? offset_of(row, sizes, c_strides) : 0;                            \
  const long out_row = out_first + row * out_pitch

kernel void elementwise(global const void* a, global const void* b, global const void* c,
                        global void* out, long items, float value, ROW_PARAMETERS) {
  FIND_CHUNK;
  for (long at = start; at < stop; at += LANES) {
    float16 x = 1, y = 1, z = 1;
    if (arity > 0) x = load(a, kinds.s0, a_row + at * steps.s0, steps.s0, stop - at, 1);
    if (arity > 1) y = load(b, kinds.s1, b_row + at * steps.s1, steps.s1, stop - at, 1);
    if (arity > 2) z = load(c, kinds.s2, c_row + at * steps.s2, steps.s2, stop - at, 1);
    store(out, kinds.s3, out_row + at, stop - at, apply(op, x, y, z, value));
  }
}

// For any call with an integer tensor, so also for casts to and from floats.
kernel void elementwise_integers(global const void* a, global const void* b, global const void* c,
                                 global void* out, long items, long value, ROW_PARAMETERS) {
  FIND_CHUNK;
  for (long at = start; at < stop; ++at) {
    long x = 0, y = 0, z = 0;
    if (arity > 0) {
      const long from = a_row + at * steps.s0;
      x = is_float(kinds.s0) ? saturate(load1(a, kinds.s0, from), kinds.s3) : load_integer(a, kinds.s0, from);
    }
    if (arity > 1) y = load_integer(b, kinds.s1, b_row + at * steps.s1);
    if (arity > 2) z = load_integer(c, kinds.s2, c_row + at * steps.s2);
    store_integer(out, kinds.s3, out_row + at, apply_to_integers(op, x, y, z, value));
  }
}
