"""Fused, vectorised and threaded kernels. Importing one imports Numba."""
