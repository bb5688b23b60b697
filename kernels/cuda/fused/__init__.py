"""Fused CUDA C++ kernels. Each .py file plans the launches of the .cu files named like it."""
