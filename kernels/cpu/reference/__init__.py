"""NumPy kernels that read like the formulas. In float64 they are every other kernel's oracle."""
