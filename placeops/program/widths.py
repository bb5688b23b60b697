"""Takes the products in a 16-bit op's composite to a device's 16-bit kernels.

A composite computes in float32. Where a product's operands are only its inputs, moved about, a
matrix unit gives the same result from 16 bits. Other values are rounded only if the device has no
float32 product, and each such rounding is marked, so that the checker allows for it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from placeops.registry import Array, DType, OpDef, Place, TensorMeta, Trait, get_op, rounded
from placeops.registry.internal import FLOAT32, Composite, Inferred, composite_of

from .editor import builtin_name
from .expansion import expansion, read_inputs
from .ir import Instruction, Program, Values
from .passes import rewritten
from .target import Target
from .tensor import Tensor
from .tracer import Tracer


def with_narrow_products(program: Program, dtype: DType, device: str) -> Program:
    if not any(_has_products(each) for each in program.instructions):
        return program
    target = Target(Place(device), keep_user_kernels=False)
    widths = _Widths(opened := _with_products_inlined(program, dtype, target, ()), dtype, target)
    return rewritten(opened, widths.rewrite) if widths.operands else program


def _has_products(each: Instruction) -> bool:
    return Trait.PRODUCT in (each.op.forward or each.op).traits and not any(each.options().values())


def _keyed_by(call: Inferred, dtype: DType) -> Inferred:
    """A float32 call with another key dtype."""

    def changed(slots: Sequence[Any], metas: Sequence[TensorMeta | None]) -> Any:
        return tuple(
            TensorMeta(x.shape, slot.dtype.allowed(dtype)[0])
            if x and x.dtype == FLOAT32 and slot.dtype.allowed(FLOAT32)[0] == FLOAT32
            else x
            for slot, x in zip(slots, metas, strict=True)
        )

    op = call.op
    return Inferred(
        op, dtype, changed(op.inputs, call.inputs), call.attrs, changed(op.outputs, call.outputs)
    )


def _with_products_inlined(
    program: Program, dtype: DType, target: Target, within: tuple[OpDef, ...]
) -> Program:
    """Open up each float32 product for which the device has no kernel in either dtype."""

    def inline(tracer: Tracer, each: Instruction, inputs: list[Any]) -> list[Any] | None:
        call, composite = program.call_of(each), composite_of(each.op, FLOAT32.name)
        if not (_has_products(each) and call.dtype == FLOAT32) or each.op in within:
            return None
        is_served = any(map(target.has_tuned_kernel, (call, _keyed_by(call, dtype))))
        if is_served or not isinstance(composite, Composite.traced):
            return None
        inner = expansion(composite, call)
        inner = _with_products_inlined(inner, dtype, target, (*within, each.op))
        return tracer.inline(inner, [inputs[position] for position in read_inputs(call)])

    return rewritten(program, inline)


class _Widths:
    def __init__(self, program: Program, dtype: DType, target: Target) -> None:
        self._program, self._dtype, self._target = program, dtype, target
        self._exact: set[int | None] = {k for k, x in program.constants.items() if self._holds(x)}
        """The float32 values that 16 bits hold."""
        for each in program.instructions:
            is_kept = self._is_move(each) and self._exact.issuperset(self._floats(each))
            if is_kept or self._is_cast(each, dtype, FLOAT32):
                self._exact.update(each.outputs)

        self._narrow: dict[Values, Inferred] = {}
        self.operands: set[int | None] = set()
        """The values that a product reads in 16 bits, as they are or after moves."""
        self._read_wide: set[int | None] = set(program.outputs) - {None}
        for each in reversed(program.instructions):
            if narrow := self._narrow_call(each):
                self._narrow[each.outputs] = narrow
                if _has_products(each) or not self.operands.isdisjoint(each.outputs):
                    self.operands.update(self._floats(each))
            elif not self._is_cast(each, FLOAT32, dtype):
                self._read_wide.update(each.reads())

    def _holds(self, values: Array) -> bool:
        is_float32 = type(values) is np.ndarray and values.dtype == FLOAT32
        return is_float32 and np.array_equal(rounded(values, self._dtype), values)

    def _floats(self, each: Instruction) -> list[int]:
        return [x for x in each.reads() if self._program.metas[x].dtype == FLOAT32]

    def _is_cast(self, each: Instruction, source: DType, result: DType) -> bool:
        dtypes = [x and x.dtype.name for x in self._program.metas_of(each.inputs + each.outputs)]
        return builtin_name(each) == "cast" and dtypes == [source.name, result.name]

    def _is_move(self, each: Instruction) -> bool:
        """Whether it only copies float32 values, so that rounding may come before it or after."""
        if self._program.call_of(each).dtype != FLOAT32 or each.variant:
            return False
        if (name := builtin_name(each)) == "full_like":
            return self._holds(np.array(each.attrs["value"], FLOAT32))
        return Trait.VIEW in each.op.traits or name in ("concat", "gather", "where")

    def _narrow_call(self, each: Instruction) -> Inferred | None:
        """The 16-bit call that takes an instruction's place. Its readers are decided already."""
        call, target = self._program.call_of(each), self._target
        is_read_wide = not self._read_wide.isdisjoint(each.outputs)
        if self._is_move(each) and not is_read_wide:
            return narrow if target.kernel(narrow := _keyed_by(call, self._dtype)) else None
        if not (_has_products(each) and call.dtype == FLOAT32):
            return None
        rounding, widening = [_keyed_by(call, self._dtype)], []
        if builtin_name(each) == "matmul":
            widening = [
                _keyed_by(call._replace(op=get_op("placeops::widening_matmul")), self._dtype)
            ]
        if not target.kernel(call):
            forms = widening + rounding if is_read_wide else rounding + widening
        elif self._exact.issuperset(self._floats(each)):
            forms = widening if is_read_wide else rounding + widening
        else:
            forms = []
        return next(filter(target.has_tuned_kernel, forms), None)

    def rewrite(self, tracer: Tracer, each: Instruction, inputs: list[Any]) -> list[Any] | None:
        """Each value keeps its dtype. `astype` undoes a widening, which is then dead code."""
        dtype = self._dtype
        if self._is_cast(each, dtype, FLOAT32) or self._is_cast(each, FLOAT32, dtype):
            return [inputs[0].astype(each.attrs["dtype"])]
        if not (call := self._narrow.get(each.outputs)):
            return None
        operands = [
            x
            if x is None or meta is None or x.meta == meta
            else tracer.new(meta)
            if name in each.op.shape_only
            else self._rounded(tracer, value, x)
            for name, value, x, meta in zip(
                each.op.input_names, each.inputs, inputs, call.inputs, strict=True
            )
        ]
        is_used_on = not (self._read_wide | self.operands).isdisjoint(each.outputs)
        rounds = (
            _has_products(each) and is_used_on and dtype in (x.dtype for x in call.outputs if x)
        )
        results = tracer.record(each._replace(op=call.op, rounds=rounds), operands, call.outputs)
        made = zip(each.outputs, call.outputs, strict=True)
        self._exact.update(value for value, meta in made if meta and meta.dtype == dtype)
        pairs = zip(results, self._program.metas_of(each.outputs), strict=True)
        return [None if x is None or meta is None else x.astype(meta.dtype) for x, meta in pairs]

    def _rounded(self, tracer: Tracer, value: Any, x: Tensor) -> Tensor | None:
        if value in self._exact and value in self._program.constants:
            return x.constant(rounded(self._program.constants[value], self._dtype))
        if value in self._exact or value not in self.operands:
            return x.astype(self._dtype)
        cast = Instruction(
            get_op("placeops::cast"), (), {"dtype": self._dtype.name}, (), rounds=True
        )
        return tracer.record(cast, [x], [TensorMeta(x.shape, self._dtype)])[0]
