"""Checks a kernel in KernelBench's form: a `ModelNew` against a `Model` and its inputs."""

from .check import check_files

__all__ = ["check_files"]
