"""Kernels that are written in other ops, and so serve every device that has those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from .inference import Inferred
from .schema import OpDef
from .storage import unstored

Need: TypeAlias = tuple[OpDef, str]
"""An op, and the dtype that keys it."""


@dataclass(frozen=True, eq=False)
class Composite:
    """A composite that runs eagerly, through `ctx.run_op`, and so must declare its needs."""

    op: OpDef
    function: Callable[..., Any] | str
    declared: tuple[Need, ...] = ()
    widen: bool = field(default=True, kw_only=True)
    builtin: bool = field(default=False, kw_only=True)

    traced: ClassVar[type["Composite"]]
    """The subclass for a traced composite. `placeops.program` sets it."""

    def kernel(self) -> Callable[..., Any] | str:
        return self.function

    def needs(self, dtype: str, device: str) -> Sequence[Need]:
        """What a device must have, to be listed as having the op."""
        return self.declared

    def calls(self, call: Inferred, device: str) -> Sequence[Inferred] | None:
        """The calls that it makes on a device, or None if only running it would tell."""
        return None


composites: dict[tuple[str, str], Composite] = {}
"""The registered composites, keyed by the op's full name and the dtype."""


def composite_of(op: OpDef, dtype: str) -> Composite | None:
    return composites.get((op.full_name, dtype))


def needs_of(call: Inferred, device: str) -> list[Need]:
    """The (op, dtype) pairs for which one call needs a kernel, or that the device cannot store."""
    op = call.op.generic or call.op
    others = op.also_needs(**call.attrs) if op.also_needs else ()
    return [
        (op, dtype) for dtype in dict.fromkeys([call.dtype.name, *others, *unstored(call, device)])
    ]
