"""Measures `check_function` on wrong and sound kernels. Run `python -m benchmarks.checker -h`."""
