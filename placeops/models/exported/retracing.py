"""Traces an exported graph again on fake tensors, to make it functional and to decompose it."""

import ast
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from placeops.registry import InvalidArgumentError, NotFoundError, PlaceopsError, reason_of, require

from ..aten.decompositions import decompositions
from ..graph import text
from . import conditions
from .signature import Fixed, Input, Signature, Symbols, Weight, distinct, updated

_CPU = torch.device("cpu")
_tracing = threading.RLock()
"""FX patches globals while it traces."""


class Retraced(NamedTuple):
    graph: fx.Graph
    """It takes the inputs, and then each distinct weight."""
    weights: Sequence[Weight]
    outputs: Sequence[str]
    guards: Sequence[ast.expr]
    """What this trace assumed of the inputs' sizes."""


def _interpreted(graph: fx.Graph, *inputs: Any) -> Any:
    values, given = dict[fx.Node, Any](), iter(inputs)

    def value(x: Any) -> Any:
        return values[x] if isinstance(x, fx.Node) else _CPU if isinstance(x, torch.device) else x

    for node in graph.nodes:
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), value)
        if node.op == "placeholder":
            values[node] = next(given)
        elif node.op == "get_attr":
            values[node] = getattr(graph.owning_module, node.target).graph
        elif node.op == "call_function":
            values[node] = _called(node.target, args, kwargs)
    return args[0]


def _called(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    args = [functools.partial(_interpreted, x) if isinstance(x, fx.Graph) else x for x in args]
    call: list[Any] = [getattr(target, "__name__", ""), *args]
    match call:
        case "wrap_with_set_grad_enabled", _, body, *operands:
            return body(*operands)
        case "wrap_with_autocast", device, dtype, enabled, _, body, *operands:
            if device != "cpu" and enabled:  # each device has its own lists of operators
                raise NotFoundError(f"it uses autocast for {text(device)}: not implemented.")
            with torch.autocast("cpu", dtype, enabled, cache_enabled=False):
                return body(*operands)
        case "_assert_tensor_metadata.default", *_:  # torch 2.6 gets a fake tensor's device wrong
            return None
        case "_assert_scalar.default", condition, _:
            torch._check(condition)  # later operators may need to know it
    return target(*args, **kwargs)


def _fake(shape: Sequence[Any], strides: Sequence[int], dtype: Any) -> torch.Tensor:
    """Its axes lie in memory as the example's did, so that the same views of it exist."""
    order = sorted(range(len(shape)), key=lambda k: -strides[k])
    return torch.empty_permuted(shape, order, dtype=getattr(torch, dtype))


def _as_tensor(result: Any) -> torch.Tensor | None:
    for kinds, dtype in [
        (bool | torch.SymBool, torch.bool),
        (int | torch.SymInt, torch.int64),
        (float | torch.SymFloat, torch.float64),
    ]:
        if isinstance(result, kinds):
            return torch.scalar_tensor(result, dtype=dtype)
    return result if isinstance(result, torch.Tensor) else None


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Whatever the caller has set. To choose among libraries, torch would guard on sizes."""
    with (
        _tracing,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.backends.nnpack.flags(enabled=False),
    ):
        had_mkldnn, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        try:
            yield
        finally:
            torch.backends.mkldnn.enabled = had_mkldnn


def retraced(graph: fx.Graph, signature: Signature, symbols: Symbols) -> Retraced:
    env, inputs = ShapeEnv(), signature.inputs
    example = {k: n for x in inputs for k, n in zip(x.variables, x.example, strict=True)}
    fresh, meanings = {}, {}
    for position, (name, meaning) in enumerate(symbols.solved.items()):
        hint, source = conditions.value_of(meaning, example), ConstantSource(f"size_{position}")
        is_size = hint >= 2 and ".shape[" in conditions.variables_of(meaning)[0]
        create = env.create_symbol if is_size else env.create_unspecified_symbol
        symbol = create(hint, source, DimDynamic.DYNAMIC)
        fresh[name], meanings[str(symbol)] = env.create_symintnode(symbol, hint=hint), meaning
    weights = {id(x.stored): x for x in signature.placeholders if isinstance(x, Weight)}
    keys, names = [*map(id, inputs), *weights], list[str]()

    def fake(x: Input) -> Any:
        shape = [conditions.value_of(symbols.sizes[each], fresh) for each in x.variables]
        return _fake(shape, x.strides, x.dtype) if x.dtype else shape[0]

    def function(*arguments: Any) -> list[torch.Tensor]:
        given = dict(zip(keys, arguments, strict=True))
        flat = (
            x.value if isinstance(x, Fixed) else given[id(x.stored if isinstance(x, Weight) else x)]
            for x in signature.placeholders
        )
        results = zip(signature.outputs, map(_as_tensor, _interpreted(graph, *flat)), strict=True)
        found = [(name, x) for name, x in results if x is not None]
        names[:] = [name for name, _ in found]
        return [*(x for _, x in found), *arguments]

    with _plain_torch():
        with FakeTensorMode(allow_fallback_kernels=False, shape_env=env), _CPU:
            stored = [x.stored for x in weights.values()]
            fakes = list(map(fake, inputs))
            fakes += [_fake(x.array.shape, x.strides, x.array.dtype.name) for x in stored]
        # torch.func.functionalize comes before autocast, and misses what batch_norm writes.
        functional = dispatch_functionalize(function, FunctionalTensorMode())
        try:
            traced = make_fx(lambda *x: functional(*x), decompositions(), "symbolic")(*fakes).graph
        except PlaceopsError:
            raise
        except Exception as error:
            raise InvalidArgumentError(f"torch cannot trace it: {reason_of(error)}") from error
    written = _written(traced, [*inputs, *weights.values()])
    traced.eliminate_dead_code()
    guards = (str(x.expr) for x in env.guards)
    return Retraced(
        traced,
        list(weights.values()),
        distinct([*names, *map(updated, written)]),
        [conditions.parsed(x, lambda x: meanings[conditions.symbol(x).id]) for x in guards],
    )


def _written(graph: fx.Graph, arguments: Sequence[Input | Weight]) -> list[str]:
    """The last results are the arguments again. Keep those that have changed, and name them."""
    (output,), names = graph.find_nodes(op="output"), []
    start = len(output.args[0]) - len(arguments)
    results, after = list(output.args[0][:start]), output.args[0][start:]
    storages = [x.stored.storage for x in arguments if isinstance(x, Weight)]
    for x, old, new in zip(arguments, graph.find_nodes(op="placeholder"), after, strict=True):
        if new is not old:
            is_alone = isinstance(x, Input) or storages.count(x.stored.storage) == 1
            require(is_alone, f"it writes to {text(x.name)}, which shares memory with a weight.")
            names.append(x.name)
            results.append(new)
    output.args = (results,)
    return names
