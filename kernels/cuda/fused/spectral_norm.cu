// spectral_norm and its gradient, with no transposed copy and no wait on the host.
//
// The weight is [outer, height, inner]. Its matrix M has `height` rows and outer * inner columns,
// with a `left` and a `right` vector; the launch code decides which of them is u. Each product is
// one launch, and the block that finishes last normalises the result. Sums are in double, which
// memory bandwidth hides, and vectors are kept scaled so that no product can overflow.
#include "common.cuh"

constexpr int LEFT = 0, RIGHT = 1;

struct Header {
  double exponents[2];  // vector = stored * 2^exponent, with Σ|stored| <= 1
  double factors[2];    // their product is 1 / sigma, which alone might be out of range
  double projection;    // sum(out_grad * out)
  unsigned finished, unused;
};

// `scratch` holds the header, both vectors, a product, and a partial Σ out_grad·weight per block.
struct State {
  Header* header;
  double* vectors;
  i64 height, width;
  INLINE State(double* scratch, i64 height, i64 width)
      : header(reinterpret_cast<Header*>(scratch)), vectors(scratch + sizeof(Header) / 8), height(height), width(width) {}
  INLINE double* vector(int side) const { return vectors + (side == LEFT ? 0 : height); }
  INLINE i64 length(int side) const { return side == LEFT ? height : width; }
  INLINE volatile double* product() const { return vectors + height + width; }
  INLINE volatile double* dots() const { return product() + (height > width ? height : width); }
  INLINE double dot_weight() const { return ldexp(1.0, -exponent_of(double(height) * width)); }
};

#define FOR_BLOCK(i, count) for (i64 i = threadIdx.x; i < (count); i += blockDim.x)

template <class Source>
INLINE double peak_of(Source source, i64 count) {
  double peak = 0;
  FOR_BLOCK(i, count) peak = fmax(peak, fabs(source(i)));
  return merge_block(peak, Max());
}

template <class Source>
INLINE void set_vector(const State& state, int side, Source source, double peak) {
  const int exponent = exponent_of(peak) + exponent_of(double(state.length(side)));
  FOR_BLOCK(i, state.length(side)) state.vector(side)[i] = ldexp(source(i), -exponent);
  if (threadIdx.x == 0) state.header->exponents[side] = exponent;
  __syncthreads();
}

// Two blocks, one for each vector.
KERNEL(512) load_vectors(const T* left, const T* right, double* scratch, i64 height, i64 width) {
  const State state(scratch, height, width);
  const T* given = blockIdx.x == LEFT ? left : right;
  const auto source = [=](i64 i) { return double(Real(given[i])); };
  set_vector(state, blockIdx.x, source, peak_of(source, state.length(blockIdx.x)));
  if (blockIdx.x == 0 && threadIdx.x == 0) state.header->finished = 0;
}

// True in the one block that arrives last, which then sees what all the others wrote.
INLINE bool arrives_last(const State& state, double dot) {
  __shared__ bool is_last;
  dot = merge_block(dot, Sum());
  if (threadIdx.x == 0) state.dots()[blockIdx.x] = dot;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    is_last = atomicAdd(&state.header->finished, 1u) == gridDim.x - 1;
    if (is_last) state.header->finished = 0;
  }
  __syncthreads();
  __threadfence();
  return is_last;
}

// Sets the vector on `side` to p / (‖p‖ + eps), for the product p, unless p is zero.
INLINE void normalise(const State& state, int side, double eps) {
  const auto product = [=](i64 i) { return double(state.product()[i]); };
  const double peak = peak_of(product, state.length(side));
  const int exponent = exponent_of(peak);
  double square = 0;
  FOR_BLOCK(i, state.length(side)) {
    const double scaled = ldexp(product(i), -exponent);
    square += scaled * scaled;
  }
  square = merge_block(square, Sum());
  if (square == 0) return;
  const double inverse = 1 / (sqrt(square) + ldexp(eps, -exponent - int(state.header->exponents[1 - side])));
  const auto normalised = [=](i64 i) { return ldexp(product(i), -exponent) * inverse; };
  set_vector(state, side, normalised, ldexp(peak, -exponent) * inverse);
}

// sigma = vector · product on `side`.
INLINE void settle(const State& state, int side) {
  Several<double, 2> sums = {};
  FOR_BLOCK(i, state.length(side)) sums[0] += state.vector(side)[i] * state.product()[i];
  FOR_BLOCK(i, gridDim.x) sums[1] += state.dots()[i];
  sums = merge_block(sums, EachOf<Sum>());
  if (threadIdx.x != 0) return;
  Header& header = *state.header;
  const int own = exponent_of(sums[0]), exponent = own + int(header.exponents[LEFT] + header.exponents[RIGHT]);
  const bool is_zero = sums[0] == 0;
  header.factors[0] = is_zero ? 0 : ldexp(1.0, -exponent / 2);
  header.factors[1] = is_zero ? 0 : ldexp(1 / ldexp(sums[0], -own), exponent / 2 - exponent);
  header.projection = sums[1] * header.factors[0] * header.factors[1] / state.dot_weight();
}

INLINE void finish(const State& state, int side, double dot, int normalises, int settles, double eps) {
  if (!arrives_last(state, dot)) return;
  if (normalises) normalise(state, side, eps);
  if (settles) settle(state, side);
}

INLINE double dot_with(const T* out_grad, i64 at, const Vector<>& weights, double weight) {
  double dot = 0;
  if (out_grad) {
    const Vector<> g = load(out_grad + at);
    FOR_LANES(k) dot += g[k] * weight * weights[k];
  }
  return dot;
}

// left = M right, with a team of threads per row. Given out_grad, it also sums out_grad * weight.
KERNEL(512) multiply_rows(const T* __restrict__ weight, const T* __restrict__ out_grad, double* scratch,
                          i64 outer, i64 height, i64 inner, int threads, int normalises, int settles,
                          double eps) {
  const State state(scratch, height, outer * inner);
  const Team team = {threads};
  const double dot_weight = state.dot_weight();
  double dot = 0;
  for (i64 start = i64(blockIdx.x) * team.per_block(); start < height; start += i64(gridDim.x) * team.per_block()) {
    const i64 row = start + team.number(), stop = row < height ? state.width : 0;
    double sum = 0;
#pragma unroll 2
    for (i64 column = team.rank() * V; column < stop; column += team.size * V) {
      const i64 slab = outer == 1 ? 0 : column / inner;
      const i64 at = (slab * (height - 1) + row) * inner + column;
      const Vector<> weights = load(weight + at);
      FOR_LANES(k) sum += weights[k] * state.vector(RIGHT)[column + k];
      dot += dot_with(out_grad, at, weights, dot_weight);
    }
    sum = team.merge(sum, Sum());
    if (row < height && team.rank() == 0) state.product()[row] = sum;
  }
  finish(state, LEFT, dot, normalises, settles, eps);
}

// right = Mᵀ left, with a block per tile that is `threads` vectors wide.
KERNEL(512) multiply_columns(const T* __restrict__ weight, const T* __restrict__ out_grad, double* scratch,
                             i64 outer, i64 height, i64 inner, int threads, int normalises, int settles,
                             double eps) {
  const State state(scratch, height, outer * inner);
  const double dot_weight = state.dot_weight();
  double dot = 0;
  for (i64 start = i64(blockIdx.x) * threads * V; start < state.width; start += i64(gridDim.x) * threads * V) {
    const i64 column = start + threadIdx.x % threads * V, stop = column < state.width ? height : 0;
    const i64 top = column / inner * (height - 1) * inner + column;
    double sums[V] = {};
#pragma unroll 2
    for (i64 row = threadIdx.x / threads; row < stop; row += blockDim.x / threads) {
      const Vector<> weights = load(weight + top + row * inner);
      FOR_LANES(k) sums[k] += weights[k] * state.vector(LEFT)[row];
      dot += dot_with(out_grad, top + row * inner, weights, dot_weight);
    }
    FOR_LANES(k) {
      const double sum = merge_columns(sums[k], threads, Sum());
      if (stop && int(threadIdx.x) < threads) state.product()[column + k] = sum;
    }
  }
  finish(state, RIGHT, dot, normalises, settles, eps);
}

#define FOR_GRID(i, count, stride) \
  for (i64 i = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * stride; i < (count); i += i64(gridDim.x) * blockDim.x * stride)

KERNEL(256) write_outputs(const T* __restrict__ weight, double* scratch, T* __restrict__ out, T* left,
                          T* right, i64 outer, i64 height, i64 inner) {
  const State state(scratch, height, outer * inner);
  const Real first = Real(state.header->factors[0]), second = Real(state.header->factors[1]);
  FOR_GRID(at, out ? height * state.width : 0, V) {
    Vector<> values = load(weight + at);
    FOR_LANES(k) values[k] = values[k] * first * second;
    values.store(out + at);
  }
  for (int side = LEFT; side <= RIGHT; ++side) {
    T* target = side == LEFT ? left : right;
    FOR_GRID(i, target ? state.length(side) : 0, 1) {
      target[i] = T(Real(ldexp(state.vector(side)[i], int(state.header->exponents[side]))));
    }
  }
}

KERNEL(256) write_gradient(const T* __restrict__ out_grad, double* scratch, T* __restrict__ weight_grad,
                           i64 outer, i64 height, i64 inner) {
  const State state(scratch, height, outer * inner);
  const Header& header = *state.header;
  const Real first = Real(header.factors[0]), second = Real(header.factors[1]);
  const double projection = ldexp(header.projection, int(header.exponents[LEFT] + header.exponents[RIGHT]));
  FOR_GRID(at, height * state.width, V) {
    const i64 line = at / inner, slab = outer == 1 ? 0 : line / height;
    const double left = projection * state.vector(LEFT)[line - slab * height];
    const double* right = state.vector(RIGHT) + (at - (line - slab) * inner);
    Vector<> values = load(out_grad + at);
    FOR_LANES(k) values[k] = (values[k] - Real(left * right[k])) * first * second;
    values.store(weight_grad + at);
  }
}
