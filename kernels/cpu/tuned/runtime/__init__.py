"""Compiles, caches and launches the kernels. It knows no op."""
