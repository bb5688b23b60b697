"""Chooses a call's place and kernel, and keeps the reason for each kernel passed over."""

from collections.abc import Iterable
from typing import NamedTuple

from .backends import HOST, Place, parse_place
from .errors import NotFoundError, brief, listed, one_line, require, suggestion
from .inference import Inferred
from .table import Kernel, list_kernels, missing_primitives, variants


class Selection(NamedTuple):
    kernel: Kernel | None
    passed_over: list[tuple[Kernel, str]]


def choose_place(place: str | Place | None, input_places: Iterable[Place]) -> Place:
    if place is not None:
        return parse_place(place)
    distinct = list(dict.fromkeys(input_places))
    require(
        len(distinct) <= 1,
        f"the inputs live in different places: {listed(distinct)}.\n"
        "Pass place= to have them copied, or move them with to_place.",
    )
    return distinct[0] if distinct else HOST


def check_options(variant: object, fallback: object) -> None:
    require(
        variant is None or isinstance(variant, str),
        f"variant must be a kernel's name, got {brief(variant)}.",
    )
    require(
        fallback is None or (isinstance(fallback, str | Place) and str(fallback) == HOST.device),
        f"fallback must be {HOST.device!r} or None, got {brief(fallback)}.",
    )


def select(call: Inferred, device: str, variant: str | None) -> Selection:
    chosen = None
    passed_over = []
    for kernel in variants(call.op.name, device, call.dtype.name):
        if variant not in (None, kernel.name):
            passed_over.append((kernel, f"variant={variant!r} was asked for"))
        elif chosen is not None:
            passed_over.append((kernel, f"it ranks below {chosen.name!r}"))
        elif kernel.supports is None or kernel.supports(*call.inputs, **call.attrs):
            chosen = kernel
        else:
            condition = (kernel.supports.__doc__ or "").strip().partition("\n")[0].rstrip(".")
            detail = f" ({one_line(condition)})" if condition else ""
            passed_over.append((kernel, f"it does not support this call{detail}"))
    return Selection(chosen, passed_over)


def no_kernel(call: Inferred, device: str, variant: str | None) -> NotFoundError:
    """The error for a call that `select` found nothing for."""
    op, dtype = call.op.name, call.dtype.name
    passed_over = select(call, device, variant).passed_over
    names = [kernel.name for kernel, _ in passed_over]
    if names and variant is not None and variant not in names:
        return NotFoundError(
            f"{op}: no variant {variant!r} for {dtype} on {device}.\n"
            f"Registered: {listed(names)}.{suggestion(variant, names)}"
        )
    lines = [f"{op}: no kernel for {dtype} on {device}."]
    if names:
        reasons = (f"{each.name!r}: {why}" for each, why in passed_over)
        lines.append(f"Passed over: {'; '.join(reasons)}.")
    if lacking := missing_primitives(op, device, dtype):
        lines.append(f"Its composite would serve, but {device} lacks {lacking}.")
    dtypes_by_device: dict[str, dict[str, None]] = {}
    for kernel in list_kernels(op):
        dtypes_by_device.setdefault(kernel.device, {})[kernel.dtype] = None
    registered = (f"{name} ({listed(dtypes)})" for name, dtypes in dtypes_by_device.items())
    lines.append(f"Registered: {listed(registered)}.")
    if device != HOST.device and dtype in dtypes_by_device.get(HOST.device, {}):
        lines.append(f"Register one, or pass fallback={HOST.device!r} to run it on the host.")
    return NotFoundError("\n".join(lines))
