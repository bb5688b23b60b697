// The gradients of layer_norm and rms_norm.
#include "grid_stride.cuh"
using Geometry = GridStrideRows;
#include "norm_grad.cuh"

KERNEL(row_norm_grad_small, NormGrad, 256, 2) { grid_stride_pass<SMALL, false>(args); }
KERNEL(row_norm_grad_large, NormGrad, 512, 1) { grid_stride_pass<LARGE, false>(args); }
KERNEL(row_norm_grad_reduce, NormGrad, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(row_norm_grad_apply, NormGrad, 256, 2) { grid_stride_pass<SMALL, true>(args); }
