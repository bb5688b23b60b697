"""Layers with the arguments, state and results of torch's own. Each runs its op on its `place`."""

from typing import Any

import torch
from torch import nn

from placeops.registry import InvalidArgumentError

from .binding import problem_with
from .call import is_half_tensor
from .dispatch import refuse_scripting, run_op

_Y = ("y",)
_SMALL = torch.full((1,), 2**-7, dtype=torch.bfloat16, device="cpu")
_WIDE_EPSILON = bool(nn.functional.rms_norm(_SMALL, (1,)) > 0.5)
"""Does this torch give a 16-bit RMSNorm float32's epsilon by default? 2.6 does not."""


def _require_tensor(layer: nn.Module, input: Any) -> None:
    if not isinstance(input, torch.Tensor):
        raise InvalidArgumentError(f"{type(layer).__name__}: the input {problem_with(input)}.")


def _widened(weight: Any, x: Any) -> Any:
    """A 16-bit weight cast to a wider input's dtype, a mix that torch's RMSNorm allows."""
    is_narrow = weight is not None and is_half_tensor(weight) and x.itemsize > weight.itemsize
    return weight.to(x.dtype) if is_narrow else weight


def _first_axis(layer: Any, input: torch.Tensor) -> int:
    row = layer.normalized_shape
    if input.shape[-len(row) :] != row:
        raise InvalidArgumentError(
            f"{type(layer).__name__}: the input must end in the shape {row}, "
            f"got {tuple(input.shape)}."
        )
    return -len(row)


class _Layer(nn.Module):
    place: str | None = None
    __prepare_scriptable__ = staticmethod(refuse_scripting)

    # `swap` sets these two for a model's own class, whose settings may still be changed.
    _epsilon_names: tuple[str, ...] = ()
    _fixed_attributes: frozenset[str] = frozenset()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed_attributes and value != getattr(self, name, None):
            raise InvalidArgumentError(
                f"{type(self).__name__}: {name} was read by this module's forward before swap, "
                "and a change would be lost.\nSet it before you call swap."
            )
        for each in self._epsilon_names if name in self._epsilon_names else (name,):
            super().__setattr__(each, value)


class GroupNorm(_Layer, nn.GroupNorm):
    """`torch.nn.GroupNorm` on the op group_norm. A channels-last input is not copied."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _require_tensor(self, input)
        # At other ranks torch has no channels-last format, and callers expect a contiguous result.
        if input.ndim in (4, 5) and not input.is_contiguous():
            channels_last = input.movedim(1, -1)
            if input.stride(1) == 1 or channels_last.is_contiguous():
                return self._normalize(channels_last, "NHWC").movedim(-1, 1)
        return self._normalize(input, "NCHW")

    def _normalize(self, x: torch.Tensor, layout: str) -> torch.Tensor:
        attrs = {"groups": self.num_groups, "epsilon": self.eps, "data_layout": layout}
        inputs = x, _widened(self.weight, x), _widened(self.bias, x)
        return run_op("placeops::group_norm", *inputs, place=self.place, outputs=_Y, **attrs).y


class LayerNorm(_Layer, nn.LayerNorm):
    """`torch.nn.LayerNorm` on the op layer_norm."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _require_tensor(self, input)
        attrs = {"epsilon": self.eps, "begin_norm_axis": _first_axis(self, input)}
        inputs = input, _widened(self.weight, input), _widened(self.bias, input)
        return run_op("placeops::layer_norm", *inputs, place=self.place, outputs=_Y, **attrs).y


class RMSNorm(_Layer, nn.RMSNorm):
    """`torch.nn.RMSNorm` on the op rms_norm."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        _require_tensor(self, x)
        eps = self.eps
        if eps is None:
            eps = torch.finfo(torch.float32 if _WIDE_EPSILON and is_half_tensor(x) else x.dtype).eps
        attrs = {"epsilon": eps, "begin_norm_axis": _first_axis(self, x)}
        weight = _widened(self.weight, x)
        return run_op("placeops::rms_norm", x, weight, place=self.place, outputs=_Y, **attrs).y


class GELU(_Layer, nn.GELU):
    """`torch.nn.GELU` on the op gelu."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _require_tensor(self, input)
        if self.approximate not in ("none", "tanh"):
            got = self.approximate
            raise InvalidArgumentError(f"GELU: approximate must be 'none' or 'tanh', got {got!r}.")
        return run_op(
            "placeops::gelu", input, place=self.place, approximate=self.approximate == "tanh"
        )


class SiLU(_Layer, nn.SiLU):
    """`torch.nn.SiLU` on the op silu. No op works in place, so `inplace` costs copies."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _require_tensor(self, input)
        if not self.inplace:
            return run_op("placeops::silu", input, place=self.place)
        kept = input.clone() if input.requires_grad else input  # for the backward pass
        return input.copy_(run_op("placeops::silu", kept, place=self.place))


LAYERS: dict[type[nn.Module], type[nn.Module]] = {
    nn.GroupNorm: GroupNorm,
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
    nn.GELU: GELU,
    nn.SiLU: SiLU,
}
"""Our layers, keyed by the torch class that each replaces."""
