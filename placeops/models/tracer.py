"""Traces a file's nodes, and works out on the host the values that decide a shape."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from placeops.program import Instruction, Tensor
from placeops.program.expansion import expansion
from placeops.program.folding import evaluate
from placeops.program.ir import Program, call_at
from placeops.program.tracer import Tracer
from placeops.registry import (
    Array,
    TensorMeta,
    Trait,
    is_inexact,
    is_integral,
    is_symbolic,
    require,
    size_hint,
)
from placeops.registry.internal import Inferred, ShapeEnv, composite_of

MAX_READ_ELEMENTS = 4096
"""The most elements in a tensor whose values decide a shape or an attribute."""
MAX_MADE_BYTES = 2**30
"""The limit on the total size of the constants that one trace makes on the host."""

_SCALAR_RULES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": lambda x, y: x // y if y else None,
    "remainder": lambda x, y: x % y if y else None,
    "maximum": max,
    "minimum": min,
    "abs": abs,
    "equal": operator.eq,
    "less": operator.lt,
    "where": lambda condition, x, y: x if condition else y,
    "cast": operator.pos,
}
"""What the integer primitives do to symbolic sizes. None leaves the call to its kernel."""
_MOVING = ("concat", "expand", "gather", "reshape", "slice", "transpose")


class Request(Exception):  # noqa: N818 - it is no error
    """Stops a trace that needs a value."""


class NeedsValues(Request):
    """Asks for a new trace, in which these inputs are constants."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.inputs = inputs


class NeedsRead(Request):
    """Asks for a run that computes this tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Mode(NamedTuple):
    """How a model is traced."""

    signature: Literal["nothing", "settings", "everything"] = "settings"
    """What a shape may depend on by `NeedsValues`. A setting is a small input that is only moved,
    or that meets only integer arithmetic, such as a list of sizes or a sampling rate."""
    wraps_ids: bool = False
    """Whether an embedding counts negative ids from the end, which takes integer arithmetic."""
    fallback: str | None = None


class ModelTracer(Tracer):
    """Knows what each value depends on, and computes it when a converter asks."""

    def __init__(self, metas: Sequence[TensorMeta], mode: Mode = Mode()) -> None:  # noqa: B008
        super().__init__()
        self.inputs, self.mode = [self.new(meta) for meta in metas], mode
        self.answers: list[list[Any]] = []
        """What earlier runs gave for the next reads."""
        self.answered = 0
        """How many of them the present node has taken."""
        self.seed: Tensor | None = None
        self.trusts_ids = False
        """Whether an embedding has taken its ids to be 0 or more."""
        self._data = {x.value for x in self.inputs if size_hint(x.size) > MAX_READ_ELEMENTS}
        """The values that depend on an input, and are no settings."""
        self._node: object = None
        self.stored: set[int] = set()
        """The values that the file stores, also where an input stands in for one."""
        self.size_tensors: dict[Hashable, Tensor] = {}
        self._made_bytes = 0
        self._input_masks = {x.value: 1 << k for k, x in enumerate(self.inputs)}
        """Maps each value to a bit mask of the inputs that it depends on."""
        self._unknown = set(self._input_masks)
        """The values that depend on an input or a size, or take more than a little to compute."""
        self._computed: dict[int, NDArray[Any] | list[Any]] = {}
        """An array, or a flat list of integers if some are symbolic."""

    def close(self) -> None:
        self.begin(None)
        super().close()
        self.inputs, self.size_tensors, self.seed = [], {}, None

    def begin(self, node: object) -> None:
        """The instructions and guards that follow are this node's."""
        self._node, self.answered = node, 0
        if env := ShapeEnv.current():
            env.origin = node

    def lift(self, array: Array) -> Tensor:
        count, tensor = len(self._constants), super().lift(array)
        if len(self._constants) > count:
            self._count_bytes(tensor.meta)
        return tensor

    def _count_bytes(self, meta: TensorMeta) -> None:
        self._made_bytes += meta.size * meta.dtype.itemsize
        require(
            self._made_bytes <= MAX_MADE_BYTES,
            f"the model's computed constants pass the limit of {MAX_MADE_BYTES >> 20:,} MiB.",
        )

    def weight(self, array: Array) -> Tensor:
        self.stored.add((tensor := super().lift(array)).value)
        return tensor

    def key_for_noise(self) -> Tensor:
        """The call's seed, as the `key` of uniform and gaussian. It becomes the last input."""
        if self.seed is None:
            self.seed = self.new(TensorMeta((2,), "int32"))
            self._input_masks[self.seed.value] = 1 << len(self.inputs)
            self.inputs.append(self.seed)
            self._unknown.add(self.seed.value)
            self._data.add(self.seed.value)
        return self.seed

    def record(
        self,
        like: Instruction,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[TensorMeta | None],
    ) -> list[Tensor | None]:
        results = super().record(like._replace(source=self._node), inputs, outputs)
        read, made = ([x for x in each if x is not None] for each in (inputs, results))
        mask = functools.reduce(operator.or_, (self._input_masks.get(x.value, 0) for x in read), 0)
        self._input_masks |= {x.value: mask for x in made}
        if mask and not (
            self._data.isdisjoint(x.value for x in read) and _is_plain(like, read, made)
        ):
            self._data.update(x.value for x in made)
        if (
            any(x.value in self._unknown for x in read)
            or is_symbolic([like.attrs, *(x.shape for x in made)])
            or any(x.size > _most_known(x.meta) for x in (*read, *made))
        ):
            self._unknown.update(x.value for x in made)
        return results

    def reads_inputs(self, tensor: Tensor) -> bool:
        return bool(self._input_masks.get(tensor.value))

    def known(self, tensor: Tensor) -> NDArray[Any] | None:
        """A tensor's values, if they are the same in every call and cheap to get."""
        return None if tensor.value in self._unknown else self._array(tensor.value)

    def is_never_negative(self, tensor: Tensor) -> bool:
        """Whether it is a view of a range or a table with no negative value, as positions are."""
        value: Any = tensor.value
        while value in self._unknown and value in self._producers:
            each = self._instructions[self._producers[value]]
            if each.op.name == "arange":
                return bool(each.attrs["step"] > 0 and each.attrs["start"] >= 0)
            if Trait.VIEW not in each.op.traits:
                return False
            value = each.inputs[0]
        return value not in self._unknown and bool((self._array(value) >= 0).all())

    def op_behind_views(self, tensor: Tensor) -> str:
        """The name of the op that made its elements. It is empty for an input or a constant."""
        value: Any = tensor.value
        while value in self._producers:
            if Trait.VIEW not in (each := self._instructions[self._producers[value]]).op.traits:
                return each.op.name
            value = each.inputs[0]
        return ""

    def values_of(self, tensor: Tensor) -> list[Any]:
        """Compute a tensor's values now, for use as a shape or an attribute. They may be symbolic.

        If they depend on an input, the trace stops with a `Request`.
        """
        require(
            tensor.size <= MAX_READ_ELEMENTS,
            f"a shape has {tensor.size:,} elements, and the limit is {MAX_READ_ELEMENTS:,}.",
        )
        if not (mask := self._input_masks.get(tensor.value)):
            return self._list(tensor.value)
        is_setting = self.mode.signature == "settings" and tensor.value not in self._data
        if is_setting or self.mode.signature == "everything":
            raise NeedsValues([k for k in range(mask.bit_length()) if mask >> k & 1])
        count = int(tensor.size)  # which leaves a guard
        if not self.answers:
            raise NeedsRead(tensor)
        self.answered, self.mode = self.answered + 1, self.mode._replace(signature="nothing")
        return self.answers.pop(0)[:count]

    def _list(self, value: int) -> list[Any]:
        found = self._value(value)
        return found if isinstance(found, list) else list(found.ravel().tolist())

    def _array(self, value: int) -> NDArray[Any]:
        """This reads any symbolic size that it holds, at the cost of a guard."""
        meta, found = self._metas[value], self._value(value)
        if isinstance(found, list):
            return np.array(list(map(int, found)), meta.dtype).reshape(meta.shape)
        return found

    def _value(self, result: int) -> NDArray[Any] | list[Any]:
        pending = [result]  # not by recursion: a chain may be as long as the file
        while pending:
            if (value := pending[-1]) in self._constants or value in self._computed:
                pending.pop()
                continue
            each = self._instructions[self._producers[value]]
            missing = [
                x for x in each.reads() if x not in self._constants and x not in self._computed
            ]
            if missing:
                pending += missing
            else:
                pairs = zip(each.outputs, self._evaluate(each), strict=True)
                self._computed |= {x: found for x, found in pairs if x is not None}
        return self._computed[result] if result in self._computed else self._constants[result]

    def _evaluate(self, each: Instruction) -> Sequence[Any]:
        call = Program((), {}, (), (), self._metas).call_of(each)
        has_sizes = any(isinstance(self._computed.get(x), list) for x in each.reads())
        if (has_sizes or call.is_symbolic()) and (found := self._symbolically(each, call)):
            return found
        call = call_at(call, int)
        for meta in filter(None, call.outputs):
            self._count_bytes(meta)
        arrays = [None if x is None else self._array(x) for x in each.inputs]
        return list(evaluate(each.op, arrays, call.attrs).values())

    def _symbolically(self, each: Instruction, call: Inferred) -> list[Any] | None:
        """Each output as a list, for a call on a few integers."""
        metas = [x for x in (*call.inputs, *call.outputs) if x]
        if any(is_symbolic(x.shape) or x.size > MAX_READ_ELEMENTS for x in metas):
            return None
        name, out, values = each.op.name, metas[-1], list(each.reads())
        if name == "cast" and is_integral(call.dtype) and out.dtype.name in ("float32", "float64"):
            sizes = self._list(values[0])  # as for a range of floats, which holds them exactly
            return [sizes] if all(-(2**24) <= x <= 2**24 for x in sizes) else None
        if any(is_inexact(x.dtype) for x in metas):
            return None
        if name in ("full", "full_like"):
            found = [
                math.floor(call.attrs.get("fill_value", call.attrs.get("value", 0)))
            ] * out.size
        elif name in _SCALAR_RULES:
            found = list(map(_SCALAR_RULES[name], *(self._broadcast(x, out) for x in values)))
        elif name in _MOVING:
            found = self._moved(call_at(call, int), values)
        elif composite := composite_of(each.op, call.dtype.name):
            tensors = [Tensor(self, x, self._metas[x]) for x in values]
            results = self.inline(expansion(composite, call), tensors)
            is_progress = all(x is None or x.value not in each.outputs for x in results)
            return [None if x is None else self._value(x.value) for x in results] * is_progress
        else:
            return None
        if any(x is None for x in found):
            return None
        if out.dtype == bool:
            return [np.array(list(map(bool, found)), bool).reshape(out.shape)]
        limits = np.iinfo(out.dtype)  # beyond them, it wraps around
        return [found] if all(limits.min <= x <= limits.max for x in found) else None

    def _broadcast(self, value: int, out: TensorMeta) -> Iterator[Any]:
        meta = self._metas[value]
        positions = np.broadcast_to(np.arange(meta.size).reshape(meta.shape), out.shape)
        return map(self._list(value).__getitem__, positions.flat)

    def _moved(self, call: Inferred, values: list[int]) -> list[Any]:
        """Run the op on the positions of its inputs' elements, and look those up."""
        elements, arrays = list[Any](), []
        for name, value in zip(call.op.input_names, values, strict=True):
            if name == "indices":
                arrays.append(self._array(value))
            else:
                start, meta = len(elements), self._metas[value]
                arrays.append(np.arange(start, start + meta.size).reshape(meta.shape))
                elements += self._list(value)
        (positions,) = evaluate(call.op, arrays, call.attrs).values()
        return [elements[k] for k in positions.flat]


def _is_plain(call: Instruction, read: Sequence[Tensor], made: Sequence[Tensor]) -> bool:
    """Whether a call on settings gives one."""
    if any(size_hint(x.size) > MAX_READ_ELEMENTS for x in (*read, *made)):
        return False
    if call.op.name in (*_MOVING, "cast"):
        return True
    return Trait.ELEMENTWISE in call.op.traits and not any(is_inexact(x.dtype) for x in read)


def _most_known(meta: TensorMeta) -> int:
    """Tables of indices may be large. Floats beyond a few are weights."""
    return MAX_READ_ELEMENTS if is_inexact(meta.dtype) else 2**20
