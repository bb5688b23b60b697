// The edge profile's exp, erf and tanh. ../tables.py explains them, and supplies the tables.

INLINE float between(constant float* table, int entry, float fraction) {
  return table[entry] + fraction * (table[entry + 1] - table[entry]);
}

INLINE float power_of_two(int exponent) { return as_float((exponent + 127) << 23); }

INLINE float table_exp(float x) {
  const float position = fmax(fmin(x, EXP_LIMIT), -EXP_LIMIT) * EXP_SCALE, below = floor(position);
  const int entry = (int)below & (EXP_STEPS - 1), exponent = ((int)below - entry) / EXP_STEPS;
  // 2^exponent as two normal factors, so that only the last product rounds or overflows.
  const int first = exponent / 2, second = exponent - first;
  const float power = between(EXP_TABLE, entry, position - below) * power_of_two(first);
  return x != x ? x : power * power_of_two(second);
}

INLINE float table_odd(constant float* table, int size, float x) {
  const float position = fmin(fabs(x) * ODD_STEPS, (float)(size - 2)), below = floor(position);
  return x != x ? x : copysign(between(table, (int)below, position - below), x);
}

INLINE float table_erf(float x) { return table_odd(ERF_TABLE, sizeof ERF_TABLE / sizeof x, x); }
INLINE float table_tanh(float x) { return table_odd(TANH_TABLE, sizeof TANH_TABLE / sizeof x, x); }
