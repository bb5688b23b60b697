// Where a convolution's windows lie in its input. problem.py fills these in.
#include "images.cuh"

// Along one axis, tap t of window i is at i * stride + t * dilation - before.
struct Window {
  Divisor count, taps, stride;
  i64 size, dilation, before;
  i64 pitch;  // from one pixel of the input to the next

  INLINE i64 position(i64 window, i64 tap) const { return window * stride.value + tap * dilation - before; }
  INLINE bool has(i64 position) const { return u64(position) < u64(size); }

  // For the transpose: the window that has this tap at a position. It is negative if there is none.
  INLINE i64 window_at(i64 position, i64 tap) const {
    i64 start = position + before - tap * dilation;
    return stride.value > 1 && (start < 0 || pop_digit(start, stride)) ? -1 : start;
  }
};

struct Input {
  Window rows, columns;
  i64 first, sample_pitch, group_pitch, channel_pitch;
};
