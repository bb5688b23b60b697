"""Finds what a function may read from outside, since Python does not say what it did read.

This follows the names in its code: through globals, closures, attributes and containers, and on
through the functions that it finds there. None of the user's code is run for it.
"""

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from placeops.registry import Array
from placeops.registry.internal import Symbolic, locate

PLAIN = (int, float, complex, str, bytes, type(None), np.generic)
_LIBRARIES = frozenset({*sys.stdlib_module_names, "placeops", "numpy", "torch", "cupy", "jax"})
"""Their code and globals hold nothing of the user's, and change on their own."""
_IMPLICIT_NAMES = frozenset({"__call__", "__getattr__", "__getitem__", "__iter__", "__wrapped__"})
_LOOKUPS = frozenset({"getattr", "vars", "__dict__"})
"""Code that names one of these may read any attribute."""
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}
_MAX_ITEMS = 4096
"""Only the length of a longer list or dict is followed, since each call checks every reference."""


class Reference(NamedTuple):
    """A variable, attribute or item: how to read it again, and what it held."""

    read: Callable[[], Any]
    value: Any


class Reachable:
    """The references and the arrays that can be reached from some objects, at one moment."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.references: dict[tuple[int, Hashable], Reference] = {}
        """By the id of its holder, and its name or key. A container's length has the key `len`."""
        self.arrays: dict[int, Array] = {}
        self._names, count = set(_IMPLICIT_NAMES), 0
        while count < len(self._names):  # a function may name attributes of an object seen earlier
            count, seen, pending = len(self._names), {}, list(roots)
            while pending:
                if id(each := pending.pop()) not in seen:
                    seen[id(each)] = each
                    pending += self._children(each)

    def _follow(self, holder: Any, key: Hashable, read: Any, *arguments: Any) -> Iterator[Any]:
        read = functools.partial(read, *arguments)
        with contextlib.suppress(LookupError, AttributeError, ValueError):  # it is not bound
            self.references[id(holder), key] = reference = Reference(read, read())
            yield reference.value

    def _children(self, x: Any) -> Iterator[Any]:
        kind = type(x)
        if issubclass(kind, (*PLAIN, Symbolic)):
            return
        if kind in _PARTS:
            yield from (getattr(x, name) for name in _PARTS[kind])
        elif _is_array(x):
            self.arrays[id(x)] = x
        elif issubclass(kind, type):
            for base in x.__mro__:
                for name in () if _is_library(base.__module__) else self._names & vars(base).keys():
                    yield from self._follow(base, name, vars(base).get, name)
        else:
            yield from self._variables(x) if kind is types.FunctionType else self._items(x)
            yield from self._attributes(x)

    def _variables(self, function: types.FunctionType) -> Iterator[Any]:
        scope = function.__globals__
        if _is_library(scope.get("__name__")):
            return
        variables, attributes = _names_in(function.__code__)
        self._names |= attributes | (variables & _LOOKUPS)
        for name in variables & scope.keys():
            yield from self._follow(scope, name, scope.get, name)
        for cell in function.__closure__ or ():
            yield from self._follow(cell, None, getattr, cell, "cell_contents")
        yield from (function.__defaults__, function.__kwdefaults__)

    def _items(self, x: Any) -> Iterator[Any]:
        if issubclass(type(x), tuple):
            yield from tuple.__getitem__(x, slice(_MAX_ITEMS))
        elif issubclass(type(x), dict | list):
            base: Any = dict if issubclass(type(x), dict) else list
            yield from self._follow(x, len, base.__len__, x)
            if (count := base.__len__(x)) <= _MAX_ITEMS:
                for key in list(dict.keys(x)) if base is dict else range(count):
                    yield from self._follow(x, key, base.__getitem__, x, key)

    def _attributes(self, x: Any) -> Iterator[Any]:
        kind, names = type(x), self._names
        own: dict[str, Any] = {}
        with contextlib.suppress(AttributeError):
            own = object.__getattribute__(x, "__dict__")
        if issubclass(kind, types.ModuleType):
            names = set() if _is_library(own.get("__name__")) else names
        elif _package(kind.__module__) == "placeops":
            names = {"__wrapped__"}
        elif hasattr(kind, "__getattr__") or (
            not names.isdisjoint(_LOOKUPS)
            and (kind is types.SimpleNamespace or not _is_library(kind.__module__))
        ):
            names = names | own.keys()
        inherited = {
            name: vars(base)[name]
            for base in reversed(kind.__mro__)
            if not _is_library(base.__module__)
            for name in vars(base).keys() & names
        }
        # The instance may come to hide what it inherits, except from Python's own look-ups.
        for name in (own.keys() & names) | (inherited.keys() - _IMPLICIT_NAMES):
            if isinstance(slot := inherited.get(name), types.MemberDescriptorType):
                yield from self._follow(x, name, slot.__get__, x)
            else:
                yield from self._follow(own, name, dict.get, own, name)
        yield kind


def _is_array(x: Any) -> bool:
    protocols = ("__dlpack__", "__cuda_array_interface__")
    return not isinstance(x, type) and bool(
        any(inspect.getattr_static(x, name, None) for name in protocols) or locate(x)
    )


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and the attributes that some code loads, or that the functions within it do."""
    variables, attributes = set[str](), set[str]()
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.add(each.argval)
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(each.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            variables |= _names_in(inner)[0]
            attributes |= _names_in(inner)[1]
    return frozenset(variables), frozenset(attributes)
