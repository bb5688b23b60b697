// cos_sim's gradient when y is one row, whose gradient is a sum over the rows of x.
#include "grid_stride.cuh"
using Geometry = GridStrideRows;
#include "cos_sim_grad.cuh"

KERNEL(cos_sim_broadcast_grad_small, CosSimGrad, 256, 2) { grid_stride_pass<SMALL, false>(args); }
KERNEL(cos_sim_broadcast_grad_large, CosSimGrad, 512, 1) { grid_stride_pass<LARGE, false>(args); }
KERNEL(cos_sim_broadcast_grad_reduce, CosSimGrad, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(cos_sim_broadcast_grad_apply, CosSimGrad, 256, 2) { grid_stride_pass<SMALL, true>(args); }
