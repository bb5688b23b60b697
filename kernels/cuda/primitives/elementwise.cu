// The elementwise primitives. Their expressions are in elementwise.py.
#include "functions.cuh"
#include "elementwise.cuh"
