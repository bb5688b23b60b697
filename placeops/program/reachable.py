"""Finds what a function may read from outside, since Python does not say what it did read.

This follows the names in its code: through globals, closures, attributes and containers, and on
through the functions that it finds there. None of the user's code is run for it. Another installed
package's globals are left out, since they lead to thousands of functions.
"""

import contextlib
import contextvars
import functools
import gc
import inspect
import operator
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from placeops.registry import Array, ScopedValue
from placeops.registry.internal import Symbolic, locate

from .bytecode import LOOKUPS, names_in

Key: TypeAlias = tuple[int, Hashable]
"""The id of a holder, and a name or key in it. A container's keys, or its length, have `len`."""

PLAIN = (int, float, complex, str, bytes, type(None), np.generic)
_LIBRARIES = frozenset({*sys.stdlib_module_names, "placeops", "numpy", "torch", "cupy", "jax"})
"""Their code and globals hold nothing of the user's, and change on their own."""
_RECORDS, _CONTAINERS = frozenset({"argparse", "types"}), frozenset({"collections", "functools"})
"""The libraries whose objects hold the user's values: under the user's names, or their own."""
_STATE: dict[str, dict[str, Callable[[Any], Any]]] = {
    "Future": {"done": lambda x: x.done(), "result": lambda x: x._result},
    "ApplyResult": {"ready": lambda x: x.ready(), "get": lambda x: vars(x).get("_value")},
    "Event": {"is_set": lambda x: x.is_set()},
    "Synchronized": {"value": lambda x: x.get_obj().value},
    "_SimpleCData": {"value": lambda x: x.value},
}
"""How to read, without waiting, what the standard library's classes hand from thread to thread."""
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_INDIRECT = {"getattr", "open", "load", "load_file", "loadtxt", "fromfile", "environ", "getenv"}
"""Code that has one of these may read what no name leads to, such as a file."""
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.cached_property: ("func",),  # noqa: TID251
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
    """The user's own code assigns it, or does not name it but could find it by a loop."""


class Names:
    """Those in the code that was found. Kept from one search to the next, they spare it rounds."""

    def __init__(self) -> None:
        self.attributes = {"__wrapped__", "forward"}  # of all code; torch's calls the second
        self.read, self.called, self.assigned = set[str](), set[str](), set[str]()  # of the user's

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))


class Reachable:
    """The references and the arrays that can be reached from some objects, at one moment."""

    def __init__(
        self,
        roots: Sequence[Any],
        names: Names,
        skips: Callable[[Key, bool], bool] = lambda key, is_crowded: False,
    ) -> None:
        self.references: dict[Key, Reference] = {}
        self.arrays: dict[int, Array] = {}
        self.plain: list[Any] = []
        self.abridged: set[int] = set()
        """The ids of the objects through which the function may read what has no reference."""
        self.skipped: set[int] = set()
        """The ids of the holders in which `skips` left out a reference."""
        self.has_threads = threading.active_count() > 1
        self._skips, self._packages = skips, set(map(_package_of, roots))
        self.names, self._named_lists, count = names, set[int](), 0
        # A function may name attributes of an object that was seen earlier.
        while count < (count := len(names)):
            self._seen: dict[int, Any] = {}
            pending = list(roots)
            while pending:
                if id(each := pending.pop()) not in self._seen:
                    self._seen[id(each)] = each
                    pending += self._children(each)

    def _follow(
        self, holder: Any, key: Hashable, read: Any, *arguments: Any, is_method: bool = False
    ) -> Iterator[Any]:
        read, own = functools.partial(read, *arguments), self.names
        with contextlib.suppress(LookupError, AttributeError, ValueError):  # it is not bound
            value = read()
            is_named = key not in own.assigned and (
                key in own.read
                or (key in own.called and (is_method or callable(value)))
                # A list of numbers is named for their sake. A dict has unrelated items.
                or (id(holder) in self._named_lists and isinstance(value, PLAIN))
            )
            is_crowded = type(holder) in _SEQUENCES and len(holder) > _MAX_DATA_ITEMS
            if self._skips((id(holder), key), is_crowded and not is_named):
                self.skipped.add(id(holder))
                return
            if is_named and type(value) in _SEQUENCES:
                self._named_lists.add(id(value))
            self.references[id(holder), key] = Reference(read, value, not is_named)
            yield value

    def _children(self, x: Any) -> Iterator[Any]:
        kind = type(x)
        if issubclass(kind, Symbolic):
            return
        if issubclass(kind, PLAIN):
            self.plain.append(x)
        elif kind in _PARTS:
            yield from (getattr(x, name) for name in _PARTS[kind])
        elif issubclass(kind, weakref.ref):
            yield weakref.ref.__call__(x)
        elif kind is operator.attrgetter:
            self.names.attributes.add("attrgetter")
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError, AttributeError):
                yield x.__init__.__self__
        elif kind in _SEALED:
            yield from gc.get_referents(x)
        elif kind is contextvars.ContextVar:
            yield from self._follow(x, x.name, x.get, None)
        elif kind is ScopedValue:
            yield from self._follow(x, "value", x.get)
        elif issubclass(kind, type):  # unlike an instance's class, it may be called
            yield from (vars(base).get(name) for base in _own_classes(x) for name in _CONSTRUCTORS)
            yield from self._class_parts(x)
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
        names = names_in(code)
        self.names.attributes |= names["attribute"] | names["method"]
        self.names.attributes |= names["variable"] & LOOKUPS
        loaded, is_foreign = names["variable"] | names["attribute"], self._is_foreign(function)
        if is_foreign or _INDIRECT & (loaded | names["method"]):
            self.abridged.add(id(function))
        if not is_foreign:
            self.names.read.update(loaded, names["text"], code.co_freevars)
            self.names.called |= names["method"]
            if code.co_name not in _CONSTRUCTORS:
                self.names.assigned |= names["assigned"]
                self.names.assigned |= names["text"] if "setattr" in loaded else set()
            spelled = names["text"] if "globals" in names["variable"] else set()
            for name in (names["variable"] | spelled) & scope.keys():
                yield from self._follow(scope, name, scope.get, name)
            yield from map(sys.modules.get, names["module"])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield from self._follow(cell, name, getattr, cell, "cell_contents")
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
            if count <= _MAX_DATA_ITEMS or key in self.names.read or not is_data(item)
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
        if is_mapping and (id(x), len) not in self.references:  # a key that it names may yet come
            for word in [each for each in list(self.names.read) if not base.__contains__(x, each)]:
                yield from self._follow(x, word, base.__contains__, x, word)
        for key, _ in kept if base is not set else ():
            yield from self._follow(x, key, base.__getitem__, x, key)

    def _is_foreign(self, x: Any) -> bool:
        """Whether it is from an installed package, other than the captured function's own."""
        package = _package_of(x)
        file = getattr(sys.modules.get(package), "__file__", None)
        return "-packages" in str(file) and package not in self._packages | _LIBRARIES

    def _class_parts(self, kind: type) -> Iterator[Any]:
        names = self._class_attributes(kind)
        for base in _own_classes(kind):  # any of them may come to hide a later one's
            for name in names:
                if _is_special(name):
                    yield vars(base).get(name)
                else:
                    yield from self._follow(base, name, vars(base).get, name)

    def _class_attributes(self, kind: type) -> dict[str, Any]:
        """Those that some code names, and the special methods, which Python calls by itself."""
        names = self.names.attributes
        texts = () if names.isdisjoint(LOOKUPS) else self.names.read
        return {
            name: x
            for base in reversed(_own_classes(kind))
            for name, x in list(vars(base).items())
            if (callable(x) if _is_special(name) else name in names or name in texts)
            and name not in ("__repr__", "__str__", "__init_subclass__", *_CONSTRUCTORS)
        }

    def _attributes(self, x: Any) -> Iterator[Any]:
        kind, names, package = type(x), self.names.attributes, _package_of(type(x))
        if issubclass(kind, threading.local):  # each thread has a dict of its own
            here = functools.partial(threading.local.__getattribute__, x, "__dict__")
            yield from self._follow(x, len, lambda: tuple(here()))
            for name in names & here().keys():
                yield from self._follow(x, name, lambda name: here()[name], name)
        for base in kind.__mro__:
            for name, read in _STATE.get(base.__name__, {}).items():
                if name in names and _package_of(base) in sys.stdlib_module_names:
                    yield from self._follow(x, name, read, x, is_method=name != "value")
        own: dict[str, Any] = {}
        with contextlib.suppress(AttributeError):
            own = object.__getattribute__(x, "__dict__")
        looks_up = not names.isdisjoint(LOOKUPS)
        if issubclass(kind, types.ModuleType):
            is_library = _package(own.get("__name__")) in _LIBRARIES
            names = set() if is_library else names | self.names.read if looks_up else names
        elif package == "placeops":
            names = {"__wrapped__"}
        elif (
            hasattr(kind, "__getattr__")
            or any(_package_of(base) in _CONTAINERS for base in kind.__mro__)
            or self._is_foreign(kind)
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
        if ~id(kind) not in self._seen:  # apart from the class as a value
            self._seen[~id(kind)] = kind
            yield from self._class_parts(kind)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _package_of(base) not in _LIBRARIES]


def is_data(x: Any) -> bool:
    return all(isinstance(each, PLAIN) for each in (x if type(x) in (tuple, list) else [x]))


def _is_array(x: Any) -> bool:
    protocols = ("__dlpack__", "__cuda_array_interface__")
    return any(inspect.getattr_static(x, name, None) for name in protocols) or bool(locate(x))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _package_of(x: Any) -> str:
    """That of a function, a class or an instance's class."""
    while isinstance(x, functools.partial):
        x = x.func
    has_module = isinstance(x, type | types.FunctionType | types.MethodType)
    return _package(x.__module__ if has_module else inspect.getattr_static(x, "__module__", None))
