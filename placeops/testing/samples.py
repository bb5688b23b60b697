"""Turns an op's cases into concrete, seeded calls."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from placeops.opdefs.casekit import normal
from placeops.registry import (
    ANY,
    Array,
    Case,
    DType,
    Input,
    NotFoundError,
    OpDef,
    TensorMeta,
    as_dtype,
    check_call,
    get_op,
    infer_shape,
    is_complex,
    is_inexact,
    rounded,
    run_op,
    to_numpy,
)
from placeops.registry.internal import (
    Inferred,
    as_stored,
    grad_op_of,
    in_stored_dtype,
    narrows,
    own_kernels,
    variants,
    with_lengths,
)

from .oracle.references import references_only


@dataclass(frozen=True)
class Sample:
    """One call of an op, with its inputs on the host. Absent inputs are left out."""

    op: OpDef
    inputs: Mapping[str, Array]
    attrs: Mapping[str, Any]
    origin: "Sample | None" = None
    """For a grad op, the forward call that its saved inputs came from."""

    @classmethod
    def of(cls, op: str | OpDef, /, *inputs: Any, **arguments: Any) -> "Sample":
        """The call `run_op(op, *inputs, **arguments)`, checked."""
        call, arrays = check_call(get_op(op), inputs, arguments)
        pairs = zip(call.op.input_names, arrays, strict=True)
        return cls(call.op, {name: _on_host(x) for name, x in pairs if x is not None}, call.attrs)

    @property
    def dtype(self) -> DType:
        key = self.op.key
        return as_dtype(self.attrs[key] if self.op.key_position is None else self.inputs[key].dtype)

    def run(self, **options: Any) -> dict[str, Array]:
        """The outputs by name, on the host."""
        result = self.op.unpack(run_op(self.op, **self.inputs, **self.attrs, **options))
        return {name: None if value is None else to_numpy(value) for name, value in result.items()}

    def infer(self) -> dict[str, TensorMeta | None]:
        return self.op.unpack(infer_shape(self.op, **self.inputs, **self.attrs))

    def as_stored(self, device: str) -> "Sample":
        """The call as a device gets it, with int32 indices if it stores no int64."""
        if not narrows(device) or (stored := as_stored(call := call_of(self), device)) == call:
            return self
        inputs = {name: in_stored_dtype(name, x, device) for name, x in self.inputs.items()}
        return Sample(self.op, inputs, stored.attrs, self.origin and self.origin.as_stored(device))

    def is_gradient(self, output: str) -> bool:
        return self.op.forward is not None

    def canonical(self) -> "Sample":
        """The same call with every attribute, in the form that kernels get."""
        return replace(Sample.of(self.op, **self.inputs, **self.attrs), origin=self.origin)

    def widened(self) -> "Sample":
        attrs = {self.op.key: self.widened_dtype} if self.op.key_position is None else {}
        # A cotangent whose dtype an attribute gives, as for cast, stays as it is.
        kept = [slot.name for slot in self.op.inputs if slot.dtype is ANY]
        inputs = {name: x if name in kept else widen(x) for name, x in self.inputs.items()}
        return replace(self, inputs=inputs, attrs={**self.attrs, **attrs})

    def exact(self) -> dict[str, Array]:
        """The outputs of cpu's reference kernel in float64."""
        if self.widened_dtype not in self.op.dtypes:
            raise NotFoundError(
                f"{self.op.name}: to be checked, it must also take {self.widened_dtype}."
            )
        with references_only():
            return self.widened().run(place="cpu", variant=self.oracle)

    @property
    def widened_dtype(self) -> str:
        dtype = self.dtype
        return "complex128" if is_complex(dtype) else "float64" if is_inexact(dtype) else dtype.name

    @property
    def oracle(self) -> str:
        """The cpu variant that is taken as right: "reference", or else the one ranked last."""
        op, dtype = self.op.generic or self.op, self.widened_dtype
        if any(each.name == "reference" for each in own_kernels(op, "cpu", dtype)):
            return "reference"  # without tracing a composite
        names = [each.name for each in variants(op, "cpu", dtype)]
        return names[-1] if names else "reference"

    def with_other_values(self) -> "Sample":
        """The call with each input reversed, but for sorted ones, as offsets and bin edges are."""
        inputs = {name: np.array(np.flip(x), order="C") for name, x in self.inputs.items()}
        return replace(self, inputs=inputs | {k: x for k, x in self.inputs.items() if rises(x)})

    def without(self, absent: Collection[str]) -> "Sample":
        inputs = {name: array for name, array in self.inputs.items() if name not in absent}
        return replace(self, inputs=inputs, origin=self.origin and self.origin.without(absent))


def call_of(sample: Sample) -> Inferred:
    return check_call(sample.op, (), {**sample.inputs, **sample.attrs})[0]


def _on_host(given: Any) -> Array:
    """An input on the host. Zeros stand for one that was given by its shape alone."""
    return np.zeros(given.shape, given.dtype) if isinstance(given, TensorMeta) else to_numpy(given)


def widen(array: Array) -> Array:
    if not is_inexact(as_dtype(array.dtype)):
        return array
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if is_complex(array.dtype) else np.float64)


def rises(values: Array) -> bool:
    """Is it a sorted list? A few floats may be so by chance."""
    least = 6 if is_inexact(values.dtype) else 2
    if values.ndim != 1 or values.size <= least or values.dtype == bool or is_complex(values.dtype):
        return False
    with np.errstate(invalid="ignore"):
        return bool((values[1:] >= values[:-1]).all())


def cases_for(op: OpDef, dtype: str) -> Iterator[Case]:
    return (case for case in op.cases if case.dtypes is None or dtype in case.dtypes)


def build_sample(op: OpDef, case: Case, dtype: str, seed: int = 0) -> Sample:
    """Make a case's inputs. A grad op's saved inputs are exact, and its cotangents random."""
    key = as_dtype(dtype)

    def make(slot: Input, value: Any, target: DType | None = None) -> Array:
        if isinstance(value, np.ndarray):
            return value.copy()
        target = target or slot.dtype.allowed(key)[0]
        # Seeded per input, so that adding an input or a case changes no other's values.
        rng = np.random.default_rng([seed, zlib.crc32(f"{case.name}/{slot.name}".encode())])
        return rounded(value(rng, target) if callable(value) else value, target)

    forward = op.forward or op
    input_names = {*op.input_names, *forward.input_names}
    attrs = {name: value for name, value in case.arguments.items() if name not in input_names}
    attrs |= {forward.key: dtype} if forward.key_position is None else {}
    lists = (slot.name for slot in forward.inputs if slot.variadic)
    forward = with_lengths(forward, {name: len(case.arguments[name]) for name in lists})
    given = forward.spread(case.arguments)
    slots = [slot for slot in forward.inputs if given.get(slot.name) is not None]
    origin = Sample(forward, {slot.name: make(slot, given[slot.name]) for slot in slots}, attrs)
    if any(slot.variadic for slot in forward.outputs) and case.kind != "invalid":
        origin = origin.canonical()  # which numbers the outputs
    if op.forward is None:
        return origin

    op, metas = grad_op_of(origin.op), origin.infer()
    given = {name: x for name, x in op.spread(case.arguments).items() if name not in origin.inputs}
    inputs = {}
    for slot in op.inputs:
        meta = metas.get(slot.name.removesuffix("_grad")) if slot.name.endswith("_grad") else None
        if (value := given.get(slot.name, meta and normal(*meta.shape))) is not None:
            inputs[slot.name] = make(slot, value, meta.dtype if meta else None)
    return gradient_sample(op, origin, inputs)


def gradient_sample(
    op: OpDef, origin: Sample, given: Mapping[str, Array], exact: Mapping[str, Array] | None = None
) -> Sample:
    """The call of a grad op that follows a forward call. `given` has at least the cotangents.

    `exact` is the forward call's result, if that is at hand.
    """
    metas, known = origin.infer(), dict(origin.inputs)
    for name, value in (exact or origin.exact()).items():
        if (meta := metas[name]) is not None:
            known[name] = rounded(value, meta.dtype)
    known |= given
    return Sample(
        op, {name: known[name] for name in op.input_names if name in known}, origin.attrs, origin
    )


def random_gradient_sample(
    origin: Sample, rng: np.random.Generator, exact: Mapping[str, Array] | None = None
) -> Sample:
    """The call of the grad op that follows a canonical forward call, for random cotangents."""
    assert origin.op.gradient is not None
    metas = origin.infer()
    cotangents = {
        f"{name}_grad": rounded(normal(*meta.shape)(rng, meta.dtype), meta.dtype)
        for name in origin.op.gradient.of
        if (meta := metas[name]) is not None
    }
    return gradient_sample(grad_op_of(origin.op), origin, cotangents, exact)
