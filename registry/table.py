"""The table from (op, device, dtype) to named kernels."""

import dataclasses
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .backends import get_backend, list_devices
from .errors import BackendUnavailableError, brief, listed, reason_of, require
from .meta import is_integer
from .ops import dtype_names, get_op, list_ops
from .state import lock, plan_cache

Function = TypeVar("Function", bound=Callable[..., Any] | str)

_COMPOSITE_PRIORITY = -1000


@dataclass(frozen=True)
class Kernel:
    """One variant of an op for one device and dtype."""

    op: str
    device: str
    dtype: str
    name: str
    priority: int
    function: Callable[..., Any] | str = field(repr=False)
    supports: Callable[..., bool] | None = field(default=None, repr=False)
    strided: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        return f"kernel {self.name!r} for {self.dtype} on {self.device}"

    def load(self) -> Callable[..., Any]:
        if not isinstance(self.function, str):
            return self.function
        try:
            function: Callable[..., Any] = pkgutil.resolve_name(self.function)
            require(callable(function), "It is not a function.")
        except (ImportError, AttributeError, ValueError) as error:
            raise BackendUnavailableError(
                f"{self.op}: {self} cannot be loaded from {self.function}.\n{reason_of(error)}"
            ) from error
        return function


_table: dict[tuple[str, str, str], tuple[Kernel, ...]] = {}
_composites: dict[tuple[str, str], tuple[Kernel, tuple[tuple[str, str], ...]]] = {}
_setup_errors: dict[str, str | None] = {}


def register_kernel(
    op: str,
    *,
    device: str,
    dtypes: Sequence[Any],
    name: str = "default",
    priority: int = 0,
    supports: Callable[..., bool] | None = None,
    strided: bool = False,
    replace: bool = False,
) -> Callable[[Function], Function]:
    """A decorator that registers `kernel(ctx, *inputs, **attrs)`.

    Apply it to a string "module:function" to put off the import until the kernel's first use.
    The highest priority runs, the later on a tie, among the variants whose
    `supports(*inputs, **attrs)` accepts the call; it sees each input as a TensorMeta or None.
    A `strided` kernel gets inputs with whatever strides they have.
    """
    op, device, names = get_op(op).name, get_backend(device).name, _kernel_dtypes(op, dtypes)
    require(
        isinstance(name, str) and name, f"{op}: a kernel's name is a string, got {brief(name)}."
    )
    require(is_integer(priority), f"{op}: priority must be an integer, got {brief(priority)}.")
    require(supports is None or callable(supports), f"{op}: supports must be a function.")

    def register(function: Function) -> Function:
        _require_function(op, function)
        with lock:
            _set_up(device)
            changes = {}
            for dtype in names:
                kernel = Kernel(op, device, dtype, name, priority, function, supports, strided)
                present = _table.get((op, device, dtype), ())
                others = [each for each in present if each.name != name]
                require(
                    replace or len(others) == len(present),
                    f"{op}: {kernel} is already registered.\n"
                    "Give this one another name, or pass replace=True.",
                )
                ranked = sorted([kernel, *others], key=lambda each: -each.priority)
                changes[op, device, dtype] = tuple(ranked)
            _table.update(changes)
            plan_cache.invalidate()
        return function

    return register


def register_composite(
    op: str, *, dtypes: Sequence[Any], needs: Sequence[tuple[str, Any]]
) -> Callable[[Function], Function]:
    """A decorator that registers a kernel that only calls `ctx.run_op`, for every device.

    A device gets it, as the variant "composite" below all of its own, once it has a kernel of its
    own for each (op, dtype) in `needs`.
    """
    op, names = get_op(op).name, _kernel_dtypes(op, dtypes)
    require(
        all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in needs),
        f"{op}: needs must be a list of (op, dtype) pairs, got {brief(needs)}.",
    )
    pairs = tuple((get_op(name).name, _kernel_dtypes(name, [dtype])[0]) for name, dtype in needs)

    def register(function: Function) -> Function:
        _require_function(op, function)
        with lock:
            for dtype in names:
                require((op, dtype) not in _composites, f"{op}: {dtype} already has a composite.")
            for dtype in names:
                kernel = Kernel(op, "", dtype, "composite", _COMPOSITE_PRIORITY, function)
                _composites[op, dtype] = kernel, pairs
            plan_cache.invalidate()
        return function

    return register


def _kernel_dtypes(op: str, dtypes: Sequence[Any]) -> tuple[str, ...]:
    names, allowed = dtype_names(op, dtypes), get_op(op).dtypes
    for dtype in names:
        require(
            dtype in allowed,
            f"{op}: a kernel for {dtype} could never run; it takes {listed(allowed)}.",
        )
    return names


def _require_function(op: str, function: object) -> None:
    require(
        ":" in function if isinstance(function, str) else callable(function),
        f"{op}: a kernel is a function or a string 'module:function', got {brief(function)}.",
    )


def _set_up(device: str) -> None:
    """Run a back end's `register_kernels` once. If it fails, so does every use of the device."""
    with lock:
        if device not in _setup_errors:
            _setup_errors[device] = None
            try:
                get_backend(device).register_kernels()
            except BaseException as error:
                for key in [key for key in _table if key[1] == device]:
                    del _table[key]
                if not isinstance(error, Exception):  # an interrupt: try again at the next use
                    del _setup_errors[device]
                    raise
                _setup_errors[device] = reason_of(error)
        if _setup_errors[device] is not None:
            raise BackendUnavailableError(
                f"place {device!r} is not usable.\n"
                f"Its register_kernels() failed: {_setup_errors[device]}"
            )


def variants(op: str, device: str, dtype: str) -> tuple[Kernel, ...]:
    """The kernels under one key of canonical names, the preferred one first."""
    _set_up(device)
    own = _table.get((op, device, dtype), ())
    if (
        (op, dtype) not in _composites
        or missing_primitives(op, device, dtype)
        or any(each.name == "composite" for each in own)
    ):
        return own
    return (*own, dataclasses.replace(_composites[op, dtype][0], device=device))


def missing_primitives(op: str, device: str, dtype: str) -> str:
    """All that a device lacks for an op's composite, as a phrase, or an empty string."""
    missing: dict[str, list[str]] = {}
    for primitive, needed in _composites.get((op, dtype), (None, ()))[1]:
        if (primitive, device, needed) not in _table:
            missing.setdefault(needed, []).append(primitive)
    return "; ".join(f"{listed(sorted(names))} for {needed}" for needed, names in missing.items())


def list_kernels(op: str | None = None, device: str | None = None) -> list[Kernel]:
    """The registered kernels, also those of a device that this machine lacks."""
    ops = [get_op(name) for name in (list_ops() if op is None else [op])]
    kernels: list[Kernel] = []
    for name in list_devices() if device is None else [get_backend(device).name]:
        try:
            for each in ops:
                for dtype in each.dtypes:
                    kernels += variants(each.name, name, dtype)
        except BackendUnavailableError:
            if device is not None:  # one broken plug-in must not hide the other devices
                raise
    return kernels
