"""The .cu files as translation units, and the layout of their kernels' arguments. Needs no CuPy."""

import ctypes
import functools
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from placeops.kernels.loops.code import magic
from placeops.registry import DTYPES, DType, as_dtype, compute_dtype

_ROOT = Path(__file__).parent
_WORDS = {"uint16": "unsigned short", "uint32": "unsigned", "uint64": "u64"}
"""No op takes these, but kernels move bits and count in them."""
_ELEMENTS = {name: each.c for name, each in DTYPES.items()} | _WORDS
_BUILT_IN = {name: dtype for dtype, name in _ELEMENTS.items() if name.islower()} | {"i64": "int64"}

_INCLUDE = re.compile(r'^#include "([\w.]+)"$', re.MULTILINE)
_KERNEL = re.compile(r"^KERNEL\((\w+), (\w+), (\w+), \w+\)", re.MULTILINE)
_STRUCT = re.compile(r"^struct (\w+)(?: : (\w+))? \{$(.*?)^\};", re.MULTILINE | re.DOTALL)
_FIELDS = re.compile(r"^  (const )?(?!using )(\w+)(\*?) ([\w\[\], ]+);", re.MULTILINE)
_ALIAS = re.compile(r"^(?:using|#define) (\w+)(?: =)? (\w+);?$", re.MULTILINE)
_CONSTANT = re.compile(r"constexpr int (\w+) = (\d+);")


class Pointer(NamedTuple):
    name: str
    """The field as C writes it: `x`, or `inputs[3]` for an element of an array."""
    dtype: DType | None
    """It is None for `void*`."""
    is_written: bool


class Arguments(NamedTuple):
    """The struct that a kernel takes: pointers, which each call fills in, and then the rest."""

    name: str
    pointers: tuple[Pointer, ...]
    layout: Any
    """The whole struct, as a ctypes class."""

    def packed(self, scalars: Mapping[str, Any]) -> bytes:
        """Returns the bytes after the pointers. Nested structs are dicts, and arrays are lists."""
        names = (each.name.partition("[") for each in self.pointers)
        nulls = {name: () if bracket else 0 for name, bracket, _ in names}
        whole = _filled(self.layout, {**scalars, **nulls}, self.name)
        return bytes(whole)[len(self.pointers) * ctypes.sizeof(ctypes.c_void_p) :]


class Signature(NamedTuple):
    arguments: Arguments
    max_threads: int


@dataclass(frozen=True)
class Source:
    """A .cu file with its compile-time parameters. None of them may depend on a tensor's size."""

    file: str
    parameters: tuple[tuple[str, DType | int | str], ...]
    generated: str = field(default="", repr=False)
    """The text of one that is not a file, whose `file` is then only a label."""

    @classmethod
    def of(cls, file: str, /, **parameters: DType | int | str) -> "Source":
        """A dtype becomes a type, an integer a constant, and a string a macro."""
        return cls(file, tuple(parameters.items()))

    def __str__(self) -> str:
        return f"{self.file}<{', '.join(f'{name}={value}' for name, value in self.parameters)}>"

    def kernels(self) -> dict[str, Signature]:
        return _signatures(self)

    def text(self) -> str:
        """Returns all that the compiler reads, ending in checks of the arguments' layout."""
        checks = []
        for name, _, layout in dict.fromkeys(each.arguments for each in self.kernels().values()):
            checks.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(layout)});")
            for member, kind in layout._fields_:
                size = ctypes.sizeof(kind)
                checks.append(f"static_assert(sizeof({name}::{member}) == {size});")
        return "\n".join([_code(self), *checks, ""])


def _code(source: Source) -> str:
    lines = [_expanded(_ROOT / "include" / "types.cuh", set())]
    for name, value in source.parameters:
        if isinstance(value, np.dtype):
            lines.append(f"using {name} = {_ELEMENTS[value.name]};")
            lines += ["using AccT = acc_type<T>;"] if name == "T" else []
        elif isinstance(value, str):
            lines.append(f"#define {name} {value}")
        else:
            lines.append(f"[[maybe_unused]] constexpr int {name} = {int(value)};")
    return "\n".join([*lines, _expanded(_ROOT / source.file, set(), source.generated)])


def _expanded(path: Path, seen: set[Path], text: str = "") -> str:
    """Pastes each header into a file once, so that a change to one changes the cache's key."""
    if path in seen:
        return ""
    seen.add(path)

    def header(match: re.Match[str]) -> str:
        beside = path.with_name(match[1])
        return _expanded(beside if beside.exists() else _ROOT / "include" / match[1], seen)

    return _INCLUDE.sub(header, text or path.read_text(encoding="utf-8"))


@functools.cache
def _signatures(source: Source) -> dict[str, Signature]:
    code = _code(source)
    bodies: dict[str, str] = {}
    for name, base, body in _STRUCT.findall(code):
        bodies[name] = bodies.get(base, "") + body
    aliases = dict(_ALIAS.findall(code))
    constants = dict(_CONSTANT.findall(code))
    dtypes = {name: as_dtype(dtype) for name, dtype in _BUILT_IN.items()}
    dtypes |= {name: value for name, value in source.parameters if isinstance(value, np.dtype)}
    if "T" in dtypes:
        dtypes["AccT"] = compute_dtype(dtypes["T"])

    def number(text: str) -> int:
        return int(constants.get(text, text))

    @functools.cache
    def struct(name: str) -> Arguments:
        fields: list[tuple[str, Any]] = []
        pointers: list[Pointer] = []
        for const, kind, star, declarators in _FIELDS.findall(bodies[name]):
            for declarator in declarators.split(", "):
                field, *sizes = re.findall(r"\w+", declarator)
                layout: Any = ctypes.c_void_p
                if star:
                    ahead = sum(ctypes.sizeof(each) for _, each in fields)
                    if ahead != len(pointers) * ctypes.sizeof(layout) or declarators != declarator:
                        raise TypeError(f"{name} must declare its pointers first, one to a line.")
                    dtype = None if kind == "void" else dtypes[kind]
                    each_of = [f"{field}[{n}]" for size in sizes for n in range(number(size))]
                    pointers += [Pointer(each, dtype, not const) for each in each_of or [field]]
                elif kind in dtypes:
                    layout = np.ctypeslib.as_ctypes_type(dtypes[kind])
                else:
                    layout = struct(aliases.get(kind, kind)).layout
                for size in reversed(sizes):
                    layout *= number(size)
                fields.append((field, layout))
        layout = type(name, (ctypes.Structure,), {"_fields_": fields})
        return Arguments(name, tuple(pointers), layout)

    return {
        name: Signature(struct(arguments), number(threads))
        for name, arguments, threads in _KERNEL.findall(code)
    }


def divisor(value: int) -> dict[str, int]:
    """Returns a Divisor's fields."""
    _, multiplier, shift = magic(value)
    return {"value": value, "multiplier": multiplier % 2**64, "shift": shift}


def _filled(layout: Any, value: Any, path: str) -> Any:
    """Builds a ctypes value. ctypes alone would let a field be left out, or an integer wrap."""
    if issubclass(layout, ctypes.Structure):
        value = divisor(operator.index(value)) if layout.__name__ == "Divisor" else value
        kinds = {name: kind for name, kind, *_ in layout._fields_}
        if set(value) != set(kinds):
            raise TypeError(f"{path} has the fields {list(kinds)}, got {list(value)}")
        return layout(*(_filled(kind, value[name], name) for name, kind in kinds.items()))
    if issubclass(layout, ctypes.Array):  # the rest is zeros
        if len(value) > layout._length_:
            raise TypeError(f"{path} holds {layout._length_} values, got {len(value)}")
        return layout(*(_filled(layout._type_, each, path) for each in value))
    if layout in (ctypes.c_float, ctypes.c_double):
        return layout(value)
    if not hasattr(value, "__index__") or (layout(value).value or 0) != value:
        raise TypeError(f"{path} must be {np.dtype(layout)}, got {value!r}")
    return layout(value)
