"""Loads the modules that register a user's back ends and ops."""

import importlib
import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from placeops.registry import (
    Backend,
    InvalidArgumentError,
    get_backend,
    list_devices,
    reason_of,
    register_backend,
    require,
)


def import_modules(names: Iterable[str]) -> None:
    """Imports modules, each given by its name or as the path of a .py file."""
    for name in names:
        path = Path(name).resolve() if name.endswith(".py") else None
        require(path is None or path.is_file(), f"cannot import {name}: there is no such file.")
        if path is not None and str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        try:
            module = importlib.import_module(name if path is None else path.stem)
        except Exception as error:
            raise InvalidArgumentError(f"cannot import {name}.\n{reason_of(error)}") from error
        require(
            path is None or Path(getattr(module, "__file__", None) or "").resolve() == path,
            f"cannot import {name}: another module is named {module.__name__}; rename the file.",
        )
        _register_backends(module)


def _register_backends(module: ModuleType) -> None:
    """A package's file leaves that to its entry point, which a plain import does not read."""
    kinds = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, Backend)]
    own = [x for x in kinds if x.__module__ == module.__name__ and hasattr(x, "name")]
    if (
        len(own) == 1
        and not inspect.isabstract(own[0])
        and not inspect.signature(own[0]).parameters
    ):
        known = [get_backend(name) for name in list_devices()]
        if not any(isinstance(x, own[0]) or x.name == own[0].name for x in known):
            register_backend(own[0]())
