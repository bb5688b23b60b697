"""Loads the modules that register a user's back ends and ops."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from placeops.registry import InvalidArgumentError, reason_of


def import_modules(names: Iterable[str]) -> None:
    """Each is a module's name, or the path of a .py file."""
    for name in names:
        module = name
        if name.endswith(".py"):
            path = Path(name).resolve()
            module = path.stem
            if str(path.parent) not in sys.path:
                sys.path.insert(0, str(path.parent))
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InvalidArgumentError(f"cannot import {name}.\n{reason_of(error)}") from error
