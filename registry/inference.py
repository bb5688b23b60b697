"""Checks a call against its op's schema and runs InferShape. No device is involved."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .attrs import REQUIRED, Attr
from .dtypes import DType
from .errors import InvalidArgumentError, KernelError, brief, listed, require, suggestion
from .meta import TensorMeta, is_integer
from .schema import OpDef, Output

_OPTIONS = ("place", "outputs", "variant", "fallback")

Metas = tuple[TensorMeta | None, ...]


class Inferred(NamedTuple):
    """A valid call: attributes in canonical form, and None for what is absent."""

    op: OpDef
    dtype: DType
    inputs: Metas
    attrs: dict[str, Any]
    outputs: Metas


class blame:  # noqa: N801 - reads as a verb in `with`
    """Puts the op's name in front of an InvalidArgumentError raised inside."""

    def __init__(self, op: OpDef) -> None:
        self.prefix = f"{op.name}: "

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InvalidArgumentError) and not str(error).startswith(self.prefix):
            error.args = (f"{self.prefix}{error}",)


def bind(
    op: OpDef, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Sort arguments into one value per input, and checked attributes under their own names."""
    if len(args) > len(op.inputs):
        raise InvalidArgumentError(
            f"got {len(args)} positional arguments, but its inputs are {listed(op.input_names)}."
            f"\nAttributes go by keyword: {listed(attr.name for attr in op.attrs)}."
        )
    inputs = dict(zip(op.input_names, args, strict=False))
    attrs: dict[str, Any] = {}
    for word, value in kwargs.items():
        parameter = op.keywords.get(word)
        if parameter is None:
            raise InvalidArgumentError(
                f"unknown keyword {brief(word)}.\nInputs: {listed(op.input_names)}. "
                f"Attributes: {listed(attr.name for attr in op.attrs)}."
                + suggestion(word, op.keywords if word in _OPTIONS else [*op.keywords, *_OPTIONS])
            )
        if parameter.name in inputs or parameter.name in attrs:
            raise InvalidArgumentError(f"got {parameter.name} twice, the second time as {word!r}.")
        if isinstance(parameter, Attr):
            attrs[parameter.name] = parameter.check(value)
        else:
            inputs[parameter.name] = value
    for slot in op.inputs:
        if not slot.optional and inputs.get(slot.name) is None:
            raise InvalidArgumentError(
                f"input {slot.name} is required.\nInputs: {listed(op.input_names)}."
            )
    return [inputs.get(name) for name in op.input_names], attrs


def infer(op: OpDef, inputs: Metas, given: Mapping[str, Any]) -> Inferred:
    """Finish checking a bound call, and find its outputs."""
    dtype = _key_dtype(op, inputs)
    by_name = dict(zip(op.input_names, inputs, strict=True))
    attrs = {}
    for attr in op.attrs:
        value = given.get(attr.name, attr.default)
        require(value is not REQUIRED, f"attribute {attr.name} is required: {attr.allowed}.")
        attrs[attr.name] = attr.resolve(value, by_name)
    return Inferred(op, dtype, inputs, attrs, infer_outputs(op, dtype, inputs, attrs))


def infer_outputs(op: OpDef, dtype: DType, inputs: Metas, attrs: Mapping[str, Any]) -> Metas:
    returned = op.infer_shape(*inputs, **attrs)
    values = (returned,) if len(op.outputs) == 1 else returned
    if not isinstance(values, tuple | list) or len(values) != len(op.outputs):
        raise KernelError(
            f"{op.name}: InferShape must return one value for each of "
            f"{listed(op.output_names)}, got {brief(returned)}."
        )
    return tuple(_output_meta(op, *pair, dtype) for pair in zip(op.outputs, values, strict=True))


def _output_meta(op: OpDef, slot: Output, value: Any, key: DType) -> TensorMeta | None:
    if isinstance(value, TensorMeta) or (value is None and slot.optional):
        return value
    if isinstance(value, tuple | list) and all(map(is_integer, value)):
        return TensorMeta(value, slot.dtype.allowed(key)[0])
    raise KernelError(
        f"{op.name}: InferShape must give a shape or TensorMeta for {slot.name}, "
        f"got {brief(value)}."
    )


def _key_dtype(op: OpDef, inputs: Metas) -> DType:
    key = inputs[op.key_position]
    assert key is not None  # the key input is never optional
    require(
        key.dtype.name in op.dtypes,
        f"{op.key} has dtype {key.dtype}, but this op takes {listed(op.dtypes)}.\n"
        "Inputs are never cast; convert it yourself.",
    )
    for slot, meta in zip(op.inputs, inputs, strict=True):
        allowed = slot.dtype.allowed(key.dtype)
        if meta is not None and meta is not key and meta.dtype not in allowed:
            raise InvalidArgumentError(
                f"{slot.name} has dtype {meta.dtype}, but with {key.dtype} {op.key} it must be "
                f"{' or '.join(map(str, allowed))}.\nInputs are never cast; convert it yourself."
            )
    return key.dtype


def wanted_outputs(names: Sequence[str] | None, slots: Sequence[Output]) -> set[str]:
    """The canonical names in a caller's `outputs=` option, which by default are all."""
    if names is None:
        return {slot.name for slot in slots}
    if isinstance(names, str):
        names = [names]
    require(
        isinstance(names, list | tuple | set | frozenset),
        f"outputs must be a list of output names, got {brief(names)}.",
    )
    spellings = {word: slot.name for slot in slots for word in (slot.name, *slot.aliases)}
    for name in names:
        if not isinstance(name, str) or name not in spellings:
            raise InvalidArgumentError(
                f"unknown output {brief(name)}.\nOutputs: {listed(slot.name for slot in slots)}."
                + suggestion(name, spellings)
            )
    return {spellings[name] for name in names}
