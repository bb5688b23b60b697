"""Checks a call against its op's schema and runs InferShape. No device is involved."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .attrs import REQUIRED, Attr
from .dtypes import DType, as_dtype
from .errors import InvalidArgumentError, KernelError, brief, listed, require, suggestion
from .meta import TensorMeta, is_integer
from .schema import OpDef, Output
from .sizes import is_symbolic, printing_symbols
from .variadic import with_lengths

_OPTIONS = ("place", "outputs", "variant", "fallback")

Metas = tuple[TensorMeta | None, ...]


class Inferred(NamedTuple):
    """A valid call: attributes in canonical form, and None for what is absent."""

    op: OpDef
    dtype: DType
    inputs: Metas
    attrs: dict[str, Any]
    outputs: Metas

    def is_symbolic(self) -> bool:
        return is_symbolic([self.attrs, *(x.shape for x in self.inputs + self.outputs if x)])

    def signature(self) -> Hashable:
        """A hashable key.

        Attributes go by their repr, which always hashes and tells -0.0 from 0.0. So do symbolic
        shapes, whose key means something only within their own ShapeEnv.
        """
        if self.is_symbolic():
            with printing_symbols():
                return self.op, repr((self.inputs, self.attrs, self.outputs))
        return self.op, self.inputs, repr(self.attrs), self.outputs


class name_in_errors:  # noqa: N801 - used like a function, in `with`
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
) -> tuple[OpDef, list[Any], dict[str, Any]]:
    """Sort arguments into one value per input, and checked attributes under their own names.

    The op that comes back has an input for each tensor in a list.
    """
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
    if lists := {slot.name: inputs[slot.name] for slot in op.inputs if slot.variadic}:
        for name, items in lists.items():
            if not (isinstance(items, list | tuple) and items) or any(x is None for x in items):
                raise InvalidArgumentError(  # not by `require`: printing arrays is slow
                    f"{name} must be a list of one or more tensors, got {brief(items)}."
                )
        op = with_lengths(op, {name: len(items) for name, items in lists.items()})
        inputs = op.spread(inputs)
    return op, [inputs.get(name) for name in op.input_names], attrs


def infer(op: OpDef, inputs: Metas, given: Mapping[str, Any]) -> Inferred:
    """Finish checking a bound call, and find its outputs."""
    dtype = _key_dtype(op, inputs, given)
    by_name = dict(zip(op.input_names, inputs, strict=True))
    attrs = {}
    for attr in op.attrs:
        value = given.get(attr.name, attr.default)
        require(value is not REQUIRED, f"attribute {attr.name} is required: {attr.allowed}.")
        attrs[attr.name] = attr.resolve(value, by_name)
    outputs: dict[str, Any]
    outputs = dict(zip(op.output_names, infer_outputs(op, dtype, inputs, attrs), strict=True))
    op = with_lengths(
        op, {each.name: len(outputs[each.name]) for each in op.outputs if each.variadic}
    )
    return Inferred(op, dtype, inputs, attrs, tuple(op.spread(outputs).values()))


def infer_outputs(op: OpDef, dtype: DType, inputs: Metas, attrs: Mapping[str, Any]) -> Metas:
    returned = op.infer_shape(*inputs, **attrs)
    values = (returned,) if len(op.outputs) == 1 else returned
    if not isinstance(values, tuple | list) or len(values) != len(op.outputs):
        raise KernelError(
            f"{op.name}: InferShape must return one value for each of "
            f"{listed(op.output_names)}, got {brief(returned)}."
        )
    return tuple(_output_meta(op, *pair, dtype) for pair in zip(op.outputs, values, strict=True))


def _output_meta(op: OpDef, slot: Output, value: Any, key: DType) -> Any:
    if slot.variadic:
        if not (isinstance(value, tuple | list) and value):
            raise KernelError(f"{op.name}: InferShape must give a list for {slot.name}.")
        return tuple(_output_meta(op, replace(slot, variadic=False), each, key) for each in value)
    if isinstance(value, TensorMeta) or (value is None and slot.optional):
        return value
    if isinstance(value, tuple | list) and all(map(is_integer, value)):
        return TensorMeta(value, slot.dtype.allowed(key)[0])
    raise KernelError(
        f"{op.name}: InferShape must give a shape or TensorMeta for {slot.name}, "
        f"got {brief(value)}."
    )


def _key_dtype(op: OpDef, inputs: Metas, attrs: Mapping[str, Any]) -> DType:
    if op.key_position is None:
        attr: Any = op.keywords[op.key]
        name = attrs.get(op.key, attr.default)
        require(name is not REQUIRED, f"attribute {op.key} is required: {attr.allowed}.")
        key = as_dtype(name)
    else:
        meta = inputs[op.key_position]
        assert meta is not None  # the key input is never optional
        key = meta.dtype
    if key.name not in op.dtypes:
        raise InvalidArgumentError(
            f"{op.key} has dtype {key}, but this op takes {listed(op.dtypes)}.\n"
            "Inputs are never cast; convert it yourself."
        )
    for slot, meta in zip(op.inputs, inputs, strict=True):
        if meta and slot.name != op.key and meta.dtype not in (allowed := slot.dtype.allowed(key)):
            raise InvalidArgumentError(
                f"{slot.name} has dtype {meta.dtype}, but with {key} {op.key} it must be "
                f"{' or '.join(map(str, allowed))}.\nInputs are never cast; convert it yourself."
            )
    return key


def shown_outputs(op: OpDef, names: Sequence[str] | None) -> set[str]:
    """Like `wanted_outputs`, but the name of a list stands for each of its tensors."""
    lists = [slot for slot in (op.generic or op).outputs if slot.variadic and names is not None]
    return set(op.spread(dict.fromkeys(wanted_outputs(names, (*op.outputs, *lists)))))


def with_outputs(call: Inferred, names: Sequence[str] | None) -> Inferred:
    """The call with None for each output that a caller's `outputs=` leaves out."""
    if names is None:
        return call
    op, wanted = call.op, shown_outputs(call.op, names)
    pairs = zip(op.output_names, call.outputs, strict=True)
    return call._replace(outputs=tuple(meta if name in wanted else None for name, meta in pairs))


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
