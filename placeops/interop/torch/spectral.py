"""`spectral_norm`, with the arguments, state and results of torch's."""

from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from placeops.registry import is_integer, require
from placeops.registry.internal import brief

from .dispatch import run_op

_Module = TypeVar("_Module", bound=nn.Module)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_FIRST_ITERATIONS = 15  # as many as torch makes, so that a seed gives the same state


def spectral_norm(
    module: _Module,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _Module:
    """`torch.nn.utils.parametrizations.spectral_norm` on the op spectral_norm.

    From now on the module's tensor `name` is divided by its largest singular value. `dim` gives
    the matrix's rows: by default 0, or 1 for a transposed convolution. Returns the module.
    """
    weight = getattr(module, name, None)
    require(
        isinstance(weight, torch.Tensor),
        f"spectral_norm: {type(module).__name__} has no parameter or buffer {brief(name)}.",
    )
    if dim is None:
        dim = 1 if isinstance(module, _TRANSPOSED) else 0
    parametrization = _SpectralNorm(weight, n_power_iterations, dim, eps)
    parametrize.register_parametrization(module, name, parametrization)
    return module


class _SpectralNorm(nn.Module):
    def __init__(self, weight: torch.Tensor, n_power_iterations: int, dim: int, eps: float) -> None:
        super().__init__()
        require(
            is_integer(dim) and -weight.ndim <= dim < weight.ndim,
            f"spectral_norm: dim must be an axis of shape {tuple(weight.shape)}, got {brief(dim)}.",
        )
        require(
            is_integer(n_power_iterations) and n_power_iterations > 0,
            "spectral_norm: n_power_iterations must be a positive integer, "
            f"got {brief(n_power_iterations)}.",
        )
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim % weight.ndim, eps
        if weight.ndim > 1:
            matrix = weight.detach().movedim(self.dim, 0).flatten(1)
            for name, size in zip(("_u", "_v"), matrix.shape, strict=True):
                self.register_buffer(name, matrix.new_empty(size).normal_())
            self._divide(matrix, _FIRST_ITERATIONS)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        if weight.ndim == 1:  # its one singular value is its length
            return nn.functional.normalize(weight, dim=0, eps=self.eps)
        rows_first = weight.movedim(self.dim, 0)
        matrix = self._divide(rows_first.flatten(1), self.n_power_iterations * self.training)
        out = matrix.view(rows_first.shape).movedim(0, self.dim)
        # A convolution takes its memory format from its weight's strides.
        return out if out.stride() == weight.stride() else torch.empty_like(weight).copy_(out)

    def right_inverse(self, weight: torch.Tensor) -> torch.Tensor:
        """Lets `module.weight = value` set the tensor that is normalized."""
        return weight

    def _divide(self, matrix: torch.Tensor, iterations: int) -> torch.Tensor:
        # torch updates u first and the op v, so the op gets the transpose, with the two swapped.
        # torch's eps is a floor under each norm. The op's is added, so 0 is what agrees with it.
        out, v, u = run_op(
            "placeops::spectral_norm",
            matrix,
            self._v,
            self._u,
            dim=1,
            power_iters=iterations,
            eps=0.0,
        )
        if iterations:
            # In place, for DataParallel. Earlier calls saved their own outputs, not these buffers.
            self._u.copy_(u)
            self._v.copy_(v)
        return out
