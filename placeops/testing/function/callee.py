"""Calls what people have as a kernel or a reference: a function, a torch module or a C function."""

import contextlib
import ctypes
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from placeops.libraries import Named, library_of

C_SCALAR: Any = ctypes.c_int.__base__
_C_FUNCTION: Any = ctypes.CFUNCTYPE(None).__base__


def leaves(name: str, tree: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | tuple | list):
        for key, each in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(f"{name}[{key!r}]", each)
    else:
        yield name, tree


def replaced(name: str, tree: Any, values: Named) -> Any:
    """The tree with these leaves in place of its own."""
    if name in values or not any(leaf in values for leaf, _ in leaves(name, tree)):
        return values.get(name, tree)
    if isinstance(tree, Mapping):
        return {key: replaced(f"{name}[{key!r}]", each, values) for key, each in tree.items()}
    items = [replaced(f"{name}[{key}]", each, values) for key, each in enumerate(tree)]
    return getattr(type(tree), "_make", type(tree))(items)


class Callee:
    def __init__(self, target: Callable[..., Any]) -> None:
        self.target = target
        self.is_module = isinstance(target, getattr(sys.modules.get("torch.nn"), "Module", ()))
        self.is_c = isinstance(target, _C_FUNCTION)
        self.takes: Sequence[str] = ()
        """The example's arguments that it gets."""
        self.state: dict[str, str] = {}
        """For each of a module's tensors that it gets: its own name for that."""
        self.parameters: list[inspect.Parameter] | None = None
        """Its named parameters, if it has a signature."""
        with contextlib.suppress(TypeError, ValueError):
            signature = inspect.signature(getattr(target, "forward") if self.is_module else target)  # noqa: B009
            every = signature.parameters.values()
            named = [x for x in every if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
            self.parameters = named if named or not every else None

    @property
    def name(self) -> str:
        inner = getattr(self.target, "func", self.target)
        return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")

    @property
    def required(self) -> list[str]:
        return [each.name for each in self.parameters or () if each.default is each.empty]

    def positional_names(self, count: int) -> list[str] | None:
        names = [each.name for each in self.parameters or () if each.kind < each.VAR_POSITIONAL]
        return names[:count] if len(names) >= count else None

    def unset(self, *, by_keyword: bool) -> set[str]:
        """Its numbers and flags that the example leaves at their defaults."""
        rest = list(self.parameters or ())[0 if by_keyword else len(self.takes) :]
        return {x.name for x in rest if isinstance(x.default, int | float)} - set(self.takes)

    def tensors(self) -> dict[str, Any]:
        """A module's parameters and buffers."""
        module: Any = self.target
        return dict([*module.named_parameters(), *module.named_buffers()] if self.is_module else ())

    def take_state(self, tensors: Mapping[str, Any], names: Mapping[str, str]) -> None:
        """Finds where it takes a module's tensors: by name, by value, or else in order.

        It takes all or none. `names` has the input's name for each tensor.
        """
        own: dict[str, Any] = self.tensors() or dict.fromkeys(self.required[len(self.takes) :])

        def fits(x: str, y: str) -> bool:
            a, b = tensors[x], own[y]
            if b is None or (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
                return b is None
            return bool(a.ndim != 2 or b.equal(a) or not b.equal(a.T))  # or it is stored transposed

        rules: list[Callable[[str, str], Any]] = [
            lambda x, y: y in (x, x.replace(".", "_")),
            lambda x, y: own[y] is not None and own[y].equal(tensors[x]),
            lambda x, y: True,
        ]
        pairs: dict[str, str] = {}
        for rule, x, y in itertools.product(rules, tensors, own):
            if x not in pairs and y not in pairs.values() and fits(x, y) and rule(x, y):
                pairs[x] = y
        if len(pairs) == len(tensors) == len(own):
            self.state = {names[x]: y for x, y in pairs.items()}

    def __call__(self, arguments: Mapping[str, Any], given: Named, *, by_keyword: bool) -> Any:
        taken = {name: arguments[name] for name in self.takes}
        args, keywords = ((), taken) if by_keyword else (tuple(taken.values()), {})
        state = {own: given[name] for name, own in self.state.items()}
        if self.is_module and state:
            return sys.modules["torch"].func.functional_call(self.target, state, args, keywords)
        if self.is_c:
            kinds = [*(getattr(self.target, "argtypes", None) or ()), *[None] * len(args)]
            args = tuple(map(_for_c, args, kinds))
        return self.target(*args, **keywords, **state)


def _for_c(value: Any, kind: Any) -> Any:
    """An array as the pointer that a C function declares. NumPy's `ndpointer` converts its own."""
    library = library_of(value)
    if library is None or (library.name == "numpy" and hasattr(kind, "_dtype_")):
        return value
    pointer = ctypes.c_void_p(library.address_of(value))
    return pointer if kind is None else ctypes.cast(pointer, kind)
