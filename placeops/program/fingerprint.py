"""Compares two traces without holding their constants."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from placeops.registry.internal import cached_property

from .traced import Traced

FORM = frozenset({"calls", "result"})
"""The parts of a trace that are no constants."""


class Fingerprint:
    def __init__(self, traced: Traced, digests: Mapping[int, Hashable]) -> None:
        program = traced.program
        self._program = replace(program, constants={})
        self._metas = dict(zip(digests, program.metas_of((*digests,)), strict=True))
        # So a constant has one name in all signatures that call the same ops, and only in those.
        ops = hash(tuple(each.op.name for each in program.instructions))
        self._parts: dict[Hashable, Hashable] = {(ops, k): x for k, x in digests.items()}
        self._parts["result"] = repr(traced.result)  # in which NaN equals NaN

    @cached_property
    def _text(self) -> str:
        return str(self._program)

    def differences(self, other: "Fingerprint") -> set[Hashable]:
        """The names of the parts that differ."""
        if self._metas != other._metas or self._text != other._text:
            return {"calls"}
        return {name for name, each in self._parts.items() if each != other._parts[name]}
