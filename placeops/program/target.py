"""What the passes ask of a place: which kernel would run a call, and whose that is."""

from collections.abc import Collection, Hashable

from placeops.registry import Kernel, Place, Trait, get_backend, size_hint
from placeops.registry.internal import (
    Inferred,
    composite_of,
    kernels_of_device,
    lacking,
    own_kernels,
    select,
)

from .ir import call_at


class Target:
    def __init__(self, place: Place, *, keep_user_kernels: bool) -> None:
        self.device, self.backend = place.device, get_backend(place.device)
        self._keeps_user_kernels = keep_user_kernels and not all(
            x.builtin for x in kernels_of_device(self.device)
        )
        self._chosen: dict[Hashable, Kernel | None] = {}

    def kernel(self, call: Inferred) -> Kernel | None:
        if (key := call.signature()) not in self._chosen:
            is_guarded = call.is_symbolic() and self._depends_on_sizes(call)
            asked = call if is_guarded else call_at(call, size_hint)
            self._chosen[key] = select(asked, self.device, None).kernel
        return self._chosen[key]

    def _depends_on_sizes(self, call: Inferred) -> bool:
        """Whether other sizes may get a user's kernel or none, so that `supports` must guard them.

        Which of the built-in kernels they get is only a matter of speed.
        """
        kernels = own_kernels(call.op, self.device, call.dtype.name)
        if any(x.supports and not x.builtin for x in kernels):
            return True
        is_conditional = bool(kernels) and all(x.supports for x in kernels)
        return is_conditional and bool(lacking(call_at(call, size_hint), self.device))

    def own_kernel(self, call: Inferred) -> Kernel | None:
        """The kernel that would run the call, or None if it would run as its composite."""
        kernel = self.kernel(call) if own_kernels(call.op, self.device, call.dtype.name) else None
        return kernel if kernel and kernel.name != "composite" else None

    def allows(
        self, old: Collection[Inferred], new: Collection[Inferred], fused: Collection[Inferred]
    ) -> bool:
        """May the `new` calls replace the `old`? Those that are `fused` need their own kernels.

        A user's kernel gives way only to a fused op whose kernel is a user's too. On a user's back
        end, where that is every kernel, it may also get other arguments, and views may cancel.
        """
        if not (all(map(self.has_tuned_kernel, fused)) and all(map(self.kernel, new))):
            return False
        if not self._keeps_user_kernels or any(map(self._reaches_user, fused)):
            return True
        old = [x for x in old if x.op.builtin]  # a user's op has said by its traits what is allowed
        if self.backend.builtin:
            return not any(map(self._reaches_user, old))
        kept = [None, *map(self.own_kernel, new)]
        return all(Trait.VIEW in x.op.traits or self.own_kernel(x) in kept for x in old)

    def has_tuned_kernel(self, call: Inferred) -> bool:
        """A built-in reference kernel does not count: it is slower than the tuned pieces."""
        kernel = self.own_kernel(call)
        return kernel is not None and not (kernel.name == "reference" and kernel.builtin)

    def _reaches_user(self, call: Inferred) -> bool:
        if kernel := self.own_kernel(call):
            return not kernel.builtin
        composite = composite_of(call.op, call.dtype.name)
        if composite is None or self.kernel(call) is None:
            return False
        return any(map(self._reaches_user, composite.calls(call, self.device) or ()))
