"""The built-in ops. Importing this package registers them; only `casekit` is public.

Each file in a family's folder defines the op that it is named for.
"""

import importlib
import pkgutil
from pathlib import Path

from .composed import COMPOSED
from .primitives import PRIMITIVES

__all__ = ["COMPOSED", "FAMILIES", "KERNEL_OPS", "PRIMITIVES"]

FAMILIES = ("activations", "images", "indexing", "linalg", "norms", "quantized")
_FAMILY_OF = {
    module.name: family
    for family in FAMILIES
    for module in pkgutil.iter_modules([str(Path(__file__).with_name(family))])
}
KERNEL_OPS = tuple(sorted(_FAMILY_OF))
"""The ops with kernels of their own, apart from primitives. Each stands for its gradient too."""

for _name in KERNEL_OPS:
    importlib.import_module(f"{__name__}.{_FAMILY_OF[_name]}.{_name}")
