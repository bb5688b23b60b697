// The gradients of layer_norm and rms_norm.
#include "row_bands.cuh"
using Geometry = RowBands;
#include "norm_grad.cuh"

KERNEL(row_norm_grad_small, NormGrad, 256, 2) { band_pass<SMALL, false>(args); }
KERNEL(row_norm_grad_large, NormGrad, 512, 1) { band_pass<LARGE, false>(args); }
KERNEL(row_norm_grad_reduce, NormGrad, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(row_norm_grad_apply, NormGrad, 256, 2) { band_pass<SMALL, true>(args); }
