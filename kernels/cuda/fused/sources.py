"""The .cu files as translation units, and their kernels' C signatures. Needs no CuPy."""

import functools
import re
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

from placeops.registry import (
    COMPLEX_DTYPES,
    FLOAT_DTYPES,
    DType,
    as_dtype,
    compute_dtype,
    real_dtype,
)

COMPILER_OPTIONS = ("--std=c++17",)
VECTOR_BYTES = 16
MATRIX_WIDTHS = (4, 8, 16, 32)

_ELEMENTS = {
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
_INCLUDE = re.compile(r'^#include "([\w.]+)"$', re.MULTILINE)
_KERNEL = re.compile(r"^KERNEL\((\w+)\)\s+(\w+)\(([^)]*)\)", re.MULTILINE)
_PARAMETER = re.compile(r"(?:const )?(\w+)(\*?)(?: __restrict__)? (\w+)")


class Parameter(NamedTuple):
    name: str
    dtype: DType | None
    """None for `void*`."""
    is_pointer: bool


class Signature(NamedTuple):
    max_threads: int
    parameters: tuple[Parameter, ...]


class Instance(NamedTuple):
    """A .cu file with its element type `T`, and `V`: the elements per load, or lanes per matrix."""

    file: str
    dtype: str
    width: int

    def source(self) -> str:
        """Headers are pasted in, so that CuPy's cache of binaries sees a change to one."""
        prelude = f"#define ELEMENT {_ELEMENTS[self.dtype]}\nconstexpr int V = {self.width};\n"
        # CuPy writes it out in the locale's encoding, which may lack the comments' mathematics.
        return (prelude + _expanded(self.file)).encode("ascii", "replace").decode()

    def signatures(self) -> dict[str, Signature]:
        element = as_dtype(self.dtype)
        types = {"T": element, "Real": real_dtype(compute_dtype(element)), "void": None}
        types |= {"double": as_dtype("f8"), "i64": as_dtype("i8"), "int": as_dtype("i4")}

        def parse(text: str) -> Parameter:
            match = _PARAMETER.fullmatch(" ".join(text.split()))
            if match is None or match[1] not in types:
                raise TypeError(f"{self.file}: cannot check the parameter {text.strip()!r}")
            return Parameter(match[3], types[match[1]], bool(match[2]))

        return {
            name: Signature(int(threads), tuple(map(parse, parameters.split(","))))
            for threads, name, parameters in _KERNEL.findall(self.source())
        }


@functools.cache
def _expanded(file: str) -> str:
    text = resources.files(__package__).joinpath(file).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: _expanded(match[1]), text)


def vector_widths(dtype: DType) -> tuple[int, ...]:
    """Elements per load, widest first. Four 16-bit elements still fit a 14x14 image."""
    widest = VECTOR_BYTES // dtype.itemsize
    return (widest, 4, 1) if widest > 4 else (widest, 1)


def all_instances() -> Iterator[Instance]:
    """Everything that the launch code can ask for."""
    names = sorted(each.name for each in resources.files(__package__).iterdir())
    for file in (name for name in names if name.endswith(".cu") and name != "eigvalsh.cu"):
        for dtype in FLOAT_DTYPES:
            yield from (Instance(file, dtype, width) for width in vector_widths(as_dtype(dtype)))
    for dtype in ("float32", "float64", *COMPLEX_DTYPES):
        yield from (Instance("eigvalsh.cu", dtype, width) for width in MATRIX_WIDTHS)
