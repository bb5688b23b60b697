"""The primitives: the small ops that a device supplies, and from which all others are composed."""

from . import elementwise, indexing, matmul, movement, reductions

PRIMITIVES = tuple(
    name for each in (elementwise, movement, indexing, reductions, matmul) for name in each.NAMES
)

__all__ = ["PRIMITIVES"]
