// The edge profile's exp, erf and tanh. ../tables.py explains them, and supplies the tables.

INLINE float between(constant float* table, int entry, float fraction) {
#pragma OPENCL FP_CONTRACT OFF  // a fused multiply-add would give other bits than the NumPy engine
  return table[entry] + fraction * (table[entry + 1] - table[entry]);
}

INLINE float table_exp(float x) {
#pragma OPENCL FP_CONTRACT OFF
  const float position = fmax(fmin(x, EXP_LIMIT), -EXP_LIMIT) * EXP_SCALE, below = floor(position);
  const int entry = (int)below & (EXP_STEPS - 1), exponent = ((int)below - entry) / EXP_STEPS;
  // 2^exponent as two normal factors, so that only the last product rounds or overflows.
  const int first = exponent / 2, second = exponent - first;
  return between(EXP_TABLE, entry, position - below) * power_of_two(first) * power_of_two(second);
}

INLINE float table_odd(constant float* table, int size, float x) {
  const float position = fmin(fabs(x) * ODD_STEPS, (float)(size - 2)), below = floor(position);
  return copysign(between(table, (int)below, position - below), x);
}

INLINE float16 look_up(int op, float16 x) {
  float lanes[LANES];
  vstore16(x, 0, lanes);
  for (int k = 0; k < LANES; ++k) {
    if (op == OP_TABLE_EXP) lanes[k] = table_exp(lanes[k]);
    else if (op == OP_TABLE_ERF) lanes[k] = table_odd(ERF_TABLE, sizeof ERF_TABLE / sizeof(float), lanes[k]);
    else lanes[k] = table_odd(TANH_TABLE, sizeof TANH_TABLE / sizeof(float), lanes[k]);
  }
  return select(vload16(0, lanes), x, x != x);
}
