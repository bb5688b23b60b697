"""What the passes ask of a place: which kernel would run a call, and whose that is."""

from collections.abc import Collection, Hashable

from placeops.registry import (
    Kernel,
    Place,
    TensorMeta,
    Trait,
    as_dtype,
    get_backend,
    get_op,
    size_hint,
)
from placeops.registry.internal import (
    FLOAT32,
    Inferred,
    composite_of,
    infer,
    kernels_of_device,
    lacking,
    own_kernels,
    select,
)

from .ir import Instruction, call_at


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

    def runs(self, call: Inferred, like: Instruction) -> bool:
        """Whether it has a kernel for the call, of the variant that the instruction asks for."""
        if like.variant:
            return bool(select(call_at(call, size_hint), self.device, like.variant).kernel)
        return bool(self.kernel(call))

    def narrowed(self, call: Inferred, like: Instruction) -> Inferred | None:
        """A float32 call as the place would run it in the instruction's precision, if it can."""
        if not (narrow := narrow_call(call, like)):
            return None
        if call.op is get_op("placeops::matmul") and not like.variant:
            widening = narrow._replace(op=get_op("placeops::widening_matmul"), outputs=call.outputs)
            if self.own_kernel(widening):
                return widening
        return narrow if self.runs(narrow, like) else None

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


def narrow_call(call: Inferred, like: Instruction) -> Inferred | None:
    """A float32 call in the instruction's precision. An input that may stay float32 does so."""
    op = call.op
    if like.precision in (None, "float32") or like.precision not in op.dtypes:
        return None
    dtype, attrs = as_dtype(like.precision), call.attrs
    if op.builtin and attrs.get("dtype") == "float32":  # a cast, a fill or a range
        attrs = attrs | {"dtype": dtype.name}
    elif call.dtype != FLOAT32:
        return None
    inputs = tuple(
        TensorMeta(x.shape, dtype)
        if x
        and x.dtype == FLOAT32
        and (k == op.key_position or FLOAT32 not in slot.dtype.allowed(dtype))
        else x
        for k, (slot, x) in enumerate(zip(op.inputs, call.inputs, strict=True))
    )
    narrow = infer(op, inputs, attrs)
    outputs = zip(call.outputs, narrow.outputs, strict=True)
    return narrow._replace(outputs=tuple(old and new for old, new in outputs))
