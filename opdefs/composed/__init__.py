"""Ops that are a few lines of other ops. They need no kernel on any device."""

from . import (
    activations,
    arithmetic,
    bitwise,
    creation,
    layers,
    logic,
    manipulation,
    overflow,
    random,
    recurrent,
    reductions,
    sampling,
    scatter,
    shapes,
    sorting,
    transcendental,
)

_MODULES = (
    creation,
    manipulation,
    shapes,
    arithmetic,
    transcendental,
    logic,
    bitwise,
    random,
    reductions,
    activations,
    layers,
    sorting,
    scatter,
    sampling,
    recurrent,
    overflow,
)
COMPOSED = tuple(name for each in _MODULES for name in each.NAMES)

__all__ = ["COMPOSED"]
