"""The table from (op, device, dtype) to named kernels."""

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
    definition = get_op(op)
    op, device, names = definition.name, get_backend(device).name, dtype_names(op, dtypes)
    for dtype in names:
        require(
            dtype in definition.dtypes,
            f"{op}: a kernel for {dtype} could never run; it takes {listed(definition.dtypes)}.",
        )
    require(
        isinstance(name, str) and name, f"{op}: a kernel's name is a string, got {brief(name)}."
    )
    require(is_integer(priority), f"{op}: priority must be an integer, got {brief(priority)}.")
    require(supports is None or callable(supports), f"{op}: supports must be a function.")

    def register(function: Function) -> Function:
        require(
            ":" in function if isinstance(function, str) else callable(function),
            f"{op}: a kernel is a function or a string 'module:function', got {brief(function)}.",
        )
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
    return _table.get((op, device, dtype), ())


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
