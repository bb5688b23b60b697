"""Turns the nodes of a functional FX graph into ours, and says which of them cannot run.

Each node's `meta["val"]` has torch's own shapes and dtypes, and its name is the key of its value.
"""

import inspect
import itertools
import operator
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import fx

from placeops.program import Tensor
from placeops.registry import (
    DTYPES,
    UNKNOWN,
    NotFoundError,
    PlaceopsError,
    TensorMeta,
    as_dtype,
    reason_of,
)
from placeops.registry.internal import brief

from ..graph import Node
from ..tracer import Mode, ModelTracer, Request
from .entries import ENTRIES, POSITIONAL, Input, Memory, Unread, convert

ATTRIBUTES = "placeops_attributes"
"""The key in a node's `meta` of arguments that its schema lacks."""
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_NO_EFFECT = ("layout", "device", "pin_memory", "memory_format", "non_blocking")
_MODULES = {"_operator": "operator"}


def schema_of(target: Any) -> Any:
    """That of an operator, or None for a Python function."""
    return getattr(target, "_schema", None)


def kind_of(target: Any) -> str:
    if schema_of(target):
        return str(target).removesuffix(".default")
    module = getattr(target, "__module__", None) or "torch"
    return f"{_MODULES.get(module, module)}.{getattr(target, '__name__', target)}"


def is_element(node: fx.Node) -> bool:
    """Whether it picks one of another node's results."""
    return node.target is operator.getitem


def meta_of(value: torch.Tensor) -> TensorMeta:
    """With -1 for a size that may change."""
    shape = [size if type(size) is int else UNKNOWN for size in value.shape]
    return TensorMeta(shape, as_dtype(value.dtype))


def size_names(value: torch.Tensor) -> list[str]:
    return ["" if type(size) is int else str(size) for size in value.shape]


def hint(number: Any) -> Any:
    """Its value in the call that torch traced, with no guard. None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def _results(node: fx.Node) -> Sequence[Any]:
    value = node.meta.get("val")
    return value if isinstance(value, tuple | list) else [value]


def argument_names(node: fx.Node) -> list[str]:
    schema = schema_of(node.target)
    return [each.name for each in schema.arguments] if schema else []


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Those that the node gives, by the schema's names."""
    return dict(zip(argument_names(node), node.args, strict=False)) | dict(node.kwargs)


def _bound(node: fx.Node) -> tuple[list[Any], dict[str, Any], set[str]]:
    """The entry's positional and named arguments, and the schema's names of the `Unread` ones."""
    if not (schema := schema_of(node.target)):
        return list(node.args), dict(node.kwargs), set()
    parameters = ENTRIES[kind_of(node.target)].parameters
    slots = (x for x in parameters.values() if x.kind < inspect.Parameter.KEYWORD_ONLY)
    positional, named, unread, slot = [], dict(node.meta.get(ATTRIBUTES, {})), set(), None
    for k, each in enumerate(schema.arguments):
        default = each.default_value
        value = node.args[k] if k < len(node.args) else node.kwargs.get(each.name, default)
        if each.N and isinstance(value, int | torch.SymInt):  # short for a list of N
            value = [value] * each.N
        if not (slot and slot.kind == slot.VAR_POSITIONAL) or each.kwarg_only:
            slot = None if each.kwarg_only else next(slots, None)
        name = each.name.lower()
        if (taker := slot or parameters.get(name)) and taker.annotation is Unread:
            unread.add(each.name)
            value = None
        if slot:
            positional.append(value)
        elif name in parameters or (name not in _NO_EFFECT and value != default):
            named[name] = value
    if "memory" in parameters:
        named["memory"] = _memory_of(node.args[0].meta["val"])
    return positional, named, unread


def _memory_of(x: torch.Tensor) -> Memory | None:
    """None unless its elements fill one block, at an offset that is the same in every call."""
    strides = list(map(hint, x.stride()))
    if None in strides or type(offset := x.storage_offset()) is not int:
        return None
    order = sorted(range(x.ndim), key=strides.__getitem__, reverse=True)
    filled = 1
    for axis in reversed(order):
        if (size := hint(x.shape[axis])) is None or (size > 1 and strides[axis] != filled):
            return None
        filled *= size
    return order, offset


def unread_arguments(node: fx.Node) -> set[str]:
    return _bound(node)[2]


def _translated(node: fx.Node) -> tuple[Node, list[fx.Node]]:
    inputs: dict[fx.Node, Input] = {}

    def plain(x: Any) -> Any:
        if isinstance(x, fx.Node):
            return inputs.setdefault(x, Input(len(inputs)))
        if isinstance(x, list | tuple):
            return tuple(map(plain, x))
        return as_dtype(x) if isinstance(x, torch.dtype) else x

    positional, named, _ = _bound(node)
    attrs = {name: plain(x) for name, x in {POSITIONAL: positional, **named}.items()}
    outputs: list[str | None] = [node.name if node.users else None]
    if isinstance(node.meta.get("val"), tuple | list):
        read = {x.args[1] % len(_results(node)): x.name for x in node.users if x.users}
        outputs = [read.get(k) for k in range(len(_results(node)))]
    dtypes = [as_dtype(x.dtype) if isinstance(x, torch.Tensor) else None for x in _results(node)]
    keys = tuple(x.name for x in inputs)
    made = Node(kind_of(node.target), node.name, keys, tuple(outputs), attrs, dtypes=tuple(dtypes))
    return made, list(inputs)


def merge_elements(graph: fx.Graph) -> None:
    """Let one node pick each result of an operator, since its name is that result's key."""
    first: dict[Any, fx.Node] = {}
    for node in filter(is_element, list(graph.nodes)):
        if (kept := first.setdefault(node.args, node)) is not node:
            node.replace_all_uses_with(kept)
            graph.erase_node(node)


def nodes_of(nodes: Iterable[fx.Node]) -> list[Node]:
    """Those that call a function, which must all have passed a `Probe`."""
    return [_translated(x)[0] for x in nodes if x.op == "call_function" and not is_element(x)]


class Verdict(NamedTuple):
    refusal: str | None = None
    is_random: bool = False


class Probe:
    """Traces each distinct call alone, to find all that is lacking before anything runs."""

    def __init__(self) -> None:
        self._seen: dict[str, Verdict] = {}

    def __call__(self, node: fx.Node) -> Verdict:
        if node.op != "call_function":
            return Verdict()
        if is_element(node):
            return self(node.args[0])
        if (kind := kind_of(node.target)) not in ENTRIES:
            return Verdict(kind)
        try:
            ours, inputs = _translated(node)
        except PlaceopsError as error:  # a dtype that NumPy has no name for
            return Verdict(f"{kind} ({reason_of(error).rstrip('.')})")
        used = itertools.compress(_results(node), ours.outputs)
        for x in (*(x.meta.get("val") for x in inputs), *used):
            if isinstance(x, torch.Tensor) and (problem := _problem_with(x)):
                return Verdict(f"{kind} for {problem}")
        named = {name: x for name, x in ours.attrs.items() if name != POSITIONAL}
        if refusal := next(ENTRIES.refusals(ours._replace(inputs=(), attrs=named)), None):
            return Verdict(refusal.replace(repr(kind), kind))
        if "eps" in ENTRIES[kind].parameters and "eps" not in {*argument_names(node), *named}:
            return Verdict(f"{kind} with no forward operator in the graph")
        given, made = [_example(x.meta.get("val")) for x in inputs], map(_example, _results(node))
        if any(x is None for x in given):  # a size that depends on data
            return Verdict(is_random=may_draw(node))
        key = repr([kind, ours.attrs, given, ours.dtypes, list(map(bool, ours.outputs))])
        if key not in self._seen:
            self._seen[key] = _traced(ours, given, list(made))
        return self._seen[key]

    def require(self, nodes: Iterable[fx.Node], advice: str) -> None:
        """Raise one error that names all that is refused."""
        if refusals := sorted({x for node in nodes if (x := self(node).refusal)}):
            raise NotFoundError(f"placeops lacks {', '.join(refusals)}.\n{advice}")


def may_draw(node: fx.Node) -> bool:
    """Whether its operator takes random numbers, at least for some arguments."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _problem_with(x: torch.Tensor) -> str | None:
    if x.layout is not torch.strided or x.is_nested or x.device.type not in ("cpu", "cuda"):
        return f"{x.layout} on {x.device.type}"
    return None if str(x.dtype).removeprefix("torch.") in DTYPES else str(x.dtype)


def _example(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return hint(value)
    shape = list(map(hint, value.shape))
    return None if None in shape else TensorMeta(shape, as_dtype(value.dtype))


def _traced(node: Node, given: Sequence[Any], expected: Sequence[Any]) -> Verdict:
    metas = [x for x in given if isinstance(x, TensorMeta)]
    with closing(ModelTracer(metas, Mode("nothing"))) as tracer:
        tensors = iter(tracer.inputs)
        inputs = [next(tensors) if isinstance(x, TensorMeta) else x for x in given]
        try:
            results = convert(tracer, node, inputs)
        except Request:
            return Verdict()
        except PlaceopsError as error:
            return Verdict(f"{node.kind} ({reason_of(error).rstrip('.')})")
        is_random = tracer.seed is not None
    for k, wanted in enumerate(expected):
        made = results[k] if k < len(results) else None
        if node.outputs[k] and isinstance(wanted, TensorMeta):
            if not isinstance(made, Tensor):
                return Verdict(f"{node.kind} (its output {k})")
            if made.shape != wanted.shape:
                return Verdict(f"{node.kind} (with a result of shape {brief(wanted.shape)})")
    return Verdict(is_random=is_random)
