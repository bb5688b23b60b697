"""What the passes ask of a place: which kernel would run a call, and whose that is."""

import functools
from collections.abc import Collection, Hashable
from typing import Any

from placeops.registry import Kernel, Place, Staged, get_backend
from placeops.registry.internal import (
    Inferred,
    composite_of,
    kernels_of_device,
    own_kernels,
    select,
)

_BUILT_IN = "placeops.kernels."
_MOVES = ("reshape", "transpose")


class Target:
    def __init__(self, place: Place) -> None:
        self.device, self.backend = place.device, get_backend(place.device)
        self._is_built_in = type(self.backend).__module__.startswith(_BUILT_IN)
        self._has_user_kernels = any(map(is_user_kernel, kernels_of_device(self.device)))
        self._chosen: dict[Hashable, Kernel | None] = {}

    def kernel(self, call: Inferred) -> Kernel | None:
        if (key := call.signature()) not in self._chosen:
            self._chosen[key] = select(call, self.device, None).kernel
        return self._chosen[key]

    def own_kernel(self, call: Inferred) -> Kernel | None:
        """The kernel that would run the call, or None if it would run as its composite."""
        kernel = self.kernel(call) if own_kernels(call.op, self.device, call.dtype.name) else None
        return kernel if kernel and kernel.name != "composite" else None

    def allows(
        self, old: Collection[Inferred], new: Collection[Inferred], fused: Collection[Inferred]
    ) -> bool:
        """May the `new` calls replace the `old`? Those that are `fused` need their own kernels.

        A user's kernel gives way only to a fused op whose kernel is a user's too. On a user's back
        end, where that is every kernel, it may also get other arguments, and moves may cancel.
        """
        if not (all(map(self.has_tuned_kernel, fused)) and all(map(self.kernel, new))):
            return False
        if not self._has_user_kernels or any(map(self._reaches_user, fused)):
            return True
        if self._is_built_in:
            return not any(map(self._reaches_user, old))
        kept = [None, *map(self.own_kernel, new)]
        return all(x.op.name in _MOVES or self.own_kernel(x) in kept for x in old)

    def has_tuned_kernel(self, call: Inferred) -> bool:
        """A built-in reference kernel does not count: it is slower than the tuned pieces."""
        kernel = self.own_kernel(call)
        return kernel is not None and (kernel.name != "reference" or is_user_kernel(kernel))

    def _reaches_user(self, call: Inferred) -> bool:
        if kernel := self.own_kernel(call):
            return is_user_kernel(kernel)
        composite = composite_of(call.op, call.dtype.name)
        if composite is None or self.kernel(call) is None:
            return False
        return any(map(self._reaches_user, composite.calls(call) or ()))


def is_user_kernel(kernel: Kernel) -> bool:
    function: Any = kernel.function
    while isinstance(function, functools.partial | Staged):
        function = function.stage if isinstance(function, Staged) else function.func
    if isinstance(function, str):
        return not function.startswith(_BUILT_IN)
    # Not `__module__`, which a wrapper copies from what it wraps.
    module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return not module.startswith(_BUILT_IN)
