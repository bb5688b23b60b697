"""Finds the arrays in nested tuples, lists and dicts, and puts others in their places.

A tree's structure is `_ARRAY`, `(None, leaf, tag)` for any other leaf, or `(kind, keys, children)`.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import Array
from placeops.registry.internal import Size, Symbolic, as_array, locate, map_sizes, plan_cache

_ARRAY = "array"
_PLAIN = frozenset({int, float, complex, bool, str, type(None)})
_PROTOCOLS = ("__array__", "__dlpack__", "__cuda_array_interface__", "__dask_graph__")


class _DictSubclass(NamedTuple):
    """Rebuilds an instance without calling its constructor, which may take any arguments."""

    kind: Any
    attributes: Any
    """The structure of a dict of its attributes, such as a defaultdict's factory."""
    aliases: tuple[str, ...] | None
    """The attributes that mirror its items, or None if it is its own `__dict__`."""

    @classmethod
    def of(cls, tree: dict[Any, Any], arrays: list[Array]) -> "_DictSubclass":
        if getattr(tree, "__dict__", None) is tree:
            return cls(type(tree), flatten({}, arrays), None)
        state: Any = object.__getstate__(tree)
        own, slots = state if isinstance(state, tuple) else (state, {})
        attributes = {**(own or {}), **slots}
        if isinstance(tree, defaultdict):
            attributes["default_factory"] = tree.default_factory
        aliases = [name for name, x in dict.items(tree) if attributes.get(name, attributes) is x]
        for name in aliases:
            del attributes[name]
        return cls(type(tree), flatten(attributes, arrays), tuple(aliases))

    def build(self, items: dict[Any, Any], arrays: Iterator[Array]) -> Any:
        base = _storage_class(self.kind)
        made = base.__new__(self.kind)
        for key, value in items.items():
            base.__setitem__(made, key, value)
        mirrored = (
            {"__dict__": made} if self.aliases is None else {x: items[x] for x in self.aliases}
        )
        for name, value in (unflatten(self.attributes, arrays) | mirrored).items():
            object.__setattr__(made, name, value)
        return made


def _storage_class(kind: type) -> Any:
    """The class whose methods read and write the stored items, whatever a subclass overrides."""
    return OrderedDict if issubclass(kind, OrderedDict) else dict


def _tag(value: Any) -> tuple[Any, ...]:
    """Tells apart values that are equal, as 1, 1.0 and True are, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_tag, value)
    if isinstance(value, frozenset):
        return type(value), frozenset((each, _tag(each)) for each in value)
    return type(value), repr(value) if isinstance(value, Number) else None


def _key(key: Any) -> tuple[Any, Any]:
    key = map_sizes(int, key)
    return key, _tag(key)


def _has_protocol(value: Any) -> bool:
    """An instance may hold `__cuda_array_interface__` itself. A class is never an array."""
    own = () if isinstance(value, type) else getattr(value, "__dict__", ())
    return "__cuda_array_interface__" in own or any(hasattr(type(value), x) for x in _PROTOCOLS)


def flatten(tree: Any, arrays: list[Array]) -> Any:
    """Append the tree's arrays, and return its structure, which hashes if the other leaves do."""
    kind = type(tree)
    if kind is np.ndarray or kind in plan_cache.layout_readers:  # far cheaper than `locate`
        arrays.append(tree)
        return _ARRAY
    if kind is tuple or kind is list:
        return kind, None, tuple([flatten(each, arrays) for each in tree])
    if kind in _PLAIN:  # their repr does the work of `_tag`, and is cheaper
        return None, tree, repr(tree)
    if kind is Size:
        return flatten(int(tree), arrays)
    if isinstance(tree, dict):
        items = tree.items() if kind is dict else _storage_class(kind).items(tree)
        keys = tuple([(key, True) if type(key) is str else _key(key) for key, _ in items])
        children = tuple([flatten(each, arrays) for _, each in items])
        return dict if kind is dict else _DictSubclass.of(tree, arrays), keys, children
    if isinstance(tree, Symbolic) or locate(tree):
        arrays.append(tree)
    elif isinstance(tree, tuple) and hasattr(kind, "_make"):
        return kind._make, None, tuple([flatten(each, arrays) for each in tree])
    elif isinstance(tree, np.generic) or _has_protocol(tree):
        arrays.append(as_array("an argument", tree))
    else:
        return None, tree, _tag(tree)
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
    if keys is None:
        return kind(values)
    items = {key: value for (key, _), value in zip(keys, values, strict=True)}
    return items if kind is dict else kind.build(items, arrays)


def other_leaves(structure: Any) -> Iterator[Any]:
    """Yield the leaves that are not arrays. A dict's keys and attributes are not leaves."""
    if structure is not _ARRAY:
        kind, leaf, children = structure
        yield from [leaf] if kind is None else (x for each in children for x in other_leaves(each))
