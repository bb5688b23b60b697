"""Runs samples, and holds compiled results to eager torch's, by the rule in docs/checking.md."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from placeops.registry import BackendUnavailableError

from ..trials.fault import Fault
from .suite import Call, leaves, mapped

Results: TypeAlias = dict[str, Any]
"""A call's outputs, its inputs after it, and their gradients."""

_ROUNDINGS = 8
_FEW_RUNS, _MANY_RUNS = 4, 30


def _copy(x: Any, change: Callable[[Any], Any]) -> Any:
    """With the same strides and offset, and all of its storage, which as_strided may read."""
    if not torch.is_tensor(x):
        return x
    if x.layout != torch.strided:
        return x.detach().clone()
    whole = x.new_empty(0).set_(x.untyped_storage())
    copy = change(whole.clone()).as_strided(x.shape, x.stride(), x.storage_offset())
    return copy.detach().requires_grad_(x.requires_grad)


def _computed(x: Any) -> Any:
    """torch itself takes the views that end a graph. A row-major copy is the back end's work."""
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided
    return x.clone(memory_format=torch.contiguous_format) if is_dense else x


def _apply(op: Callable[..., Any], calls: list[Any]) -> tuple[bool, list[list[Any]]]:
    outputs = [[_computed(x) for x in leaves(op(*args, **kwargs))] for args, kwargs in calls]
    return torch.compiler.is_compiling(), outputs


def run(
    op: Callable[..., Any],
    calls: Sequence[Call],
    compiler: dict[str, Any] | None = None,
    change: Callable[[Any], Any] = lambda x: x,
) -> list[Results]:
    """Run calls on copies of their inputs: eagerly, or as one graph with `compiler`'s options."""
    given = [mapped(functools.partial(_copy, change=change), tuple(x)) for x in calls]
    function: Any = _apply
    if compiler:
        torch.compiler.reset()
        function = torch.compile(_apply, fullgraph=True, dynamic=False, **compiler)
    is_compiled, outputs = function(op, given)
    if compiler and not is_compiled:
        raise BackendUnavailableError("torch.compile ran it eagerly; is it disabled?")
    inputs = [list(filter(torch.is_tensor, leaves(each))) for each in given]
    if tracked := [x for x in leaves(outputs) if torch.is_tensor(x) and x.requires_grad]:
        torch.autograd.backward(tracked, [change(_cotangent(x)) for x in tracked])
    return [
        {f"output {k}": x for k, x in enumerate(made)}
        | {f"input {k}": x for k, x in enumerate(read)}
        | {
            f"the gradient of input {k}": torch.zeros_like(x) if x.grad is None else x.grad
            for k, x in enumerate(read)
            if x.requires_grad and x.is_leaf
        }
        for made, read in zip(outputs, inputs, strict=True)
    ]


def _cotangent(x: Any) -> Any:
    """The same values in any run and dtype."""
    steps = torch.randint(1, 128, x.shape, generator=torch.Generator().manual_seed(0))
    return ((steps - 40.5) / 32).to(x.dtype)


def _widened(x: Any) -> Any:
    return x.double() if x.is_floating_point() else x


def _noisy(trial: int, x: Any) -> Any:
    """Off by up to eps. Equal values stay equal, and whole numbers are exact."""
    if not x.is_floating_point():
        return x
    noise = torch.sin(x.double().abs().log() * 1e5 * trial).nan_to_num() * (x != x.round())
    return (x * (1 + torch.finfo(x.dtype).eps * noise)).to(x.dtype)


class Reference:
    """What eager torch gives for a call."""

    def __init__(self, op: Callable[..., Any], call: Call, dtype: str) -> None:
        self.op, self.call, self._dtype = op, call, getattr(torch, dtype)
        state = torch.get_rng_state()
        (self.results,) = run(op, [call])
        self._others = functools.cache(self._run_others)
        self.is_random = not torch.equal(state, torch.get_rng_state())

    def _run_others(self, noisy_runs: int) -> list[Results]:
        """The results in float64 and for noisy inputs, as far as torch gives them."""
        narrow = self._dtype if self._dtype.is_floating_point else torch.float32
        wide = Call(*mapped(lambda x: torch.float64 if x is narrow else x, tuple(self.call)))
        found, usual = [], torch.get_default_dtype()
        with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
            undo.callback(torch.set_default_dtype, usual)
            torch.set_default_dtype(torch.float64)
            found += run(self.op, [wide], change=_widened)
        for trial in range(noisy_runs):
            with contextlib.suppress(Exception):
                found += run(self.op, [self.call], change=functools.partial(_noisy, trial + 1))
        return found

    def require_shapes(self, results: Results) -> None:
        for name in self.results | results:
            got, expected = (_kind(each.get(name)) for each in (results, self.results))
            if got != expected:
                raise Fault("shape", f"{name} is {got}, expected {expected}")

    def require_values(self, results: Results, rtol: float = 0, atol: float = 0) -> float:
        """Returns the worst error over its limit. `rtol` and `atol` are what kernels declare."""
        with contextlib.suppress(Fault):  # fewer runs give a tighter limit, and a cheaper one
            return self._worst(results, _FEW_RUNS, rtol, atol)
        return self._worst(results, _MANY_RUNS, rtol, atol)

    def _worst(self, results: Results, noisy_runs: int, rtol: float, atol: float) -> float:
        worst = 0.0
        for name, eager in self.results.items():
            if eager is None:
                continue
            got, eager = _dense(results[name]), _dense(eager)
            is_same = (got == eager) | (got.isnan() & eager.isnan())
            if is_same.all():
                continue
            errors, limit = (~is_same).double(), torch.zeros(eager.shape)
            if eager.is_floating_point():
                others = (_dense(each[name]) for each in self._others(noisy_runs) if name in each)
                runs = torch.stack([x.double() for x in (eager, *others) if x.shape == eager.shape])
                nearest = (got.double() - runs).abs().nan_to_num(torch.inf, torch.inf).amin(0)
                errors = nearest.where(eager.isfinite(), torch.inf).where(~is_same, 0)
                limit = _limit(runs, torch.finfo(eager.dtype), rtol, atol)
            ratios = (errors / limit).nan_to_num(torch.inf, torch.inf).where(errors != 0, 0)
            if (ratio := float(ratios.max())) > 1:
                at = tuple(map(int, torch.unravel_index(ratios.argmax(), ratios.shape)))
                raise Fault(
                    "gradient" if "gradient" in name else "values",
                    f"{name}{list(at)} is {got[at].item():.9g}, expected {eager[at].item():.9g}"
                    f" within {limit[at]:.2g}; {(ratios > 1).sum()} of {got.numel()} are wrong",
                )
            worst = max(worst, ratio)
        return worst


def _limit(runs: Any, info: Any, rtol: float, atol: float) -> Any:
    """A run that is far from the first has crossed a jump, which says nothing of rounding."""
    size, moves = runs[0].abs(), (runs - runs[0]).abs()
    spread = moves.where(moves <= info.eps**0.5 * size.clamp(min=1), 0).amax(0)
    rounding = (info.eps * size + spread).nan_to_num(0, 0, 0)
    typical = rounding[rounding > 0].median().nan_to_num()
    return _ROUNDINGS * (max(1, rtol / info.eps) * (rounding + typical) + atol) + info.tiny


def _dense(x: Any) -> Any:
    x = x.detach().to_dense() if torch.is_tensor(x) else torch.tensor(x)
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _kind(x: Any) -> str:
    return str(Call((x,), {})) if torch.is_tensor(x) else type(x).__name__
