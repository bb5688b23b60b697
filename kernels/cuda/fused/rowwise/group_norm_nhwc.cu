#include "channels_last.cuh"
using Geometry = ChannelsLast;
#include "norm_io.cuh"
#include "norm.cuh"

KERNEL(group_norm_nhwc_reduce, Norm, STRIP_THREADS, 2) { reduce_pass<SMALL>(args); }
KERNEL(group_norm_nhwc_apply, Norm, STRIP_THREADS, 2) { apply_pass<SMALL>(args); }

// Where a block has whole groups, it needs no other's partials, and its second read hits a cache.
KERNEL(group_norm_nhwc_both, Norm, STRIP_THREADS, 2) {
  reduce_pass<SMALL>(args, block_from_end());
  __syncthreads();
  apply_pass<SMALL>(args);
}
