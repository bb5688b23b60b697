"""The contract that a device fulfils, the table of devices, and places on them."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from .dtypes import DTYPES, DType
from .errors import (
    BackendUnavailableError,
    InvalidArgumentError,
    NotFoundError,
    brief,
    listed,
    reason_of,
    require,
    unknown_name,
)
from .meta import Array, Shape
from .state import delay_fork, lock, plan_cache

ENTRY_POINT_GROUP = "placeops.backends"
_DEVICE_NAME = r"[a-z][a-z0-9_]*"


class DebugAllocator(Protocol):
    """The checker's source of poisoned memory between guard bands."""

    def empty(self, shape: Shape, dtype: DType) -> Array:
        """An array on the device, made with its `from_numpy` and `strided_view`."""

    def in_numpy(self) -> AbstractContextManager[None] | None:
        """The block for `using_allocator` to return, if the device's memory comes from NumPy."""


class Backend(ABC):
    """One kind of device. Its arrays need only `.shape` and `.dtype` (a NumPy dtype)."""

    name: str
    aliases: Sequence[str] = ()
    dtypes: Collection[str] | None = None
    """The names of the dtypes that it can store, or None for all. It is handed no other."""
    builtin: bool = False
    """Whether it comes with placeops and has kernels of its own. A subclass's instance does not."""
    layout_of: Callable[[Array], tuple[Shape, DType, int, bool]] | None = None
    """Optional, for cheaper calls: an array's shape, dtype, device index, and whether it is
    contiguous. A back end that has it must own its arrays by their type alone."""
    allows_threads: bool = False
    """Whether the checker may call my kernels from two threads at once."""
    prefers_nhwc: bool = False
    """Whether a Program's convolutions, and the ops between them, should have channels last."""
    passes: Sequence[Callable[[Any, "Place"], Any]] = ()
    """Functions from a Program and a place to a Program, which run once before it is replayed.

    They come after the built-in passes, with composites inlined. Sizes may be symbolic.
    """

    @abstractmethod
    def owns(self, array: Any) -> bool:
        """Is this one of my arrays? Imports nothing and opens nothing."""

    @abstractmethod
    def from_numpy(self, array: NDArray[Any], index: int) -> Array:
        """Copy a contiguous, native-order array to device number `index`."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Copy one of my arrays to the host, after the work that writes it."""

    def probe(self) -> str | None:
        """Open the device and describe it in a line, or raise with the reason that it fails."""
        return None

    def device_count(self) -> int:
        """How many devices I have. "name:1" is the second."""
        return 1

    def index_of(self, array: Array) -> int:
        """The number of the device that holds one of my arrays."""
        return 0

    def adopt(self, foreign: Any) -> Array | None:
        """Another library's array on my device as one of mine, without a copy; else None."""
        return None

    def contiguous(self, array: Array) -> Array:
        """The array in row-major order, copied only if it must be."""
        return array

    def strides_of(self, array: Array) -> Shape | None:
        """An array's strides in any unit, or None.

        With this and `permuted`, elementwise ops keep an array's memory format.
        """
        return None

    def permuted(self, array: Array, axes: Shape) -> Array:
        """A view with its axes in this order. `array[None]` must be a view too."""
        return array.transpose(axes)

    def synchronize(self, index: int) -> None:  # noqa: B027 - optional hook
        """Wait for the work queued on a device."""

    def lasting_memory(self, index: int) -> AbstractContextManager[None]:
        """A block in which this thread allocates memory that outlasts a call, as for a constant."""
        return nullcontext()

    def wrap_kernel(self, kernel: Any, run: Callable[..., Any], index: int) -> Callable[..., Any]:
        """What a plan calls in place of `run`, which is the Kernel as a function of its inputs."""
        return run

    def compile_program(self, program: Any, steps: Sequence[Any]) -> Sequence[Any]:
        """The Steps that replay a captured Program, given one for each of its instructions.

        A device that can take many ops at once replaces any run of them, or all, by one Step.
        """
        return self.fuse_steps(program, steps)

    def fuse_steps(self, program: Any, steps: Sequence[Any]) -> Sequence[Any]:
        """`compile_program` for a composite. There are many, so its Steps should hold no memory."""
        return steps

    def strided_view(self, base: Array, shape: Shape, offset: int, strides: Shape) -> Array | None:
        """For the checker: a view of a flat array, or None if I can have no such view.

        `offset` and `strides` are in bytes. They are whole elements, and never negative.
        """
        return None

    def using_allocator(self, allocator: DebugAllocator) -> AbstractContextManager[None] | None:
        """For the checker: a block in which this thread's kernels allocate from `allocator`."""
        return None

    def child_environment(self) -> dict[str, str]:
        """For the checker: environment variables that give a new process my present settings."""
        return {}

    def register_kernels(self) -> None:  # noqa: B027 - optional hook
        """Register my kernels. Runs once, before they are looked up; imports nothing heavy."""


@dataclass(frozen=True, eq=False, slots=True)
class Place:
    """One device of a back end. It prints as the string that names it, and equals that string."""

    device: str
    index: int = 0

    def __str__(self) -> str:
        return f"{self.device}:{self.index}" if self.index else self.device

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Place):
            return self.device == other.device and self.index == other.index
        return str(self) == other if isinstance(other, str) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self) if self.index else self.device)


HOST = Place("cpu")

_backends: dict[str, Backend] = {}
_spellings: dict[str, str] = {}
_descriptions: dict[str, str] = {}
_broken_plugins: dict[str, str] = {}
_pending_plugins: list[Any] | None = None
opt_in_backends: dict[str, Backend] = {}
"""Back ends that serve only a call that names their place. They are not listed, and a registered
back end of the same name wins."""


def register_backend(backend: Backend) -> None:
    """Make a device known under its name and aliases. Nothing is opened yet."""
    require(
        isinstance(backend, Backend),
        f"register_backend takes an instance of a Backend subclass, got {brief(backend)}.",
    )
    require(not isinstance(backend.aliases, str), "a back end's aliases must be a list of names.")
    if not isinstance(
        getattr(type(backend), "dtypes", None), property
    ):  # which may open the device
        _require_dtype_names(backend.dtypes)
    words = [getattr(backend, "name", None), *backend.aliases]
    with lock:
        for word in words:
            require(
                isinstance(word, str) and re.fullmatch(_DEVICE_NAME, word),
                f"{type(backend).__name__} needs a name of lower-case letters, digits and "
                f"underscores, got {brief(word)}.",
            )
            require(word not in _spellings, f"a back end named {word!r} is already registered.")
        _backends[backend.name] = backend
        _descriptions.pop(backend.name, None)  # that of an opt-in one
        _spellings.update({str(word): backend.name for word in words})
        plan_cache.invalidate()


def _require_dtype_names(names: object) -> None:
    if names is None:
        return
    require(
        isinstance(names, Collection) and not isinstance(names, str) and names,
        f"a back end's dtypes must be a set of names, or None for all; got {brief(names)}.",
    )
    assert isinstance(names, Collection)
    for name in names:
        require(isinstance(name, str) and name in DTYPES, unknown_name("dtype name", name, DTYPES))


def load_plugins() -> None:
    """Register the installed entry points, once. One that fails keeps its reason for later."""
    global _pending_plugins
    if _pending_plugins == []:
        return
    # The lock is not held over an import, since the importing thread may be waiting for it.
    with delay_fork():
        from importlib.metadata import entry_points

        with lock:
            if _pending_plugins is None:
                _pending_plugins = list(entry_points(group=ENTRY_POINT_GROUP))
        for entry in list(_pending_plugins):
            if _load_plugin(entry):
                with lock:
                    _pending_plugins = [each for each in _pending_plugins if each is not entry]


def _load_plugin(entry: Any) -> bool:
    """Loads one entry point. False means try again later: its own import is what led here."""
    try:
        loaded = entry.load()
        backend = loaded() if isinstance(loaded, type) else loaded
        with lock:  # the package, or another thread, may have registered it already
            if type(_backends.get(getattr(backend, "name", ""))) is not type(backend):
                register_backend(backend)
    except (Exception, SystemExit) as error:
        spec = getattr(sys.modules.get(entry.module), "__spec__", None)
        if getattr(spec, "_initializing", False):
            return False
        _broken_plugins[entry.name] = f"{entry.value} failed to load: {reason_of(error)}"
    return True


def get_backend(device: str) -> Backend:
    """The back end with this name or alias."""
    if isinstance(device, str):
        if device not in _spellings:
            load_plugins()
        if device in _spellings:
            return _backends[_spellings[device]]
        if device in _broken_plugins:
            raise BackendUnavailableError(
                f"place {device!r} is not usable.\nIts plug-in {_broken_plugins[device]}"
            )
        if device in opt_in_backends:
            return opt_in_backends[device]
    raise NotFoundError(unknown_name("place", device, _spellings))


def opt_in_backend(device: str) -> Backend | None:
    """The back end of this name, if that is an opt-in one."""
    return None if device in _spellings else opt_in_backends.get(device)


def is_open(device: str) -> bool:
    return device in _descriptions


def forget_description(device: str) -> None:
    _descriptions.pop(device, None)


def drop_opt_in(device: str) -> None:
    del opt_in_backends[device]
    forget_description(device)


def list_devices() -> list[str]:
    """The names of all registered back ends, usable here or not."""
    load_plugins()
    return list(_backends)


def broken_plugins() -> dict[str, str]:
    """Why each entry point that could not be loaded failed, by its name."""
    load_plugins()
    return dict(_broken_plugins)


def known_backends() -> list[Backend]:
    """The back ends registered so far; unlike `list_devices`, this loads no plug-in."""
    return list(_backends.values())


def parse_place(place: str | Place) -> Place:
    """The canonical form of a place such as "name" or "name:1". The device is not opened."""
    text = str(place) if isinstance(place, Place) else place
    match = re.fullmatch(r"([^:]+)(?::([0-9]{1,9}))?", text) if isinstance(text, str) else None
    if match is None:
        raise InvalidArgumentError(
            f"a place is a device name with an optional index, as in 'name:1'; got {brief(place)}."
            f"\nDevices: {listed(list_devices())}."
        )
    return Place(get_backend(match[1]).name, int(match[2] or 0))


def open_place(place: Place) -> str:
    """Make sure that a place works, and return its back end's description."""
    backend = get_backend(place.device)
    try:
        if backend.name not in _descriptions:
            with delay_fork():
                _descriptions[backend.name] = backend.probe() or ""
        count = backend.device_count()
    except Exception as error:
        raise BackendUnavailableError(
            f"place {str(place)!r} is not usable.\n{reason_of(error)}"
        ) from error
    if place.index >= count:
        usable = listed(f"{place.device}:{index}" for index in range(count))
        raise NotFoundError(f"there is no place '{place.device}:{place.index}'.\nFound: {usable}.")
    return _descriptions[backend.name]


def synchronize(place: str | Place) -> None:
    """Wait until a place has finished the work queued on it."""
    target = parse_place(place)
    open_place(target)
    get_backend(target.device).synchronize(target.index)
