// Loads and stores of up to 16 floats of any width, or bools, as floats, and of one integer as a long.
// A work item handles a whole chunk of memory with explicit vectors, which suits a CPU device.
// Half needs no extension this way.
// The host defines LANES, INLINE, the kinds of element and the operation codes in front.

INLINE float load1(global const void* data, int kind, long at) {
  if (kind == KIND_FLOAT32) return ((global const float*)data)[at];
  if (kind == KIND_FLOAT16) return vload_half(at, (global const half*)data);
  if (kind == KIND_INT8) return ((global const char*)data)[at];  // for the matrix unit
  const uchar code = ((global const uchar*)data)[at];
  return is_float8(kind) ? from_float8(code, kind == KIND_FLOAT8_E5M2) : code;
}

INLINE void store1(global void* data, int kind, long at, float value) {
  if (kind == KIND_FLOAT32) ((global float*)data)[at] = value;
  else if (kind == KIND_FLOAT16) vstore_half(value, at, (global half*)data);
  else ((global uchar*)data)[at] = is_float8(kind) ? to_float8(value, kind == KIND_FLOAT8_E5M2) : value != 0;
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

INLINE bool is_float(int kind) { return kind == KIND_FLOAT32 || kind == KIND_FLOAT16 || is_float8(kind); }

INLINE long load_integer(global const void* data, int kind, long at) {
  if (kind == KIND_INT64) return ((global const long*)data)[at];
  if (kind == KIND_INT32) return ((global const int*)data)[at];
  if (kind == KIND_INT16) return ((global const short*)data)[at];
  if (kind == KIND_INT8) return ((global const char*)data)[at];
  const uchar code = ((global const uchar*)data)[at];
  return kind == KIND_UINT8 ? code : code != 0;
}

// Some drivers convert through double. A sticky bit keeps that from rounding twice.
INLINE float nearest_float(long value) {
  const bool is_inexact = abs(value) > 1UL << 53 && (value & 0x7FF) != 0;
  return is_inexact ? (value & ~0x7FFL) | 0x800 : value;
}

// Integers wrap around. A narrow float is rounded once, since float is exact throughout its range.
INLINE void store_integer(global void* data, int kind, long at, long value) {
  if (kind == KIND_INT64) ((global long*)data)[at] = value;
  else if (kind == KIND_INT32) ((global uint*)data)[at] = value;
  else if (kind == KIND_INT16) ((global ushort*)data)[at] = value;
  else if (kind == KIND_INT8 || kind == KIND_UINT8) ((global uchar*)data)[at] = value;
  else store1(data, kind, at, nearest_float(value));
}

// Signed overflow is undefined in C, and unsigned arithmetic wraps around.
#define WRAPPING(a, operator, b) as_long((ulong)(a) operator (ulong)(b))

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
