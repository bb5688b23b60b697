// The elementwise primitives. Their expressions are in elementwise.py.
#include "convert.cuh"
#include "functions.cuh"
#include "trigonometry.cuh"
#include "elementwise.cuh"
