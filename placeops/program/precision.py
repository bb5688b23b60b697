"""Mixed precision: runs a Program's float32 products in 16 bits. docs/passes.md has the rules.

A float32 value may come to exist in two dtypes. Its instruction gives one, and the other is cast
from that for its first reader. A constant is rounded on the host instead.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from placeops.registry import (
    HALF_DTYPES,
    DType,
    InvalidArgumentError,
    NotFoundError,
    Place,
    TensorMeta,
    Trait,
    always_equal,
    float_info,
    get_op,
    require,
    rounded,
)
from placeops.registry.internal import (
    FLOAT32,
    Inferred,
    ShapeEnv,
    brief,
    kernels_of_device,
    shortest_name,
)

from .constants import on_host
from .editor import builtin_name
from .errors import name_sources
from .folding import DerivedConstants, as_constant, size_only
from .ir import Instruction, Program
from .lowering import places_of
from .passes import extracted, rewritten, with_defaults
from .storage import page_out
from .target import Target, narrow_call
from .tensor import Tensor
from .tracer import Tracer, trace, without_dead_code

PRECISIONS = (*HALF_DTYPES, "float32")
_MAX_WEIGHT_ERROR = 2.0**-8
"""bfloat16's unit roundoff. Only a weight that is out of range loses more of its norm."""
_SMALLEST_FILL = 1e9
"""A constant so large is taken for the fill of a mask, which any huge number serves as well."""
_SELECTIONS = {"concat", "embedding", "gather", "nearest_interp", "relu", "split", "stack"}
_EXTREMA = {"max", "maximum", "min", "minimum", "pool2d", "reduce_max"}
_COMPARISONS = {"equal", "greater_equal", "greater_than", "less", "less_equal", "not_equal"}
_TAKE_FILLS = {"add", "subtract", "where", "softmax", *_EXTREMA, *_COMPARISONS}
_CHUNK = 2**16


def check_precision(precision: object) -> None:
    """Check the option of `capture` and `load`."""
    require(
        precision is None or (isinstance(precision, str) and precision in PRECISIONS),
        f"precision must be 'float16', 'bfloat16', 'float32' or None, got {brief(precision)}.",
    )


def in_mixed_precision(program: Program, place: Place, derived: DerivedConstants) -> Program:
    """Choose a dtype for each instruction that has a `precision`, and put casts between them."""
    if not any(each.precision for each in program.instructions):
        return program
    return _MixedPrecision(_without_outer_products(program), place, derived).program()


def _without_outer_products(program: Program) -> Program:
    """With one term there is no sum, and so no work for a matrix unit.

    A rotary embedding's angles are made so, and 16 bits would lose their whole phase.
    """

    def is_outer(each: Instruction) -> bool:
        if builtin_name(each) != "matmul" or each.precision not in HALF_DTYPES or each.variant:
            return False
        x = program.metas[next(each.reads())]
        terms = x.shape[-2 if each.attrs["transpose_x"] else -1]
        return x.dtype == FLOAT32 and always_equal(terms, 1)

    def multiplied(tracer: Tracer, each: Instruction, inputs: list[Any]) -> list[Any] | None:
        def product(_: Tracer, operands: list[Tensor]) -> list[Tensor]:
            pairs = zip(operands, ("transpose_x", "transpose_y"), strict=True)
            x, y = (x.mT if each.attrs[name] else x for x, name in pairs)
            return [x * y]

        if not is_outer(each):
            return None
        fields = {x: getattr(each, x) for x in ("place", "fallback", "source", "precision")}
        inner = with_defaults(trace(product, [x.meta for x in inputs]), **fields)
        return tracer.inline(inner, inputs)

    if not any(map(is_outer, program.instructions)):
        return program
    return replace(rewritten(program, multiplied), domain=program.domain)


class _MixedPrecision:
    def __init__(self, program: Program, place: Place, derived: DerivedConstants) -> None:
        self._original, self._derived = program, derived
        self._places = [target for target, _ in places_of(program, place)]
        self._targets = {x: Target(x, keep_user_kernels=False) for x in set(self._places)}
        self._weights = _weights_behind(program)
        self._errors: dict[tuple[int, DType], tuple[float, float]] = {}
        self._metas, self._constants = list(program.metas), dict(program.constants)
        self._instructions: list[Instruction] = []
        self._narrow: dict[int, tuple[int, Instruction]] = {}
        """What takes the place of each value that is computed in 16 bits, and its instruction."""
        self._behind_extrema: dict[int, tuple[int, Instruction]] = {}
        """Likewise for a value that was rounded only for a maximum or a minimum."""
        self._casts: dict[tuple[int, DType, Place | None], int] = {}

    def program(self) -> Program:
        program = self._original
        # What follows from symbolic sizes alone is computed on the host.
        on_sizes_alone = size_only(program) if (env := ShapeEnv.current()) and env.symbols else ()
        asked = [
            k
            for k, each in enumerate(program.instructions)
            if each.precision not in (None, "float32") and k not in on_sizes_alone
        ]
        self._require_support(asked)
        chosen = {k: call for k in asked if (call := self._needed_form(k))}
        narrow_weights = {
            (weight, dtype)
            for k, call in chosen.items()
            for _, value, dtype in self._narrowed_inputs(program.instructions[k], call)
            for weight in self._weights.get(value, ())
            if type(program.constants[weight]) is np.ndarray
        }
        may_select = {k for k in asked if _selects(program.instructions[k])}
        for k, each in enumerate(program.instructions):
            if (
                k in may_select
                and k not in chosen
                and (call := self._exact_form(k, narrow_weights))
            ):
                chosen[k] = call
            self._add(each, chosen.get(k) or program.call_of(each))
        outputs = tuple(x if x is None else self._own_dtype(x) for x in program.outputs)
        mixed = Program(
            program.inputs, self._constants, (*self._instructions,), outputs, self._metas
        )
        mixed = without_dead_code(replace(mixed, domain=program.domain))
        return extracted(mixed, mixed.instructions, mixed.inputs, outputs)

    # Which calls run in 16 bits

    def _require_support(self, positions: list[int]) -> None:
        """Refuse a place on which the option would do nothing."""
        groups: dict[tuple[Place, Any], list[Instruction]] = {}
        for k in positions:
            each = self._original.instructions[k]
            groups.setdefault((self._places[k], each.precision), []).append(each)
        for (place, precision), instructions in groups.items():
            target, dtypes = (
                self._targets[place],
                {x.dtype for x in kernels_of_device(place.device)},
            )
            products = [
                (call, each)
                for each in instructions
                if Trait.PRODUCT in each.op.traits
                and (call := self._original.call_of(each)).dtype == FLOAT32
            ]
            if dtypes and precision not in dtypes:
                lacked = "kernels"
            elif products and all(target.runs(*x) and not target.narrowed(*x) for x in products):
                lacked = f"kernel for {shortest_name(products[0][0].op)}"
            else:
                continue
            raise NotFoundError(
                f"precision={precision!r} was asked for, but {place} has no {lacked} in "
                f"{precision}.\nChoose another precision, or leave it out."
            )

    def _needed_form(self, position: int) -> Inferred | None:
        """The 16-bit form of a product, or of a call that the place lacks in float32."""
        each, target = self._original.instructions[position], self._targets[self._places[position]]
        call = self._original.call_of(each)
        runs_wide = target.runs(call, each)
        if Trait.PRODUCT not in each.op.traits:
            narrow = None if runs_wide else target.narrowed(call, each)
        else:  # with no kernel in either dtype, the error or the fallback is for the narrow one
            narrow = target.narrowed(call, each) or (None if runs_wide else narrow_call(call, each))
        if not (narrow and (problem := self._out_of_range(each, narrow))):
            return narrow
        if runs_wide or each.fallback:
            return None
        error = InvalidArgumentError(
            f"{shortest_name(each.op)} reads a constant {problem} {each.precision}, and "
            f"{self._places[position]} cannot run it in float32.\n"
            "Rescale the constant, or pass fallback='cpu' to run that op on the host."
        )
        name_sources(error, [str(each.source)] if each.source else [])
        raise error

    def _exact_form(self, position: int, weights: set[tuple[int, DType]]) -> Inferred | None:
        """The 16-bit form of a selection from values that have been rounded already."""
        each, target = self._original.instructions[position], self._targets[self._places[position]]
        narrow = target.narrowed(self._original.call_of(each), each)
        is_exact = narrow and all(
            (x, dtype) in weights or (x in self._narrow and self._dtype_made(x) == dtype)
            for _, x, dtype in self._narrowed_inputs(each, narrow)
        )
        return narrow if is_exact else None

    def _narrowed_inputs(self, each: Instruction, call: Inferred) -> list[tuple[Any, int, DType]]:
        """The slot, value and new dtype of each input that `call` reads in another dtype."""
        return [
            (slot, x, meta.dtype)
            for slot, x, meta in zip(each.op.inputs, each.inputs, call.inputs, strict=True)
            if x is not None and meta and meta.dtype != self._metas[x].dtype
            if slot.name not in each.op.shape_only
        ]

    def _out_of_range(self, each: Instruction, narrow: Inferred) -> str:
        """Why one of the call's constants cannot be rounded, if so."""
        is_product = Trait.PRODUCT in each.op.traits
        for slot, value, dtype in self._narrowed_inputs(each, narrow):
            for weight in self._weights.get(value, ()):
                if (weight, dtype) not in self._errors:
                    array = on_host(self._original.constants[weight])
                    self._errors[weight, dtype] = _rounding_error(array, dtype)
                    page_out(array)
                error, overflow = self._errors[weight, dtype]
                if overflow and not (overflow >= _SMALLEST_FILL and self._fills(each, weight)):
                    return f"of magnitude {overflow:.3g}, which overflows"
                # A product's optional inputs are added to it, so they may be as small as they like.
                if is_product and not slot.optional and error > _MAX_WEIGHT_ERROR:
                    return f"that loses {error:.1%} of its norm by underflow in"
        return ""

    def _fills(self, each: Instruction, weight: int) -> bool:
        """Whether a call may use a constant as a mask's fill. A divisor's size always matters."""
        if (name := builtin_name(each)) == "multiply":
            return bool((on_host(self._original.constants[weight]) < 0).all())
        return name in _TAKE_FILLS or _selects(each)

    # Writing the new Program

    def _add(self, each: Instruction, call: Inferred) -> None:
        """Add an instruction, in the dtypes of `call`."""
        inputs, outputs, attrs = list(each.inputs), list(each.outputs), call.attrs
        for k, (value, meta) in enumerate(zip(each.inputs, call.inputs, strict=True)):
            if value is not None and meta:
                is_read = each.op.input_names[k] not in each.op.shape_only
                inputs[k] = self._read(value, meta.dtype, each) if is_read else self._new(meta)
        for k, (value, meta) in enumerate(zip(each.outputs, call.outputs, strict=True)):
            if value is not None and meta and meta.dtype != self._metas[value].dtype:
                outputs[k] = made = self._new(meta)
                self._narrow[value] = made, each
                if builtin_name(each) in ("full", "full_like"):
                    attrs = {name: _finite_fill(x, meta.dtype) for name, x in attrs.items()}
        self._instructions.append(
            each._replace(
                op=call.op, inputs=(*inputs,), attrs=attrs, outputs=(*outputs,), precision=None
            )
        )

    def _dtype_made(self, value: int) -> DType:
        return self._metas[self._narrow[value][0] if value in self._narrow else value].dtype

    def _read(self, value: int, dtype: DType, reader: Instruction) -> int:
        if dtype == self._metas[value].dtype:
            # A rounded maximum equals none of the exact values, which would get no gradient.
            if value in self._behind_extrema and _compares(reader):
                narrow, extremum = self._behind_extrema[value]
                return self._cast(narrow, dtype, extremum)
            return self._own_dtype(value)
        if dtype == self._dtype_made(value):
            return self._narrow[value][0]
        narrow = self._cast(self._own_dtype(value), dtype, reader)
        if builtin_name(reader) in _EXTREMA:
            self._behind_extrema[value] = narrow, reader
        return narrow

    def _own_dtype(self, value: int) -> int:
        """A value in the dtype that it has in the original Program."""
        if value not in self._narrow:
            return value
        narrow, producer = self._narrow[value]
        return self._cast(narrow, self._metas[value].dtype, producer)

    def _cast(self, value: int, dtype: DType, narrow_side: Instruction) -> int:
        """A cast runs beside the 16-bit instruction, whose place is sure to store both dtypes."""
        if (key := (value, dtype, narrow_side.place)) not in self._casts:
            self._casts[key] = made = self._new(TensorMeta(self._metas[value].shape, dtype))
            # A constant that is on a device stays there in float32, so it gets no second copy.
            if type(array := self._constants.get(value)) is np.ndarray:
                self._constants[made] = self._derived.derive(
                    _rounded_constant, as_constant(array), dtype
                ).array()
            else:
                cast = Instruction(
                    get_op("placeops::cast"),
                    (value,),
                    {"dtype": dtype.name},
                    (made,),
                    place=narrow_side.place,
                    fallback=narrow_side.fallback,
                    source=narrow_side.source,
                )
                self._instructions.append(cast)
        return self._casts[key]

    def _new(self, meta: TensorMeta) -> int:
        self._metas.append(meta)
        return len(self._metas) - 1


def _selects(each: Instruction) -> bool:
    """Whether each element of its results is 0 or an element of an input, so that none rounds."""
    name = builtin_name(each)
    is_max_pool = name == "pool2d" and each.attrs["pooling_type"] == "max"
    return Trait.VIEW in each.op.traits or name in _SELECTIONS or is_max_pool


def _compares(each: Instruction) -> bool:
    """Whether it may look for an extremum among the values that this was taken from."""
    is_gradient = each.op.forward is not None and each.op.forward.name in _EXTREMA
    return is_gradient or builtin_name(each) in _COMPARISONS


def _weights_behind(program: Program) -> dict[int | None, frozenset[int]]:
    """For each value that is selected from float32 constants alone, those constants."""
    found: dict[int | None, frozenset[int]]
    found = {x: frozenset([x]) for x in program.constants if program.metas[x].dtype == FLOAT32}
    for each in filter(_selects, program.instructions):
        read = [x for x in each.reads() if program.metas[x].dtype == FLOAT32]
        if read and all(x in found for x in read):
            found |= dict.fromkeys(each.outputs, frozenset().union(*(found[x] for x in read)))
    return found


def _rounding_error(array: NDArray[Any], dtype: DType) -> tuple[float, float]:
    """The relative error in the L2 norm, and the least magnitude that overflows, or else 0."""
    flat, squares, overflow = array.reshape(-1), np.zeros(2), math.inf
    for start in range(0, flat.size, _CHUNK):
        exact = (part := flat[start : start + _CHUNK])[np.isfinite(part)]
        error = rounded(exact, dtype).astype(np.float64) - exact
        overflow = min(overflow, float(np.abs(exact[np.isinf(error)]).min(initial=math.inf)))
        squares += [np.square(x, dtype=np.float64).sum() for x in (error, exact)]
    return math.sqrt(squares[0] / (squares[1] or 1)), 0 if overflow == math.inf else overflow


def _rounded_constant(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """A fill stays finite, with room for a score to be added, and an epsilon stays above 0."""
    limits, narrow = float_info(dtype), np.array(rounded(array, dtype))
    overflows = np.isinf(narrow) & np.isfinite(array)
    narrow[overflows] = np.copysign(float(limits.max) / 2, array[overflows])
    if array.ndim == 0 and array > 0 and narrow == 0:
        narrow[...] = limits.smallest_subnormal
    return narrow


def _finite_fill(attr: Any, dtype: DType) -> Any:
    is_fill = isinstance(attr, float) and abs(attr) >= _SMALLEST_FILL
    return float(_rounded_constant(np.array(attr), dtype)) if is_fill else attr
