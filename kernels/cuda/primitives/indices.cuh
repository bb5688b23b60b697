// Indices along an axis, which may be out of range. indices.py raises the error.

// `extremes` starts as zeros, which become the lowest and the highest index that is out of range.
// It is null if the host has checked them.
INLINE void check_index(i64 index, i64 axis_size, i64* extremes) {
  if (!extremes) return;
  if (index < 0) atomicMin(extremes, index);
  if (index >= axis_size) atomicMax(extremes + 1, index);
}

// Chooses the index type at run time, so that one instance of a kernel takes int32 and int64.
template <class Args>
INLINE i64 load_index(const Args& args, i64 at) {
  return args.is_int64 ? __ldg(static_cast<const i64*>(args.indices) + at)
                       : __ldg(static_cast<const int*>(args.indices) + at);
}

// One that is out of range counts as 0, so that the call stays in bounds until it fails.
template <class Args>
INLINE i64 load_safe_index(const Args& args, i64 at) {
  const i64 index = load_index(args, at);
  return u64(index) < u64(args.axis_size) ? index : 0;
}
