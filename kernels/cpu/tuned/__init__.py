"""Fused, vectorized and threaded kernels. Importing one imports Numba."""
