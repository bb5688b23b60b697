"""Finds the arrays in nested tuples, lists and dicts, and puts others in their places."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from placeops.registry import Array
from placeops.registry.internal import Symbolic, as_array, locate, plan_cache

_ARRAY = "array"
_PLAIN = frozenset({int, float, complex, bool, str, type(None)})
_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__dask_graph__")


def flatten(tree: Any, arrays: list[Array]) -> Any:
    """Append the tree's arrays, and return the rest of it. That hashes, if its leaves do."""
    kind = type(tree)
    if kind is np.ndarray or kind in plan_cache.layout_readers:  # far cheaper than `locate`
        arrays.append(tree)
        return _ARRAY
    if kind is tuple or kind is list:
        return kind, None, tuple([flatten(each, arrays) for each in tree])
    if kind in _PLAIN:  # 1, 1.0 and True are equal, as are 0.0 and -0.0
        return None, tree, repr(tree)
    if isinstance(tree, dict):
        return dict, tuple(tree), tuple([flatten(each, arrays) for each in tree.values()])
    if isinstance(tree, Symbolic) or locate(tree):
        arrays.append(tree)
    elif isinstance(tree, tuple) and hasattr(kind, "_make"):
        return kind._make, None, tuple([flatten(each, arrays) for each in tree])
    elif isinstance(tree, np.generic) or any(hasattr(kind, name) for name in _PROTOCOLS):
        arrays.append(as_array("an argument", tree))
    else:
        return None, tree, kind
    return _ARRAY


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], arrays: list[Array]) -> Any:
    """As `flatten((args, kwargs), arrays)`, but quick if there are only arrays, by position."""
    for kind in map(type, args):
        if kind is not np.ndarray and kind not in plan_cache.layout_readers:
            break
    else:
        if not kwargs:
            arrays += args
            return tuple, None, ((tuple, None, (_ARRAY,) * len(args)), (dict, (), ()))
    return flatten((args, kwargs), arrays)


def unflatten(structure: Any, arrays: Iterator[Array]) -> Any:
    if structure is _ARRAY:
        return next(arrays)
    kind, keys, children = structure
    if kind is None:
        return keys
    values = [unflatten(child, arrays) for child in children]
    return dict(zip(keys, values, strict=True)) if kind is dict else kind(values)


def other_leaves(structure: Any) -> Iterator[Any]:
    """Those that are not arrays."""
    if structure is not _ARRAY:
        kind, leaf, children = structure
        yield from [leaf] if kind is None else (x for each in children for x in other_leaves(each))
