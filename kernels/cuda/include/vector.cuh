// Small arrays in registers, and the vector loads and stores that fill them.

template <class Value, int N>
struct Array {
  Value lanes[N];
  INLINE Value& operator[](int k) { return lanes[k]; }
  INLINE const Value& operator[](int k) const { return lanes[k]; }
};

template <int N, class Value>
INLINE Array<Value, N> filled(Value value) {
  Array<Value, N> array;
  UNROLL for (int k = 0; k < N; ++k) array[k] = value;
  return array;
}

template <int BYTES> struct Access { using type = uint4; };
template <> struct Access<8> { using type = uint2; };
template <> struct Access<4> { using type = unsigned; };
template <> struct Access<2> { using type = unsigned short; };
template <> struct Access<1> { using type = unsigned char; };

// N neighbouring elements as they are in memory. 16-bit ones stay two to a register.
template <class Element, int N>
struct Packed {
  static constexpr int BYTES = N * sizeof(Element);
  using Word = typename Access<(BYTES < 16 ? BYTES : 16)>::type;
  static constexpr int WORDS = BYTES / sizeof(Word);
  Word words[WORDS];
};

// Through the read-only cache, so a kernel must not write what it loads. The address must be a
// multiple of the vector's size, or of 16 bytes.
template <int N, class Element>
INLINE Packed<Element, N> load_packed(const Element* address) {
  using Result = Packed<Element, N>;
  const auto* source = reinterpret_cast<const typename Result::Word*>(address);
  Result packed;
  UNROLL for (int k = 0; k < Result::WORDS; ++k) packed.words[k] = __ldg(source + k);
  return packed;
}

template <class Element, int N>
INLINE void store_packed(Element* address, const Packed<Element, N>& packed) {
  auto* target = reinterpret_cast<typename Packed<Element, N>::Word*>(address);
  UNROLL for (int k = 0; k < packed.WORDS; ++k) target[k] = packed.words[k];
}

template <class Element, int N>
constexpr bool IN_PAIRS = N > 1 && (is_same<Element, Half> || is_same<Element, BFloat16>);

template <class Element, int N>
INLINE Array<acc_type<Element>, N> unpack(const Packed<Element, N>& packed) {
  Array<acc_type<Element>, N> values;
  if constexpr (IN_PAIRS<Element, N>) {
    unsigned pairs[N / 2];
    memcpy(pairs, &packed, sizeof pairs);
    UNROLL for (int k = 0; k < N / 2; ++k) {
      if constexpr (is_same<Element, Half>) {
        values[2 * k] = half_to_float((unsigned short)pairs[k]);
        values[2 * k + 1] = half_to_float((unsigned short)(pairs[k] >> 16));
      } else {
        values[2 * k] = __uint_as_float(pairs[k] << 16);
        values[2 * k + 1] = __uint_as_float(pairs[k] & 0xffff0000u);
      }
    }
  } else {
    Element elements[N];
    memcpy(elements, &packed, sizeof elements);
    UNROLL for (int k = 0; k < N; ++k) values[k] = acc_type<Element>(elements[k]);
  }
  return values;
}

template <class Element, int N>
INLINE Packed<Element, N> pack(const Array<acc_type<Element>, N>& values) {
  Packed<Element, N> packed;
  if constexpr (IN_PAIRS<Element, N>) {
    unsigned pairs[N / 2];
    UNROLL for (int k = 0; k < N / 2; ++k) {
      const float low = values[2 * k], high = values[2 * k + 1];
      pairs[k] = is_same<Element, Half> ? floats_to_half2(low, high) : floats_to_bfloat2(low, high);
    }
    memcpy(&packed, pairs, sizeof packed);
  } else {
    Element elements[N];
    UNROLL for (int k = 0; k < N; ++k) elements[k] = Element(values[k]);
    memcpy(&packed, elements, sizeof packed);
  }
  return packed;
}

template <int N, class Element>
INLINE Array<acc_type<Element>, N> load(const Element* address) {
  return unpack(load_packed<N>(address));
}

template <class Element, int N>
INLINE void store(Element* address, const Array<acc_type<Element>, N>& values) {
  store_packed(address, pack<Element>(values));
}

template <class Element>
INLINE acc_type<Element> load_scalar(const Element* address) {
  return load<1>(address)[0];
}
