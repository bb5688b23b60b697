"""The table from (op, device, dtype) to named kernels."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .backends import (
    Backend,
    drop_opt_in,
    forget_description,
    get_backend,
    list_devices,
    opt_in_backend,
    opt_in_backends,
)
from .composites import Composite, Need, composite_of, composites
from .dtypes import STORAGE_DTYPES
from .errors import BackendUnavailableError, brief, listed, reason_of, require
from .inference import name_in_errors
from .meta import is_integer
from .ops import defining_builtins, dtype_names, get_op, list_ops
from .schema import NAMESPACE, OpDef
from .state import lock, plan_cache
from .storage import stores
from .tolerance import Tolerance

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
    deterministic: bool = field(default=True, repr=False)
    builtin: bool = field(default=False, repr=False)
    """Whether it comes with placeops, from a back end's `register_kernels` or as a composite."""
    tolerance: Tolerance = field(default=Tolerance(), repr=False)
    """The error that it declares: `rtol`, `atol`, `precision` and `rounds_intermediates`."""
    from_backend: bool = field(default=False, repr=False)
    """Whether its back end's `register_kernels` registered it."""

    @property
    def rounds_intermediates(self) -> bool:
        return self.tolerance.rounds_intermediates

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
_setting_up: set[str] = set()
"""The devices whose `register_kernels` is running, in the thread that holds the lock."""
_consulted: set[str] = set()
"""The columns that were ever read. No plan depends on another, so filling it drops none."""


def register_kernel(
    op: str | OpDef,
    *,
    device: str,
    dtypes: Sequence[Any],
    name: str = "default",
    priority: int = 0,
    supports: Callable[..., bool] | None = None,
    strided: bool = False,
    replace: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    precision: str | None = None,
    rounds_intermediates: bool = False,
    deterministic: bool = True,
) -> Callable[[Function], Function]:
    """A decorator that registers `kernel(ctx, *inputs, **attrs)`.

    Apply it to a string "module:function" to put off the import until the kernel's first use.
    The highest priority runs, the later on a tie, among the variants whose
    `supports(*inputs, **attrs)` accepts the call; it sees each input as a TensorMeta or None.
    A `strided` kernel gets inputs with whatever strides they have.

    A kernel may never have been written for STORAGE_DTYPES, and yet list a built-in op's `dtypes`
    whole. So such a list covers those five only if the back end names its own `dtypes`.

    The other declarations are for the checker, which holds the kernel to them. It may be off by
    `atol` plus `rtol` times the exact result. `precision` is what it rounds its operands to:
    "tf32", "float16" or "bfloat16". With `rounds_intermediates`, it may round a few intermediate
    values to its input's dtype, though it still sums in float32. One that is not `deterministic`,
    as with atomic adds, need not give the same bits twice.
    """
    definition = get_op(op)
    backend = get_backend(device)
    key, device = definition.full_name, backend.name
    op, names = definition.name, _kernel_dtypes(definition, dtypes)
    is_wholesale = definition.builtin and set(STORAGE_DTYPES) < set(names)
    if is_wholesale and not backend.builtin and backend.dtypes is None:
        names = tuple(x for x in names if x not in STORAGE_DTYPES)
    require(
        isinstance(name, str) and name, f"{op}: a kernel's name is a string, got {brief(name)}."
    )
    require(is_integer(priority), f"{op}: priority must be an integer, got {brief(priority)}.")
    require(supports is None or callable(supports), f"{op}: supports must be a function.")
    with name_in_errors(definition):
        tolerance = Tolerance(
            rtol=rtol, atol=atol, precision=precision, rounds_intermediates=rounds_intermediates
        )

    def register(function: Function) -> Function:
        _require_function(op, function)
        with lock:
            column, changes = _column(device), {}
            from_backend = device in _setting_up
            builtin = backend.builtin and from_backend
            flags = strided, deterministic, builtin, tolerance, from_backend
            for dtype in names:
                kernel = Kernel(op, device, dtype, name, priority, function, supports, *flags)
                present = _table.get((key, column, dtype), ())
                require(
                    replace or all(each.name != name for each in present),
                    f"{op}: {kernel} is already registered.\n"
                    "Give this one another name, or pass replace=True.",
                )
                changes[key, column, dtype] = _ranked(kernel, present)
            _table.update(changes)
            if column in _consulted:
                plan_cache.invalidate()
        return function

    return register


def _ranked(newest: Kernel, present: Iterable[Kernel]) -> tuple[Kernel, ...]:
    """The variants by priority. The newest wins a tie, and replaces one of its name."""
    others = [each for each in present if each.name != newest.name]
    return tuple(sorted([newest, *others], key=lambda each: -each.priority))


def register_composite(
    op: str | OpDef,
    *,
    dtypes: Sequence[Any] | None = None,
    needs: Sequence[tuple[str, Any]] | None = None,
    widen: bool = True,
) -> Callable[[Function], Function]:
    """A decorator that registers `composite(ctx, *inputs, **attrs)`, a kernel for every device.

    A device gets it, as the variant "composite" below all of its own, once it has the ops that it
    calls. Those are found by tracing it: its inputs are Tensors, in float32 if they have 16 bits
    and it is to `widen` them. Each output is reshaped and rounded to what InferShape says, and None
    stands for zeros.

    Given `needs`, as (op, dtype) pairs, it is not traced. It then gets the device's arrays, whose
    values it may read, and calls `ctx.run_op`.
    """
    definition = get_op(op)
    op, names = definition.name, _kernel_dtypes(definition, dtypes or definition.dtypes)
    require(
        all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in needs or ()),
        f"{op}: needs must be a list of (op, dtype) pairs, got {brief(needs)}.",
    )
    pairs = tuple((get_op(x), _kernel_dtypes(get_op(x), [dtype])[0]) for x, dtype in needs or ())

    def register(function: Function) -> Function:
        _require_function(op, function)
        kind = Composite.traced if needs is None else Composite
        composite = kind(definition, function, pairs, widen=widen, builtin=defining_builtins())
        with lock:
            for dtype in names:
                require(
                    not composite_of(definition, dtype), f"{op}: {dtype} already has a composite."
                )
            composites.update({(definition.full_name, dtype): composite for dtype in names})
            plan_cache.invalidate()
        return function

    return register


def _kernel_dtypes(op: OpDef, dtypes: Sequence[Any]) -> tuple[str, ...]:
    names = dtype_names(op.name, dtypes)
    for dtype in names:
        require(
            dtype in op.dtypes,
            f"{op.name}: a kernel for {dtype} could never run; it takes {listed(op.dtypes)}.",
        )
    return names


def _require_function(op: str, function: object) -> None:
    require(
        ":" in function if isinstance(function, str) else callable(function),
        f"{op}: a kernel is a function or a string 'module:function', got {brief(function)}.",
    )


def set_up(device: str) -> None:
    """Run a back end's `register_kernels` once. If it fails, so does every use of the device."""
    with lock:
        if device not in _setup_errors:
            _setup_errors[device] = None
            try:
                _setting_up.add(device)
                get_backend(device).register_kernels()
            except BaseException as error:
                for key in [key for key in _table if key[1] == device]:
                    del _table[key]
                if not isinstance(error, Exception):  # an interrupt: try again at the next use
                    del _setup_errors[device]
                    raise
                _setup_errors[device] = reason_of(error)
            finally:
                _setting_up.discard(device)
        if _setup_errors[device] is not None:
            raise BackendUnavailableError(
                f"place {device!r} is not usable.\n"
                f"Its register_kernels() failed: {_setup_errors[device]}"
            )


def reload_backend(device: str) -> None:
    """Run a back end's `register_kernels` and `probe` again, after a setting has changed them.

    Every plan is dropped. Kernels that others have registered on the device stay.
    """
    device = get_backend(device).name
    with lock:
        forget_description(device)
        if device in _setup_errors:
            added = {
                key: [each for each in _table.pop(key) if not each.from_backend]
                for key in list(_table)
                if key[1] == device
            }
            del _setup_errors[device]
            try:
                with contextlib.suppress(BackendUnavailableError):  # each use will raise it
                    set_up(device)
            finally:
                for key, kernels in added.items():
                    for kernel in reversed(kernels):
                        _table[key] = _ranked(kernel, _table.get(key, ()))
        plan_cache.invalidate()


def _column(device: str) -> str:
    """A device's key in the table. A user's back end may take the name of an opt-in one, and must
    not inherit kernels that were written for other arrays."""
    if opt_in_backend(device):
        return f"{NAMESPACE}{device}"
    set_up(device)
    return device


@contextlib.contextmanager
def temporary_backend(backend: Backend) -> Iterator[None]:
    """Keep an opt-in back end for one block, and then drop it with its kernels."""
    opt_in_backends[backend.name] = backend
    try:
        yield
    finally:
        with lock:
            column = _column(backend.name)
            for key in [key for key in _table if key[1] == column]:
                del _table[key]
            drop_opt_in(backend.name)
            plan_cache.invalidate()


def own_kernels(op: OpDef, device: str, dtype: str) -> tuple[Kernel, ...]:
    """The kernels that a device registered for an op and a dtype that it stores, the best first."""
    _consulted.add(column := _column(device))
    kernels = _table.get((op.full_name, column, dtype), ())
    return kernels if kernels and stores(device, dtype) else ()


def kernels_of_device(device: str) -> list[Kernel]:
    """The kernels that a device registered. Unlike `list_kernels`, this traces no composite."""
    _consulted.add(column := _column(device))
    return [x for key, kernels in list(_table.items()) if key[1] == column for x in kernels]


def composite_kernel(op: OpDef, device: str, dtype: str) -> Kernel | None:
    """The op's composite as a kernel, whether or not the device has what it needs."""
    composite = composite_of(op, dtype) if stores(device, dtype) else None
    if composite is None or any(x.name == "composite" for x in own_kernels(op, device, dtype)):
        return None
    function, builtin = composite.kernel(), composite.builtin
    return Kernel(
        op.name, device, dtype, "composite", _COMPOSITE_PRIORITY, function, builtin=builtin
    )


def unmet(needs: Iterable[Need], device: str, within: tuple[Need, ...] = ()) -> list[Need]:
    """What a device lacks for these, followed down through composites."""
    lacking: list[Need] = []
    for need in needs:
        op, dtype = need
        if not own_kernels(op, device, dtype):
            composite = composite_of(op, dtype)
            if composite and need not in within and stores(device, dtype):
                lacking += unmet(composite.needs(dtype, device), device, (*within, need))
            else:
                lacking.append(need)
    return lacking


def variants(op: OpDef, device: str, dtype: str) -> tuple[Kernel, ...]:
    own, kernel = own_kernels(op, device, dtype), composite_kernel(op, device, dtype)
    composite = kernel and composite_of(op, dtype)
    if not (kernel and composite) or unmet(composite.needs(dtype, device), device, ((op, dtype),)):
        return own
    return (*own, kernel)


def has_op(op: OpDef, device: str) -> bool:
    """Does the device have the op in any dtype? This traces as few composites as it can."""
    dtypes = sorted(op.dtypes, key=lambda dtype: dtype != "float32")
    return any(own_kernels(op, device, x) or variants(op, device, x) for x in dtypes)


def _devices_with_kernels() -> list[str]:
    """Every registered back end, and the opt-in ones that were given kernels."""
    devices, columns = list_devices(), {column for _, column, _ in list(_table)}
    return devices + [
        x for x in list(opt_in_backends) if opt_in_backend(x) and _column(x) in columns
    ]


def list_kernels(op: str | OpDef | None = None, device: str | None = None) -> list[Kernel]:
    """The registered kernels, also those of a device that this machine lacks."""
    ops = [get_op(name) for name in list_ops()] if op is None else [get_op(op)]
    ops = [each.generic or each for each in ops]
    kernels: list[Kernel] = []
    for name in _devices_with_kernels() if device is None else [get_backend(device).name]:
        try:
            for each in ops:
                for dtype in each.dtypes:
                    kernels += variants(each, name, dtype)
        except BackendUnavailableError:
            if device is not None:  # one broken plug-in must not hide the other devices
                raise
    return kernels
