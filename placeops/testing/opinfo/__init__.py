"""Runs torch's own suite of operators, OpInfo, through `torch.compile` on a place."""

from .check import check_opinfo

__all__ = ["check_opinfo"]
