"""Finds what a function may read from outside, since Python does not say what it did read.

This follows the names in its code: through globals, closures, attributes and containers, and on
through the functions that it finds there. None of the user's code is run for it.
"""

import contextlib
import contextvars
import dis
import functools
import gc
import inspect
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.registry import Array
from placeops.registry.internal import Symbolic, locate

Key: TypeAlias = tuple[int, Hashable]
"""The id of a holder, and a name or key in it. A container's keys, or its length, have `len`."""

PLAIN = (int, float, complex, str, bytes, type(None), np.generic)
_LIBRARIES = frozenset({*sys.stdlib_module_names, "placeops", "numpy", "torch", "cupy", "jax"})
"""Their code and globals hold nothing of the user's, and change on their own."""
_RECORDS = frozenset({"argparse", "collections", "types"})
"""The libraries whose objects are there to hold the user's values."""
_LOOKUPS = frozenset({"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "MATCH_CLASS"})
"""Code that has one of these may read any attribute."""
_INDIRECT = {"getattr", "open", "load", "load_file", "loadtxt", "fromfile", "environ", "getenv"}
"""Code that has one of these may read what no name leads to, such as a file."""
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}
_SEALED = frozenset(map(type, [{}.keys(), {}.values(), {}.items(), functools.cache(len)]))
"""Only the garbage collector sees the dict that one of these holds."""
_MAPPINGS, _SEQUENCES = (OrderedDict, dict, types.MappingProxyType), (list, deque)
_MAX_ITEMS, _MAX_DATA_ITEMS = 4096, 64
"""Each call checks every reference. So the items of a longer container are left out, and past the
second limit those that are plain data, as in a vocabulary."""


class Reference(NamedTuple):
    """A variable, attribute or item: how to read it again, and what it held."""

    read: Callable[[], Any]
    value: Any
    is_guess: bool
    """It is not named in the user's own code, but lies where a loop or a look-up could find it."""


class Reachable:
    """The references and the arrays that can be reached from some objects, at one moment."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.references: dict[Key, Reference] = {}
        self.arrays: dict[int, Array] = {}
        self.abridged: set[int] = set()
        """The ids of the objects through which the function may read what has no reference."""
        self.assigned: set[str] = set()
        """The names and keys that the code may assign to, outside constructors."""
        self._attribute_names = {"__wrapped__", "forward"}  # torch's code calls the second
        self._own_words, self._named, count = set[str](), set[int](), 0
        # A function may name attributes of an object that was seen earlier.
        while count < (count := len(self._attribute_names) + len(self._own_words)):
            seen, pending = {}, list(roots)
            while pending:
                if id(each := pending.pop()) not in seen:
                    seen[id(each)] = each
                    pending += self._children(each)

    def _follow(self, holder: Any, key: Hashable, read: Any, *arguments: Any) -> Iterator[Any]:
        read = functools.partial(read, *arguments)
        with contextlib.suppress(LookupError, AttributeError, ValueError):  # it is not bound
            value = read()
            # A list of numbers is named for their sake. A dict has unrelated items.
            is_in_named_list = id(holder) in self._named and isinstance(value, PLAIN)
            is_named = key in self._own_words or is_in_named_list
            if is_named and type(value) in _SEQUENCES:
                self._named.add(id(value))
            self.references[id(holder), key] = Reference(read, value, not is_named)
            yield value

    def _children(self, x: Any) -> Iterator[Any]:
        kind = type(x)
        if issubclass(kind, (*PLAIN, Symbolic)):
            return
        if kind in _PARTS:
            yield from (getattr(x, name) for name in _PARTS[kind])
        elif kind is weakref.ref:
            yield x()
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError, AttributeError):
                yield x.__init__.__self__
        elif kind in _SEALED:
            yield from gc.get_referents(x)
        elif kind is contextvars.ContextVar:
            yield from self._follow(x, x.name, x.get, None)
        elif issubclass(kind, type):
            names = self._class_attributes(x)
            for base in _own_classes(x):  # any of them may come to hide a later one's
                for name in names:
                    if _is_special(name):
                        yield vars(base).get(name)
                    else:
                        yield from self._follow(base, name, vars(base).get, name)
        elif _is_array(x):
            self.arrays[id(x)] = x
            if kind is np.ndarray and x.dtype.hasobject:
                self.abridged.add(id(x))
        else:
            yield from self._variables(x) if kind is types.FunctionType else self._items(x)
            yield from self._attributes(x)

    def _variables(self, function: types.FunctionType) -> Iterator[Any]:
        scope, code = function.__globals__, function.__code__
        if _package(scope.get("__name__")) in _LIBRARIES:
            yield vars(function).get("registry")  # that of a `singledispatch`
            return
        names = _names_in(code)
        self.assigned |= set() if code.co_name.endswith("init__") else names["assigned"]
        self._attribute_names |= names["attribute"] | (names["variable"] & _LOOKUPS)
        if "-packages" not in code.co_filename:  # an installed package, such as a progress bar
            loaded = names["variable"] | names["attribute"]
            self._own_words.update(loaded, names["text"], code.co_freevars)
            if loaded & _INDIRECT:
                self.abridged.add(id(function))
        spelled = names["text"] if "globals" in names["variable"] else set()
        for name in (names["variable"] | spelled) & scope.keys():
            yield from self._follow(scope, name, scope.get, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from self._follow(cell, name, getattr, cell, "cell_contents")
        yield from map(sys.modules.get, names["module"])
        yield from (function.__defaults__, function.__kwdefaults__)

    def _items(self, x: Any) -> Iterator[Any]:
        kinds = (*_MAPPINGS, *_SEQUENCES, tuple, set)
        base: Any = next((each for each in kinds if issubclass(type(x), each)), None)
        if base is None:
            return
        count, is_mapping = base.__len__(x), base in _MAPPINGS
        items = base.items(x) if is_mapping else enumerate(base.__iter__(x))
        kept = [
            (key, item)
            for key, item in (list(items) if count <= _MAX_ITEMS else ())
            if count <= _MAX_DATA_ITEMS or key in self._own_words or not _is_data(item)
        ]
        if len(kept) < count and (base is not tuple or count > _MAX_ITEMS):
            self.abridged.add(id(x))
        if base is tuple:
            yield from (item for _, item in kept)
            return
        if len(kept) == count and base not in _SEQUENCES:  # a loop sees the order of the keys
            yield from self._follow(x, len, tuple, base.keys(x) if is_mapping else x)
        else:
            yield from self._follow(x, len, base.__len__, x)
        for key, _ in kept if base is not set else ():
            yield from self._follow(x, key, base.__getitem__, x, key)

    def _class_attributes(self, kind: type) -> dict[str, Any]:
        """Those that some code names, and the special methods, which Python calls by itself."""
        names = self._attribute_names
        names = names if names.isdisjoint(_LOOKUPS) else names | self._own_words
        return {
            name: x
            for base in reversed(_own_classes(kind))
            for name, x in list(vars(base).items())
            if (inspect.isfunction(x) if _is_special(name) else name in names)
            and name not in ("__repr__", "__str__")
        }

    def _attributes(self, x: Any) -> Iterator[Any]:
        kind, names, package = type(x), self._attribute_names, _package(type(x).__module__)
        if issubclass(kind, threading.local):  # each thread has a dict of its own
            here = functools.partial(threading.local.__getattribute__, x, "__dict__")
            yield from self._follow(x, len, lambda: tuple(here()))
            for name in names & here().keys():
                yield from self._follow(x, name, lambda name: here()[name], name)
        own: dict[str, Any] = {}
        with contextlib.suppress(AttributeError):
            own = object.__getattribute__(x, "__dict__")
        looks_up = not names.isdisjoint(_LOOKUPS)
        if issubclass(kind, types.ModuleType):
            is_library = _package(own.get("__name__")) in _LIBRARIES
            names = set() if is_library else names | self._own_words if looks_up else names
        elif package == "placeops":
            names = {"__wrapped__"}
        elif (
            hasattr(kind, "__getattr__")
            or package == "collections"
            or (looks_up and (package in _RECORDS or package not in _LIBRARIES))
        ):
            names = {*names, *own}
            yield from self._follow(own, len, len, own)
        inherited = {k: y for k, y in self._class_attributes(kind).items() if not _is_special(k)}
        for name in (own.keys() & names) | inherited.keys():  # the instance may come to hide those
            if isinstance(slot := inherited.get(name), types.MemberDescriptorType):
                yield from self._follow(x, name, slot.__get__, x)
            else:
                yield from self._follow(own, name, dict.get, own, name)
        yield kind


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _package(base.__module__) not in _LIBRARIES]


def _is_data(x: Any) -> bool:
    return all(isinstance(each, PLAIN) for each in (x if type(x) in (tuple, list) else [x]))


def _is_array(x: Any) -> bool:
    protocols = ("__dlpack__", "__cuda_array_interface__")
    return any(inspect.getattr_static(x, name, None) for name in protocols) or bool(locate(x))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


_KINDS = {
    **dict.fromkeys(["LOAD_GLOBAL", "LOAD_NAME"], "variable"),
    **dict.fromkeys(["LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"], "attribute"),
    **dict.fromkeys(["STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"], "assigned"),
    "IMPORT_NAME": "module",
    "LOAD_CONST": "text",
}


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> dict[str, set[str]]:
    """The names of each kind that some code uses, or that the functions within it do."""
    names = {kind: set[str]() for kind in _KINDS.values()}
    for each in (instructions := list(dis.get_instructions(code))):
        if each.opname in _KINDS and isinstance(each.argval, str):
            names[_KINDS[each.opname]].add(each.argval)
        elif each.opname in _LOOKUPS:
            names["attribute"].add(each.opname)
        elif isinstance(each.argval, types.CodeType):
            for kind, inner in _names_in(each.argval).items():
                names[kind] |= inner
    if "setattr" in names["variable"] or any(x.opname == "STORE_SUBSCR" for x in instructions):
        names["assigned"] |= names["text"]
    return names
