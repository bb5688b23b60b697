// What the primitives' expressions can call, beside CUDA's own mathematics.

template <class Value>
constexpr bool IS_INTEGER = is_same<Value, int> || is_same<Value, i64> || is_same<Value, short> ||
                            is_same<Value, signed char> || is_same<Value, unsigned char>;

template <class Value>
INLINE Value lowest() {
  if constexpr (is_same<Value, bool> || is_same<Value, unsigned char>) return 0;
  else if constexpr (IS_INTEGER<Value>) return Value(-1 - i64(~0ull >> (65 - 8 * sizeof(Value))));
  else return Value(__uint_as_float(0xff800000u));
}

// Unlike fmax and fmin these keep a NaN, and they take integers too.
template <class Value> INLINE Value maximum(Value a, Value b) { return a > b || a != a ? a : b; }
template <class Value> INLINE Value minimum(Value a, Value b) { return a < b || a != a ? a : b; }
INLINE bool maximum(bool a, bool b) { return a | b; }
INLINE bool minimum(bool a, bool b) { return a & b; }

// Signed overflow is undefined in C++, so integers are added and multiplied as unsigned ones.
template <class Value>
INLINE auto wrapping(Value value) {
  if constexpr (is_same<Value, int>) return unsigned(value);
  else if constexpr (is_same<Value, i64>) return u64(value);
  else return value;
}

template <class Real>
INLINE Complex<Real> operator+(Complex<Real> a, Complex<Real> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class Real>
INLINE Complex<Real> operator-(Complex<Real> a, Complex<Real> b) {
  return {a.re - b.re, a.im - b.im};
}

template <class Real>
INLINE Complex<Real> operator*(Complex<Real> a, Complex<Real> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class Real> INLINE Complex<Real> conjugate(Complex<Real> a) { return {a.re, -a.im}; }

template <class Value>
INLINE Value absolute(Value x) {
  if constexpr (IS_INTEGER<Value>) return x < 0 ? Value(0 - wrapping(x)) : x;
  else return fabs(x);
}

template <class Value>
struct DivMod {
  Value quotient, remainder;
};

// As Python's: the quotient is rounded down, and the remainder has the sign of y.
template <class Value>
INLINE DivMod<Value> divmod(Value x, Value y) {
  if constexpr (IS_INTEGER<Value>) {
    if (y == 0) return {0, 0};
    if (y == -1) return {Value(0 - wrapping(x)), 0};  // the lowest integer over -1 overflows
    const Value quotient = x / y, rest = x - quotient * y;
    if (rest != 0 && (rest < 0) != (y < 0)) return {quotient - 1, rest + y};
    return {quotient, rest};
  } else {
    // fmod is exact, whereas x / y can round up to a whole number that it does not reach.
    const Value rest = fmod(x, y);
    const bool borrows = rest != 0 && (rest < 0) != (y < 0);
    const Value nearly_whole = (x - rest) / y - Value(borrows), below = floor(nearly_whole);
    const Value quotient = below + Value(nearly_whole - below > Value(0.5));
    return {y == 0 ? x / y : quotient == 0 ? copysign(Value(0), x / y) : quotient,
            borrows ? rest + y : copysign(rest, y)};
  }
}

template <class Value>
INLINE Value power(Value x, Value y) {
  if constexpr (IS_INTEGER<Value>) {
    if (y < 0 && x != 1 && x != -1) return 0;
    auto square = wrapping(x), result = wrapping(Value(1));
#pragma unroll 1
    for (Value bits = y < 0 ? y & 1 : y; bits; bits >>= 1, square *= square) {
      if (bits & 1) result *= square;
    }
    return Value(result);
  } else {
    return pow(x, y);
  }
}
