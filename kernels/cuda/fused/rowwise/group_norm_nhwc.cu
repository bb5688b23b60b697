#include "channels_last.cuh"
using Geometry = ChannelsLast;
#include "norm_io.cuh"
#include "norm.cuh"

KERNEL(group_norm_nhwc_reduce, Norm, STRIP_THREADS, 2) { reduce_pass<SMALL>(args); }
KERNEL(group_norm_nhwc_apply, Norm, STRIP_THREADS, 2) { apply_pass<SMALL>(args); }
