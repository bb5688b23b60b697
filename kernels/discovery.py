"""Finds built-in kernels by the names of their files, so that a new op is listed nowhere."""

import importlib.util
import pkgutil
from collections.abc import Iterator

from placeops.opdefs import FAMILIES
from placeops.registry import OpDef, get_op


def kernels_in(package: str) -> Iterator[tuple[OpDef, str]]:
    """Each op that has a module in a package, with its kernel as "module:function".

    `softmax.py` holds `softmax` and `softmax_grad`. No kernel's module is imported.
    """
    spec = importlib.util.find_spec(package)
    assert spec is not None
    for module in pkgutil.iter_modules(spec.submodule_search_locations):
        if module.name in FAMILIES:
            gradient = get_op(f"placeops::{module.name}").gradient
            suffixes = ("", "_grad") if gradient and not gradient.rule else ("",)
            for name in (module.name + suffix for suffix in suffixes):
                yield get_op(f"placeops::{name}"), f"{package}.{module.name}:{name}"
