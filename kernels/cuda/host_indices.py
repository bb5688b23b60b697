"""Computes a Program's indices on the host, from the integers behind them. Needs no CuPy."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from placeops.kernels.composite.array_primitives import run_primitive
from placeops.opdefs import PRIMITIVES
from placeops.program import Program
from placeops.registry import Array, Shape, TensorMeta, is_inexact, size_hint

HostStep: TypeAlias = tuple[str, tuple[int, ...], dict[str, Any], Shape, str]
"""A primitive or "constant", its operands and attributes, and its result's shape and dtype.

It is a plain tuple, so that it can be an attribute whose sizes are symbols. Values are numbered
through the inputs, and then the steps.
"""
_MOST_VALUES, _MOST_ELEMENTS, _MOST_CONSTANT_ELEMENTS = 100, 2**18, 2**12
"""Beyond these, doing the arithmetic again in each call would cost more than a wait."""


class HostIndices:
    """The integer arithmetic behind some values of a Program."""

    def __init__(self, program: Program, values: Sequence[Any], *, in_each_call: bool) -> None:
        self._program = program
        self._makers = {each.outputs[0]: each for each in program.instructions}
        needed = list(dict.fromkeys(values))
        for value in needed:  # which grows
            if len(needed) > _MOST_VALUES or not self._is_cheap(value, in_each_call):
                self.inputs: list[int] | None = None
                return
            operands = self._makers[value].inputs if value in self._makers else ()
            needed += [x for x in dict.fromkeys(operands) if x not in needed]
        self.inputs = [x for x in program.inputs if x in needed]
        """Those that the values follow from, or None if the host cannot compute them."""
        self._numbers: dict[Any, int] = {value: k for k, value in enumerate(self.inputs)}

    def _is_cheap(self, value: Any, in_each_call: bool) -> bool:
        program, most = self._program, float(_MOST_ELEMENTS)
        if maker := self._makers.get(value):
            is_known = maker.op.builtin and maker.op.name in PRIMITIVES and not maker.variant
        elif value in program.constants:  # of which one on a device may be changed in place
            is_known, most = type(program.constants[value]) is np.ndarray, _MOST_CONSTANT_ELEMENTS
        else:
            is_known, most = value in program.inputs, math.inf  # its upload costs more
        fits = is_known and size_hint(program.metas[value].size) <= (
            most if in_each_call else math.inf
        )
        return fits and not is_inexact(program.metas[value].dtype)

    def number(self, value: Any, steps: list[HostStep]) -> int:
        """A value's number. The steps that it takes, beyond those of earlier values, are added."""
        if value not in self._numbers:
            meta, maker = self._program.metas[value], self._makers.get(value)
            if maker:
                operands = tuple(self.number(x, steps) for x in maker.inputs)
                step = maker.op.name, operands, dict(maker.attrs)
            else:
                step = "constant", (), {"bytes": self._program.constants[value].tobytes()}
            steps.append((*step, meta.shape, meta.dtype.name))
            self._numbers[value] = len(self._numbers)
        return self._numbers[value]


def compute(steps: Sequence[HostStep], values: list[Array]) -> None:
    """Adds each step's result to the values."""
    for op, operands, attrs, shape, dtype in steps:
        inputs = [values[k] for k in operands]
        if op == "constant":
            values.append(np.frombuffer(attrs["bytes"], dtype).reshape(shape))
        else:
            inputs = [inputs] if op == "concat" else inputs
            values.append(run_primitive(op, TensorMeta(shape, dtype), *inputs, **attrs))
