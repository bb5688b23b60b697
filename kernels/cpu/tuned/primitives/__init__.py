"""The tuned primitives, for floats. Importing this file alone does not import Numba."""

_MODULES = {
    "strided": ("transpose", "slice"),
    "rows": ("concat", "gather"),
}
KERNELS = {op: f"{__name__}.{module}:{op}" for module, ops in _MODULES.items() for op in ops}
