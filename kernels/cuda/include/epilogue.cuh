// The activation of a fused product. ACTIVATION is an expression in x.
#include "activation.cuh"

// Each comparison keeps a NaN.
INLINE Real at_least(Real x, Real low) { return x < low ? low : x; }
INLINE Real relu6(Real x) { return x > 6 ? 6 : at_least(x, 0); }

INLINE Real activated(Real x) { return ACTIVATION; }
