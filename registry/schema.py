"""What an op is: inputs, attributes, outputs, InferShape and gradient wiring."""

import enum
import functools
import pkgutil
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any

from .attrs import Attr
from .cases import Accuracy, Case
from .dtypes import SAME, DTypeRule
from .errors import require
from .meta import Array
from .state import cached_property

NAMESPACE = "placeops::"


class Trait(enum.Flag):
    """What an op declares about its meaning. The passes rely on it, and do not check it."""

    NONE = 0
    PURE = enum.auto()
    """Its results depend only on its inputs and attributes, so calls may be merged or moved."""
    ELEMENTWISE = enum.auto()
    """Each element of a result depends only on that element of each input, after broadcasting."""
    VIEW = enum.auto()
    """Its result is an index map of its first input. It may still copy: see `returns_view`."""
    REDUCTION = enum.auto()
    """It reduces its input along the axes that its AxisAttr or AxesAttr names, or all for None."""
    ALONG_AXES = enum.auto()
    """It treats all axes alike, except those that its AxisAttr or AxesAttr names."""
    PRODUCT = enum.auto()
    """Its work is sums of products of its required inputs, which mixed precision may round."""


@dataclass(frozen=True)
class Slot:
    name: str
    doc: str = ""
    _: KW_ONLY
    optional: bool = False
    dtype: DTypeRule = SAME
    aliases: Sequence[str] = ()
    variadic: bool = False
    """A list of one or more tensors. InferShape and kernels get and give it as a sequence."""

    def __post_init__(self) -> None:
        require(not isinstance(self.aliases, str), f"{self.name}: aliases must be a list of names.")
        require(
            isinstance(self.dtype, DTypeRule),
            f"{self.name}: dtype must be a rule, such as fixed_dtype('float32').",
        )
        require(not (self.variadic and self.optional), f"{self.name}: a list cannot be optional.")


@dataclass(frozen=True)
class Input(Slot):
    """A tensor that an op reads. An optional one reaches InferShape and kernels as None."""

    _: KW_ONLY
    domain: Callable[[SimpleNamespace], range] | None = None
    """For indices or labels: their valid values, given the call, which has a field for each
    attribute and for each input's TensorMeta. The checker keeps to them when it changes sizes."""


class Output(Slot):
    """A tensor that an op makes. InferShape may give None for an optional one."""


@dataclass(frozen=True, kw_only=True)
class Gradient:
    """Declares the op `<op>_grad`, and how `vjp` calls it.

    That op takes the forward inputs and outputs in `reads`, the inputs in `shape_only`, and then
    `<output>_grad` for each output in `of`. It takes the forward attributes, and gives
    `<input>_grad` for each input in `wrt`.

    A `rule` computes that op from other ops, on every device, and its parameters fill in the rest.
    Each is named for an input, an output, `<output>_grad`, `<input>_shape` or an attribute. It
    returns the gradient of each floating-point input, which is summed back if that was broadcast.
    """

    of: Sequence[str] = ()
    wrt: Sequence[str] = ()
    reads: Sequence[str] = ()
    shape_only: Sequence[str] = ()
    """Forward inputs that need not be kept. Kernels get a TensorMeta, and a caller may pass one."""
    rule: Callable[..., Any] | None = None
    widen: bool = True
    """Does the rule get 16-bit tensors in float32? One that only moves values need not."""
    saved_rule: Callable[..., Any] | None = None
    """For second derivatives of an op with no composite: a rule for its outputs outside `of`."""
    doc: str = ""
    shaped_like: Mapping[str, str] = field(default_factory=dict)
    """For a forward input that is not read: a tensor in `reads` with its shape and dtype."""
    infer_shape: Callable[..., Any] | None = None
    """The grad op's InferShape, needed only if a forward input's shape is otherwise unknown."""
    split: Callable[..., Any] | None = None
    """The grad op's split rule. By default it is the transpose of the forward op's."""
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
    stop_gradient: bool = False
    also_needs: Callable[..., Sequence[str]] | None = None
    traits: Trait = Trait.NONE
    builtin: bool = False
    """Whether it comes with placeops."""
    generic: "OpDef | None" = None
    """For a call with lists of tensors: the op as declared. This one has a slot for each tensor."""
    members: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The names of those slots, by the name of their list."""

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    @property
    def lengths(self) -> dict[str, int]:
        """The length of each of its lists of tensors."""
        return {name: len(members) for name, members in self.members.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles by name, so the other process must have registered it too."""
        return pkgutil.resolve_name(f"{__package__}.ops:find_op"), (self.full_name, self.lengths)

    @cached_property
    def full_name(self) -> str:
        """The name that finds this op even if a user's op has taken its `name`."""
        return f"{NAMESPACE}{self.name}" if self.builtin else self.name

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.inputs)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.outputs)

    @cached_property
    def key_position(self) -> int | None:
        """The position of the key among the inputs, or None if the key is an attribute."""
        return self.input_names.index(self.key) if self.key in self.input_names else None

    @cached_property
    def shape_only(self) -> frozenset[str]:
        """The inputs whose values are never read."""
        gradient = self.forward and self.forward.gradient
        return frozenset(gradient.shape_only if gradient else ())

    @cached_property
    def keywords(self) -> dict[str, Input | Attr]:
        """Every spelling of every input and attribute."""
        parameters: tuple[Input | Attr, ...] = (*self.inputs, *self.attrs)
        return {word: each for each in parameters for word in (each.name, *each.aliases)}

    def pack(self, values: Sequence[Any]) -> Any:
        """One value per output, in the form that `run_op` returns."""
        if self.generic:
            return self.generic.pack(self._grouped(self.generic.outputs, self.output_names, values))
        if len(self.outputs) == 1:
            return values[0]
        return result_type(self.name, self.output_names)(*values)

    def unpack(self, result: Any) -> dict[str, Any]:
        if self.generic:
            return self.spread(self.generic.unpack(result))
        values = (result,) if len(self.outputs) == 1 else result
        return dict(zip(self.output_names, values, strict=True))

    def grouped(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Regroups one value per tensor as one per declared input, with a tuple for each list."""
        if self.generic is None:
            return inputs
        return self._grouped(self.generic.inputs, self.input_names, inputs)

    def _grouped(
        self, declared: Sequence[Slot], names: Sequence[str], values: Sequence[Any]
    ) -> list[Any]:
        known = dict(zip(names, values, strict=True))
        return [
            tuple(known[name] for name in self.members[slot.name])
            if slot.name in self.members
            else known[slot.name]
            for slot in declared
        ]

    def spread(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Takes each list apart, giving one value per slot.

        A single value is repeated for its list.
        """
        flat = {}
        for name, value in values.items():
            if name not in self.members:
                flat[name] = value
            elif isinstance(value, list | tuple):
                flat |= dict(zip(self.members[name], value, strict=True))
            else:
                flat |= dict.fromkeys(self.members[name], value)
        return flat


@functools.cache
def result_type(op: str, fields: tuple[str, ...]) -> Any:
    """The named tuple for an op's results. It pickles, so workers can return one."""
    make_class: Any = namedtuple
    cls = make_class(op.title().replace("_", "") + "Result", fields)
    cls.__reduce__ = lambda self: (_restore_result, (op, fields, tuple(self)))
    return cls


def _restore_result(op: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return result_type(op, fields)(*values)
