// Loads and stores of up to 16 elements of any kind, as floats. A work item handles a whole stretch
// of memory with explicit vectors, which suits a CPU device. Half needs no extension this way.
// The host defines LANES, the kinds of element and the operation codes in front.

#define INLINE static inline __attribute__((always_inline))

INLINE float load1(global const void* data, int kind, long at) {
  if (kind == KIND_FLOAT32) return ((global const float*)data)[at];
  if (kind == KIND_FLOAT16) return vload_half(at, (global const half*)data);
  return ((global const uchar*)data)[at];
}

INLINE void store1(global void* data, int kind, long at, float value) {
  if (kind == KIND_FLOAT32) ((global float*)data)[at] = value;
  else if (kind == KIND_FLOAT16) vstore_half(value, at, (global half*)data);
  else ((global uchar*)data)[at] = value != 0;
}

// `count` elements `stride` apart. The other lanes hold `fill`, unless the stride is 0.
INLINE float16 load(global const void* data, int kind, long at, long stride, long count, float fill) {
  if (stride == 0) return load1(data, kind, at);
  if (stride == 1 && count >= LANES) {
    if (kind == KIND_FLOAT32) return vload16(0, (global const float*)data + at);
    if (kind == KIND_FLOAT16) return vload_half16(0, (global const half*)data + at);
  }
  float lanes[LANES];
  vstore16((float16)fill, 0, lanes);
  for (int k = 0; k < min(count, (long)LANES); ++k) lanes[k] = load1(data, kind, at + k * stride);
  return vload16(0, lanes);
}

INLINE void store(global void* data, int kind, long at, long count, float16 values) {
  if (count >= LANES && kind == KIND_FLOAT32) {
    vstore16(values, 0, (global float*)data + at);
  } else if (count >= LANES && kind == KIND_FLOAT16) {
    vstore_half16(values, 0, (global half*)data + at);
  } else {
    float lanes[LANES];
    vstore16(values, 0, lanes);
    for (int k = 0; k < min(count, (long)LANES); ++k) store1(data, kind, at + k, lanes[k]);
  }
}

// The offset of element number `index` of a tensor with up to 8 axes, the last of them first.
INLINE long offset_of(long index, long8 sizes, long8 strides) {
  long size[8], stride[8], offset = 0;
  vstore8(sizes, 0, size);
  vstore8(strides, 0, stride);
  for (int axis = 0; index; ++axis) {
    offset += index % size[axis] * stride[axis];
    index /= size[axis];
  }
  return offset;
}

#define LARGER(a, b) select((b), (a), ((a) > (b)) | ((a) != (a)))  // NaN wins
