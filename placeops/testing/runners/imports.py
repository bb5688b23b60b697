"""Loads the modules that register a user's back ends and ops."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from placeops.registry import InvalidArgumentError, reason_of, require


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
