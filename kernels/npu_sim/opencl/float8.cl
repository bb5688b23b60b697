// The two float8 formats, to and from float. e4m3fn has no infinity, and only 0x7F is NaN.

INLINE bool is_float8(int kind) { return kind == KIND_FLOAT8_E4M3FN || kind == KIND_FLOAT8_E5M2; }

INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

static float from_float8(uint code, bool is_e5m2) {
  const int mantissa = is_e5m2 ? 2 : 3, bias = is_e5m2 ? 15 : 7;
  const uint magnitude = code & 0x7F;
  float value;
  if (magnitude == 0x7F || (is_e5m2 && magnitude > 0x7C)) value = NAN;
  else if (is_e5m2 && magnitude == 0x7C) value = INFINITY;
  else if (magnitude >> mantissa) value = as_float((magnitude << (23 - mantissa)) + ((127 - bias) << 23));
  else value = magnitude * power_of_two(1 - bias - mantissa);
  return as_float((as_uint(value) & 0x7FFFFFFF) | (code >> 7 << 31));
}

// To nearest, with ties to even.
static uchar to_float8(float value, bool is_e5m2) {
  const int mantissa = is_e5m2 ? 2 : 3, bias = is_e5m2 ? 15 : 7, dropped = 23 - mantissa;
  const float size = fabs(value);
  uint code;
  if (value != value) {
    code = is_e5m2 ? 0x7E : 0x7F;
  } else if (size < power_of_two(1 - bias)) {
    code = rint(size * power_of_two(bias + mantissa - 1));
  } else {  // a carry out of the mantissa raises the exponent, as it should
    const uint bits = as_uint(size) - ((127 - bias) << 23);
    code = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    code = min(code, is_e5m2 ? 0x7Cu : 0x7Fu);
  }
  return code | (as_uint(value) >> 31 << 7);
}
