"""Plain CuPy kernels. They compute in float64, where neither TF32 nor flushing to zero applies."""
