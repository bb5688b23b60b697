"""OpInfo's entries, and their samples as plain calls."""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal import common_methods_invocations as _suite

ENTRIES: dict[str, Any] = {
    ".".join(filter(None, [x.name, x.variant_test_name])): x for x in _suite.op_db
}


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        def show(x: Any) -> Any:
            name = str(x.dtype).removeprefix("torch.") if torch.is_tensor(x) else None
            return f"{name}{list(x.shape)}" if name else x

        args, kwargs = mapped(show, tuple(self))
        words = [*map(str, args), *(f"{name}={x}" for name, x in kwargs.items())]
        return ", ".join(words).replace("'", "")


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: mapped(function, x) for name, x in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(mapped(function, x) for x in tree)
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        return leaves(list(tree.values()))
    return [x for each in tree for x in leaves(each)] if isinstance(tree, (list, tuple)) else [tree]


def cases_of(name: str, dtype: str) -> list[str]:
    entry, kind = ENTRIES[name], getattr(torch, dtype)
    if kind not in entry.supported_dtypes("cpu"):
        return []
    has_gradient = entry.supports_autograd and kind in entry.supported_backward_dtypes("cpu")
    return ["forward", "backward"] if has_gradient else ["forward"]


def samples_of(name: str, dtype: str, requires_grad: bool, seed: int) -> list[Call]:
    """The entry's `sample_inputs` method would set a seed of its own."""
    entry = ENTRIES[name]
    torch.manual_seed(seed)
    random.seed(seed)
    made = entry.sample_inputs_func(entry, "cpu", getattr(torch, dtype), requires_grad)
    return [Call((x.input, *x.args), x.kwargs) for x in made]


@contextlib.contextmanager
def unseeded() -> Iterator[None]:
    """Random entries set torch's seed around each call, which cannot be traced."""
    with mock.patch.object(_suite, "wrapper_set_seed", _plainly):
        yield


def _plainly(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)
