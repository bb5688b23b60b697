"""What the results of `capture` and `value_and_grad` share with the functions that they wrap."""

import contextlib
import functools
import pkgutil
import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any


class FunctionWrapper(ABC):
    """A wrapper that has its function's name, binds as a method, and pickles without its traces."""

    def __init__(self, function: Callable[..., Any], *options: Any) -> None:
        """`options` are the subclass's other constructor arguments, which pickle passes back."""
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, options

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator it has taken the function's name, so pickle could not find the function.
        name: str = getattr(self, "__qualname__", "")
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return type(self), (self._function, *self._options)
