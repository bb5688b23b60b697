#include "rows.cuh"
using Geometry = Rows;
#include "norm_io.cuh"
#include "norm.cuh"

KERNEL(layer_norm_small, Norm, 256, 3) { one_pass<SMALL>(args); }
KERNEL(layer_norm_large, Norm, 512, 1) { one_pass<LARGE>(args); }
KERNEL(layer_norm_reduce, Norm, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(layer_norm_apply, Norm, 256, 3) { apply_pass<SMALL>(args); }
