// gelu, silu and their gradients.
#include "gate.cuh"
#include "elementwise.cuh"
