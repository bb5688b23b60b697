"""What an op is: inputs, attributes, outputs, InferShape and gradient wiring."""

import functools
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from .attrs import Attr
from .cases import Accuracy, Case
from .dtypes import SAME, DTypeRule
from .errors import require
from .meta import Array


@dataclass(frozen=True)
class Slot:
    name: str
    doc: str = ""
    _: KW_ONLY
    optional: bool = False
    dtype: DTypeRule = SAME
    aliases: Sequence[str] = ()

    def __post_init__(self) -> None:
        require(not isinstance(self.aliases, str), f"{self.name}: aliases must be a list of names.")
        require(
            isinstance(self.dtype, DTypeRule),
            f"{self.name}: dtype must be a rule, such as fixed_dtype('float32').",
        )


class Input(Slot):
    """A tensor that an op reads. An optional one reaches InferShape and kernels as None."""


class Output(Slot):
    """A tensor that an op makes. InferShape may give None for an optional one."""


@dataclass(frozen=True, kw_only=True)
class Gradient:
    """Declares the op `<op>_grad`, and how `vjp` calls it.

    That op reads the forward inputs and outputs in `reads`, then `<output>_grad` for each output
    in `of`. It takes the forward attributes, and gives `<input>_grad` for each input in `wrt`.
    """

    of: Sequence[str]
    wrt: Sequence[str]
    reads: Sequence[str]
    doc: str = ""
    shaped_like: Mapping[str, str] = field(default_factory=dict)
    """For a forward input that is not read: a tensor in `reads` with its shape and dtype."""
    infer_shape: Callable[..., Any] | None = None
    """Needed only if a forward input's shape is still unknown; else the forward one serves."""
    split: Callable[..., Any] | None = None
    """Likewise; else the forward op's split rule is transposed."""
    substitute: Mapping[str, str] = field(default_factory=dict)
    """Forward outputs that `vjp` passes in place of forward inputs, by the input's name."""
    override: Mapping[str, Any] = field(default_factory=dict)
    """Attributes that `vjp` changes, to go with `substitute`."""
    project: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    """For finite differences: a linear map from a step in an input to one in the op's domain."""
    cases: Sequence[Case] = ()
    """Cases beyond the forward op's valid ones, which it inherits."""
    accuracy: Accuracy = field(default_factory=Accuracy)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OpDef:
    """A registered op. `register_op` documents the fields."""

    name: str
    doc: str
    inputs: tuple[Input, ...]
    attrs: tuple[Attr, ...]
    outputs: tuple[Output, ...]
    dtypes: tuple[str, ...]
    key: str
    infer_shape: Callable[..., Any]
    split: Callable[..., Any] | None = None
    aliases: tuple[str, ...] = ()
    returns_view: bool = False
    fuzz: Callable[[Any], Mapping[str, Any]] | None = None
    gradient: Gradient | None = None
    forward: "OpDef | None" = None
    cases: tuple[Case, ...] = ()
    accuracy: Accuracy = field(default_factory=Accuracy)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @functools.cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.inputs)

    @functools.cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.outputs)

    @functools.cached_property
    def key_position(self) -> int:
        return self.input_names.index(self.key)

    @functools.cached_property
    def keywords(self) -> dict[str, Input | Attr]:
        """Every spelling of every input and attribute."""
        parameters: tuple[Input | Attr, ...] = (*self.inputs, *self.attrs)
        return {word: each for each in parameters for word in (each.name, *each.aliases)}

    def pack(self, values: Sequence[Any]) -> Any:
        """One value per declared output, in the form that `run_op` returns."""
        if len(self.outputs) == 1:
            return values[0]
        return result_type(self.name, self.output_names)(*values)

    def unpack(self, result: Any) -> dict[str, Any]:
        values = (result,) if len(self.outputs) == 1 else result
        return dict(zip(self.output_names, values, strict=True))


@functools.cache
def result_type(op: str, fields: tuple[str, ...]) -> Any:
    """The named tuple for an op's results. It pickles, so workers can return one."""
    make_class: Any = namedtuple
    cls = make_class(op.title().replace("_", "") + "Result", fields)
    cls.__reduce__ = lambda self: (_restore_result, (op, fields, tuple(self)))
    return cls


def _restore_result(op: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return result_type(op, fields)(*values)
