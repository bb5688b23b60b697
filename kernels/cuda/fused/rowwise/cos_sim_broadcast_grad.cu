// cos_sim's gradient when y is one row, whose gradient is a sum over the rows of x.
#include "row_bands.cuh"
using Geometry = RowBands;
#include "cos_sim_grad.cuh"

KERNEL(cos_sim_broadcast_grad_small, CosSimGrad, 256, 2) { band_pass<SMALL, false>(args); }
KERNEL(cos_sim_broadcast_grad_large, CosSimGrad, 512, 1) { band_pass<LARGE, false>(args); }
KERNEL(cos_sim_broadcast_grad_reduce, CosSimGrad, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(cos_sim_broadcast_grad_apply, CosSimGrad, 256, 2) { band_pass<SMALL, true>(args); }
