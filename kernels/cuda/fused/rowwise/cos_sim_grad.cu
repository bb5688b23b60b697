#include "rows.cuh"
using Geometry = Rows;
#include "cos_sim_grad.cuh"

KERNEL(cos_sim_grad_small, CosSimGrad, 256, 3) { one_pass<SMALL>(args); }
KERNEL(cos_sim_grad_large, CosSimGrad, 512, 1) { one_pass<LARGE>(args); }
KERNEL(cos_sim_grad_reduce, CosSimGrad, 256, 3) { reduce_pass<SMALL>(args); }
KERNEL(cos_sim_grad_apply, CosSimGrad, 256, 3) { apply_pass<SMALL>(args); }
