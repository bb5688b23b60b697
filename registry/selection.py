"""Chooses a call's place and kernel, and keeps the reason for each kernel passed over."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .backends import HOST, Place, parse_place
from .composites import Need, composite_of, needs_of
from .dtypes import HALF_DTYPES
from .errors import NotFoundError, brief, listed, one_line, require, suggestion
from .inference import Inferred
from .schema import Trait
from .state import delay_fork
from .storage import as_stored, storage_limit, unstored
from .table import Kernel, composite_kernel, list_kernels, own_kernels, unmet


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
    if variant is None and fallback is None:  # spares every traced call the messages below
        return
    require(
        variant is None or isinstance(variant, str),
        f"variant must be a kernel's name, got {brief(variant)}.",
    )
    require(
        fallback is None or (isinstance(fallback, str | Place) and str(fallback) == HOST.device),
        f"fallback must be {HOST.device!r} or None, got {brief(fallback)}.",
    )


def select(
    call: Inferred, device: str, variant: str | None, *, to_explain: bool = False
) -> Selection:
    """Chooses the kernel for a call.

    With `to_explain`, a composite that is passed over is listed too, which takes tracing it.
    """
    chosen = None
    passed_over: list[tuple[Kernel, str]] = []
    call, op, dtype = as_stored(call, device), call.op, call.dtype.name
    if unstored(call, device):
        return Selection(None, [])
    for kernel in own_kernels(op, device, dtype):
        if reason := _outranked(kernel, chosen, variant) or _refusal(kernel, call):
            passed_over.append((kernel, reason))
        else:
            chosen = kernel
    if composite := composite_kernel(op, device, dtype):
        reason = _outranked(composite, chosen, variant)
        if (to_explain or not reason) and not lacking(call, device):
            if reason:
                passed_over.append((composite, reason))
            else:
                chosen = composite
    return Selection(chosen, passed_over)


def _outranked(kernel: Kernel, chosen: Kernel | None, variant: str | None) -> str:
    if variant not in (None, kernel.name):
        return f"variant={variant!r} was asked for"
    return f"it ranks below {chosen.name!r}" if chosen else ""


def _refusal(kernel: Kernel, call: Inferred) -> str:
    for op, dtype in needs_of(call, kernel.device)[1:]:
        if not own_kernels(op, kernel.device, dtype):
            return f"{kernel.device} has no {op.name} for {dtype}"
    if kernel.supports is None:
        return ""
    with delay_fork():  # it may import a compiler
        if kernel.supports(*call.op.grouped(call.inputs), **call.attrs):
            return ""
    condition = (kernel.supports.__doc__ or "").strip().partition("\n")[0].rstrip(".")
    return "it does not support this call" + (f" ({one_line(condition)})" if condition else "")


def lacking(call: Inferred, device: str, within: tuple[Need, ...] = ()) -> list[Need]:
    """What a device lacks for this call's composite."""
    call = as_stored(call, device)
    own = (needs := needs_of(call, device))[0]
    if absent := unstored(call, device):
        return [(own[0], dtype) for dtype in absent]
    composite = composite_of(*own)
    if composite is None or own in within:
        return needs[-1:]
    calls = composite.calls(call, device)
    if calls is None:
        return unmet(composite.needs(own[1], device), device, (*within, own))
    unserved = (each for each in calls if not _has_own_kernel(each, device))
    return [need for each in unserved for need in lacking(each, device, (*within, own))]


def _has_own_kernel(call: Inferred, device: str) -> bool:
    return not all(_refusal(x, call) for x in own_kernels(call.op, device, call.dtype.name))


def missing_primitives(call: Inferred, device: str) -> str:
    """All that a device lacks for a call's composite, as a phrase, or an empty string."""
    missing: dict[str, set[str]] = {}
    may_serve = composite_of(call.op, call.dtype.name) and not unstored(
        as_stored(call, device), device
    )
    for op, dtype in lacking(call, device) if may_serve else ():
        missing.setdefault(dtype, set()).add(op.name)
    return "; ".join(f"{', '.join(sorted(ops))} for {x}" for x, ops in sorted(missing.items()))


def narrow_products(need: Need, device: str) -> list[str]:
    """For a float32 product: the 16-bit dtypes in which the device has that op."""
    op, dtype = need
    is_product = Trait.PRODUCT in op.traits and dtype == "float32"
    return [x for x in HALF_DTYPES if is_product and own_kernels(op, device, x)]


def device_limits(needs: Sequence[Need], device: str) -> str:
    """Sentences on the needs that no kernel of the device is meant to meet, or an empty string."""
    sentences = [storage_limit(device, (dtype for _, dtype in needs))]
    if halves := [x for need in needs for x in narrow_products(need, device)]:
        sentences.append(
            f"{device} has products only in 16 bits; `load`, `capture` and torch.compile's options "
            f"take precision={halves[0]!r}, and the commands --precision."
        )
    return " ".join(filter(None, sentences))


def no_kernel(call: Inferred, device: str, variant: str | None) -> NotFoundError:
    """The error for a call that `select` found nothing for."""
    op, dtype = call.op.name, call.dtype.name
    passed_over = select(call, device, variant, to_explain=True).passed_over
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
    if missing := missing_primitives(call, device):
        lines.append(f"Its composite would serve, but {device} lacks {missing}.")
    if limits := device_limits(lacking(call, device), device):
        lines[-1] += f" {limits}"
    dtypes_by_device: dict[str, dict[str, None]] = {}
    for kernel in list_kernels(call.op):
        dtypes_by_device.setdefault(kernel.device, {})[kernel.dtype] = None
    registered = (f"{name} ({listed(dtypes)})" for name, dtypes in dtypes_by_device.items())
    lines.append(f"Registered: {listed(registered)}.")
    if device != HOST.device and dtype in dtypes_by_device.get(HOST.device, {}):
        remedy = "Use those dtypes" if limits else "Register one"
        lines.append(f"{remedy}, or pass fallback={HOST.device!r} to run it on the host.")
    return NotFoundError("\n".join(lines))
