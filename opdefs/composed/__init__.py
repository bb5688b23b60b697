"""Ops that are a few lines of other ops. They need no kernel on any device."""

from . import (
    activations,
    arithmetic,
    creation,
    layers,
    logic,
    manipulation,
    overflow,
    reductions,
    shapes,
)

_MODULES = (
    creation,
    manipulation,
    shapes,
    arithmetic,
    logic,
    reductions,
    activations,
    layers,
    overflow,
)
COMPOSED = tuple(name for each in _MODULES for name in each.NAMES)

__all__ = ["COMPOSED"]
