"""The built-in ops, one to a file. Importing this package registers them."""

from . import cos_sim, eigvalsh, group_norm, mul, primitives, spectral_norm

__all__ = ["cos_sim", "eigvalsh", "group_norm", "mul", "primitives", "spectral_norm"]
