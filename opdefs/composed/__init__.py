"""Ops that are a few lines of other ops. They need no kernel on any device."""

from . import creation, manipulation

COMPOSED = tuple(name for each in (creation, manipulation) for name in each.NAMES)

__all__ = ["COMPOSED"]
