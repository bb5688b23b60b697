// gelu, silu and their gradients.
#include "activation.cuh"
#include "elementwise.cuh"
