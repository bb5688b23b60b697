"""The built-in ops. Importing this package registers them; only `casekit` is public.

Each file defines the op that it is named for. The `*kit` files hold what several of them share.
"""

import importlib
import pkgutil

from .composed import COMPOSED
from .primitives import PRIMITIVES

FAMILIES = tuple(
    each.name
    for each in pkgutil.iter_modules(__path__)
    if not (each.ispkg or each.name.endswith("kit"))
)
"""The ops with kernels of their own, apart from primitives. Each stands for its gradient too."""

__all__ = ["COMPOSED", "FAMILIES", "PRIMITIVES"]

for _name in FAMILIES:
    importlib.import_module(f"{__name__}.{_name}")
