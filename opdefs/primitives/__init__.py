"""The primitives: small, forward-only ops from which `kernels/composite` builds the others."""

from . import elementwise, matmul, movement, reductions

PRIMITIVES = (*elementwise.NAMES, *movement.NAMES, *reductions.NAMES, *matmul.NAMES)

__all__ = ["PRIMITIVES"]
