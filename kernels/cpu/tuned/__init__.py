"""Fused, vectorised and threaded kernels. Importing a module here imports Numba."""
