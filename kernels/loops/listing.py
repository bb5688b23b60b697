"""The text of a kernel, and of all those that a Program would run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from placeops.program import Program, as_replayed, kernels_of
from placeops.registry import Place, Staged, require, synchronize

from .code import Code
from .dialects import Machine
from .ir import PRODUCT
from .product import Product
from .rows import Rows
from .template import Form

Written = TypeVar("Written", bound=Code)


def write_kernel(code: Written, form: Form, machine: Machine) -> Written:
    """Has the form's template write into a Code of the form's width."""
    (Product if form.loop.numbered([PRODUCT]) else Rows)(code, form, machine).write()
    return code


class Generated(Staged):
    """A kernel from the generator, for one op."""

    def __init__(
        self, op: str, stage: Callable[..., Any], sources: Callable[..., list[str]]
    ) -> None:
        super().__init__(functools.partial(stage, op))
        self.sources = functools.partial(sources, op)
        """The text of its launches, given a place and a call's inputs, outputs and attributes."""


def kernel_sources(program: Program, place: str | Place) -> list[str]:
    """The source of each generated kernel that runs a Program on a place, in order.

    Get the Program from a captured function's `program_on`, or from a model's `program`. Nothing
    is compiled. A hand-written kernel is left out, and a kernel that runs twice is listed once.
    """
    require(
        isinstance(program, Program),
        f"kernel_sources takes a Program, as from `program_on`; got {type(program).__name__}.",
    )
    synchronize(place)  # which opens it, since a launch plan depends on the device
    program, target = as_replayed(program, place)
    sources: list[str] = []
    for each, kernel in zip(program.instructions, kernels_of(program, target, bool), strict=True):
        if kernel and isinstance(function := kernel.load(), Generated):
            call = program.call_of(each)
            sources += function.sources(target, call.inputs, call.outputs, call.attrs)
    return list(dict.fromkeys(sources))
