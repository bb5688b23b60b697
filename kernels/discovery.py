"""Finds built-in kernels by the names of their files, so that a new op is listed nowhere."""

import importlib.util
import os
import pkgutil
from collections.abc import Iterator

from placeops.opdefs import FAMILIES, KERNEL_OPS
from placeops.registry import OpDef, get_op


def _modules(package: str, folders: list[str]) -> Iterator[str]:
    for module in pkgutil.iter_modules(folders):
        path = f"{package}.{module.name}"
        if module.name in FAMILIES:
            yield from _modules(path, [os.path.join(each, module.name) for each in folders])
        else:
            yield path


def kernels_in(package: str) -> Iterator[tuple[OpDef, str]]:
    """Each op that has a module in a package or its families, with its kernel as "module:function".

    `softmax.py` holds `softmax` and `softmax_grad`. A gradient that has a rule needs no kernel, and
    may have one in a module of its own, as `pool2d_grad.py`. No kernel's module is imported.
    """
    spec = importlib.util.find_spec(package)
    assert spec is not None
    for module in _modules(package, list(spec.submodule_search_locations or ())):
        name = module.rpartition(".")[2]
        if name.removesuffix("_grad") in KERNEL_OPS:
            op = get_op(f"placeops::{name}")
            yield op, f"{module}:{name}"
            if op.gradient and not op.gradient.rule:
                yield get_op(f"placeops::{name}_grad"), f"{module}:{name}_grad"
