"""All that is public, one name or flag to a line. `python -m tests.public_api` records it."""

import argparse
import dataclasses
import functools
import importlib
import inspect
from pathlib import Path

import placeops
from placeops.cli import build_parser
from placeops.kernels.npu_sim.memory import MemoryInfo
from placeops.program.capture import Captured
from placeops.registry import REQUIRED
from placeops.testing.calls import Recording
from placeops.testing.live import Shadow
from placeops.testing.pytest_params import PytestCase

RECORD = Path(__file__).with_suffix(".txt")
MODULES = (
    "",
    ".registry",
    ".program",
    ".opdefs.casekit",
    ".testing",
    ".tracing",
    ".loops",
    ".npu",
    ".interop.dask",
)
TORCH = ".interop.torch"
INTERNAL = {
    "Context": ["("],
    "DeviceArray": ["(", ".backend"],
    "Kernel": ["(", ".function", ".load"],
    "Model": ["(", ".checked", ".size_names"],
    "NpuTensor": ["(", ".block", ".device", ".meta"],
    "OpDef": [
        "(",
        ".key_position",
        ".keywords",
        ".generic",
        ".members",
        ".lengths",
        ".grouped",
        ".spread",
        ".shape_only",
    ],
    "Program": ["(", ".call_of"],
    "Tensor": ["(", ".recorder", ".value"],
    "Captured": ["("],
    "PytestCase": ["(", ".job", ".others", ".runner"],
    "Recording": ["(", ".on_"],
    "Report": [".grid"],
    "Result": [".job", ".ran"],
    "Sample": ["(", ".canonical", ".oracle", ".widened", ".without"],
    "Shadow": ["(", ".on_", ".raised_in"],
    "Stream": ["("],
    "Trace": ["(", ".on_"],
}
"""Constructors and members that only placeops itself may use."""
_UNNAMED = ("object", "_Layer", "Observer", "Slot", "Symbolic")
RETURNED = (Captured, Recording, MemoryInfo, PytestCase, Shadow)
"""Classes with no public name, whose objects users get."""


class _Text(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, which print differently in each version of Python and NumPy."""
    found = inspect.signature(function)
    parameters = [
        each.replace(
            annotation=each.empty,
            default=_Text("REQUIRED") if each.default is REQUIRED else plain(each.default),
        )
        for each in found.parameters.values()
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def plain(default):
    simple = default is inspect.Parameter.empty or " at 0x" not in repr(default)
    return default if simple else _Text("...")


def members(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("placeops")]
    bases = ", ".join(base.__name__ for base in cls.__bases__ if base.__name__ not in _UNNAMED)
    yield f"{name}: class({bases})"
    if issubclass(cls, tuple) or any("__init__" in vars(base) for base in own):
        yield name + signature(cls)
    fields = (
        [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    names = {each for base in own for each in (*vars(base), *getattr(base, "__annotations__", ()))}
    for member in sorted({*names, *fields}):
        if not member.startswith("_"):
            value = getattr(cls, member, None)
            is_method = inspect.isroutine(value) and not isinstance(
                value,
                functools.cached_property,  # noqa: TID251
            )
            is_method = is_method and member not in fields
            yield f"{name}.{member}" + (signature(value) if is_method else "")


def names(suffixes):
    described = {}
    for suffix in suffixes:
        module = importlib.import_module(f"placeops{suffix}")
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            if not (inspect.isclass(value) or inspect.isfunction(value)):
                yield name
            elif not value.__module__.startswith("placeops") or value.__name__ != short:
                yield name  # a type alias
            elif described.setdefault(value, name) != name:
                yield f"{name} = {described[value]}"
            elif inspect.isclass(value):
                yield from members(name, value)
            else:
                yield name + signature(value)


def flags(parser, command="placeops"):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield f"$ {command} {name}"
                yield from flags(subparser, f"{command} {name}")
        elif action.dest != "help":
            spelling = " ".join(action.option_strings) or action.dest.upper()
            default = "required" if action.required else f"default={action.default!r}"
            yield f"$ {command} {spelling} nargs={action.nargs} {default}"


def ops():
    def spelled(slot):
        return (
            "|".join([slot.name, *slot.aliases])
            + "?" * getattr(slot, "optional", False)
            + "*" * getattr(slot, "variadic", False)
        )

    for op in map(placeops.get_op, placeops.list_ops()):
        if op.builtin:
            attrs = (
                spelled(a) + ("" if a.default is REQUIRED else f"={a.default!r}") for a in op.attrs
            )
            parameters = ", ".join([*map(spelled, op.inputs), *attrs])
            yield f"op {spelled(op)}({parameters}) -> {', '.join(map(spelled, op.outputs))}"


def without_torch():
    hidden = [f".{cls}{member}" for cls, members in INTERNAL.items() for member in members]
    returned = (line for cls in RETURNED for line in members(f"returned.{cls.__name__}", cls))
    shown = (line for line in (*names(MODULES), *returned) if not any(x in line for x in hidden))
    return [*shown, *flags(build_parser()), *ops()]


def recorded(*, torch):
    lines = RECORD.read_text("utf-8").splitlines()
    return [line for line in lines if line.startswith(f"placeops{TORCH}.") == torch]


if __name__ == "__main__":
    RECORD.write_text("\n".join([*without_torch(), *names([TORCH]), ""]), "utf-8")
