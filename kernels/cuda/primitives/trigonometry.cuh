// sin and cos. CUDA's own for float reduce a large angle in float64, and on the stack.

// An angle as quadrant * pi/2 + rest, modulo 2 pi, with rest in [-pi/4, pi/4].
struct ReducedAngle {
  int quadrant;
  float rest;
};

// Payne and Hanek's reduction, for x >= 0. x is a whole number times a power of two, which picks
// the 128 bits of 2/pi that matter to x * 2/pi modulo 4.
INLINE ReducedAngle reduce_angle(float x) {
  if (x < 0.785f) return {0, x};
  // floor(2/pi * 2^230), from its top. An array would be indexed on the stack.
  constexpr u64 A = 0x00000028be60db93ull, B = 0x91054a7f09d5f47dull;
  constexpr u64 C = 0x4d377036d8a5664full, D = 0x10e4107f9458eaf7ull;
  const unsigned bits = __float_as_uint(x), skipped = (bits >> 23) - 126, shift = skipped & 63;
  const u64 first = skipped < 64 ? A : skipped < 128 ? B : C;
  const u64 second = skipped < 64 ? B : skipped < 128 ? C : D;
  const u64 third = skipped < 64 ? C : skipped < 128 ? D : 0;
  const u64 high = first << shift | second >> 1 >> (63 - shift);
  const u64 low = second << shift | third >> 1 >> (63 - shift);
  const u64 mantissa = (bits & 0x7fffffu) | 0x800000u;
  const u64 quadrants = mantissa * high + __umul64hi(mantissa, low);  // with 62 bits of fraction
  const i64 fraction = i64(quadrants << 2) >> 2;
  const float head = float(fraction), tail = float(fraction - i64(head));
  constexpr float SCALE = 0x1.921fb6p-62f, SCALE_TAIL = -0x1.777a5cp-87f;  // pi/2 * 2^-62
  // x - x passes on an infinity or a NaN as NaN.
  const float rest = fma(head, SCALE, fma(head, SCALE_TAIL, fma(tail, SCALE, x - x)));
  return {int((quadrants + (1ull << 61)) >> 62), rest};
}

// Taylor's series, whose next terms are below 2^-28 of the result.
INLINE float sine_of(int quadrant, float rest) {
  const float s = rest * rest;
  const float odd = -1.f / 6 + s * (1.f / 120 + s * (-1.f / 5040 + s * (1.f / 362880)));
  const float even = 1.f / 24 + s * (-1.f / 720 + s * (1.f / 40320 + s * (-1.f / 3628800)));
  const float value = quadrant & 1 ? fma(s, fma(s, even, -0.5f), 1.f) : fma(rest * s, odd, rest);
  return quadrant & 2 ? -value : value;
}

INLINE float sine(float x) {
  const ReducedAngle angle = reduce_angle(fabs(x));
  return copysign(1.f, x) * sine_of(angle.quadrant, angle.rest);
}

INLINE float cosine(float x) {
  const ReducedAngle angle = reduce_angle(fabs(x));
  return sine_of(angle.quadrant + 1, angle.rest);
}

INLINE double sine(double x) { return sin(x); }
INLINE double cosine(double x) { return cos(x); }
