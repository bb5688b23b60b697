"""Turns an op's cases into concrete, seeded calls."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from placeops.opdefs.casekit import normal
from placeops.registry import (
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
    is_inexact,
    list_kernels,
    run_op,
    to_numpy,
)


@dataclass(frozen=True)
class Sample:
    """One call of an op, with its inputs on the host. Absent inputs are left out."""

    op: OpDef
    inputs: Mapping[str, Array]
    attrs: Mapping[str, Any]
    origin: "Sample | None" = None
    """For a grad op, the forward call that its saved inputs came from."""

    @classmethod
    def of(cls, op: str, /, *inputs: Any, **arguments: Any) -> "Sample":
        """The call `run_op(op, *inputs, **arguments)`, checked."""
        definition = get_op(op)
        call, arrays = check_call(definition, inputs, arguments)
        pairs = zip(definition.input_names, arrays, strict=True)
        return cls(
            definition, {name: to_numpy(x) for name, x in pairs if x is not None}, call.attrs
        )

    @property
    def dtype(self) -> DType:
        return as_dtype(self.inputs[self.op.key].dtype)

    def run(self, **options: Any) -> dict[str, Array]:
        """The outputs by name, on the host."""
        result = self.op.unpack(run_op(self.op.name, **self.inputs, **self.attrs, **options))
        return {name: None if value is None else to_numpy(value) for name, value in result.items()}

    def infer(self) -> dict[str, TensorMeta | None]:
        return self.op.unpack(infer_shape(self.op.name, **self.inputs, **self.attrs))

    def canonical(self) -> "Sample":
        """The same call with every attribute, in the form that kernels get."""
        return replace(Sample.of(self.op.name, **self.inputs, **self.attrs), origin=self.origin)

    def widened(self) -> "Sample":
        return replace(self, inputs={name: widen(array) for name, array in self.inputs.items()})

    def exact(self) -> dict[str, Array]:
        """The outputs of cpu's reference kernel in float64."""
        if self.widened_dtype not in self.op.dtypes:
            raise NotFoundError(
                f"{self.op.name}: to be checked, it must also take {self.widened_dtype}."
            )
        return self.widened().run(place="cpu", variant=self.oracle)

    @property
    def widened_dtype(self) -> str:
        return str(widen(np.empty(0, self.dtype)).dtype.name)

    @property
    def oracle(self) -> str:
        """The cpu variant that is taken as right: "reference", or else the one ranked last."""
        names = [k.name for k in list_kernels(self.op.name, "cpu") if k.dtype == self.widened_dtype]
        return "reference" if "reference" in names or not names else names[-1]

    def without(self, absent: Collection[str]) -> "Sample":
        inputs = {name: array for name, array in self.inputs.items() if name not in absent}
        return replace(self, inputs=inputs, origin=self.origin and self.origin.without(absent))


def widen(array: Array) -> Array:
    if not is_inexact(as_dtype(array.dtype)):
        return array
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def round_to(array: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(dtype)


def cases_for(op: OpDef, dtype: str) -> Iterator[Case]:
    return (case for case in op.cases if case.dtypes is None or dtype in case.dtypes)


def build_sample(op: OpDef, case: Case, dtype: str, seed: int = 0) -> Sample:
    """Make a case's inputs. A grad op's saved inputs are exact, and its cotangents random."""
    key = as_dtype(dtype)

    def make(slot: Input, value: Any) -> Array:
        if isinstance(value, np.ndarray):
            return value.copy()
        target = slot.dtype.allowed(key)[0]
        # Seeded per input, so that adding an input or a case changes no other's values.
        rng = np.random.default_rng([seed, zlib.crc32(f"{case.name}/{slot.name}".encode())])
        return round_to(value(rng, target) if callable(value) else value, target)

    def call_of(target: OpDef, arguments: Mapping[str, Any]) -> Sample:
        slots = [slot for slot in target.inputs if arguments.get(slot.name) is not None]
        return Sample(
            target, {slot.name: make(slot, arguments[slot.name]) for slot in slots}, attrs
        )

    input_names = {*op.input_names, *(op.forward.input_names if op.forward else ())}
    attrs = {name: value for name, value in case.arguments.items() if name not in input_names}
    if op.forward is None:
        return call_of(op, case.arguments)

    origin = call_of(op.forward, case.arguments)
    cotangents = {
        f"{name}_grad": normal(*meta.shape)
        for name, meta in origin.infer().items()
        if meta and f"{name}_grad" in op.input_names
    }
    given = {name: value for name, value in case.arguments.items() if name not in origin.inputs}
    return gradient_sample(op, origin, call_of(op, cotangents | given).inputs)


def gradient_sample(op: OpDef, origin: Sample, given: Mapping[str, Array]) -> Sample:
    """The call of a grad op that follows a forward call. `given` has at least the cotangents."""
    metas, known = origin.infer(), dict(origin.inputs)
    for name, value in origin.exact().items():
        if (meta := metas[name]) is not None:
            known[name] = round_to(value, meta.dtype)
    known |= given
    return Sample(
        op, {name: known[name] for name in op.input_names if name in known}, origin.attrs, origin
    )
