"""The two judges that do not use the checker: `assert_close`, and a rerun against float64."""

import contextlib
import copy
import ctypes
import inspect
import math
import multiprocessing
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .entry import Function, Subject

_TOLERANCE = 1e-3
_ROUNDING = 8 * torch.finfo(torch.float32).eps
_SECONDS_TO_HANG = 60


class Inputs(NamedTuple):
    arguments: tuple[Any, ...]
    cotangents: Mapping[str, Tensor] | None = None
    """By the name of their output. None draws them."""
    parameters: Mapping[str, Tensor] | None = None


class Run(NamedTuple):
    results: dict[str, Tensor]
    """Outputs and gradients."""
    arguments: tuple[Any, ...]
    """As the call left them."""
    written: list[str]
    """The arguments and cotangents that changed."""


class Decision(NamedTuple):
    is_real: bool
    reason: str


def _flat(value: Any, name: str) -> dict[str, Tensor]:
    if isinstance(value, tuple | list):
        parts = [_flat(each, f"{name}[{i}]") for i, each in enumerate(value)]
        return {key: x for part in parts for key, x in part.items()}
    if isinstance(value, np.ndarray | np.generic):
        return {name: torch.from_numpy(np.array(value))}
    return {name: value} if isinstance(value, Tensor) else {}


def _copied(x: Any, widens: bool) -> Any:
    """`deepcopy` keeps a tensor's strides and gaps, on which a fault may depend."""
    if not isinstance(x, Tensor):
        return copy.deepcopy(x)
    own = copy.deepcopy(x.detach())
    return (own.double() if widens and x.is_floating_point() else own).requires_grad_(
        x.requires_grad
    )


def _names(function: Function, count: int) -> list[str]:
    """Of the first `count` parameters, or of all if it takes fewer."""
    if isinstance(function, ctypes._CFuncPtr | nn.Module):
        return [f"argument {i}" for i in range(count)]
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind == each.VAR_POSITIONAL for each in parameters):
        return [f"argument {i}" for i in range(count)]
    return [each.name for each in parameters if each.kind != each.KEYWORD_ONLY][:count]


def _changed(before: Any, after: Any) -> bool:
    if isinstance(before, Tensor):
        return not torch.allclose(before.to(after.dtype), after, 0, 0, equal_nan=True)
    return isinstance(before, np.ndarray) and before.tobytes() != after.tobytes()


def run(function: Function, inputs: Inputs, *, widens: bool = False) -> Run:
    """Calls it on copies of the inputs, and differentiates whatever requires grad."""
    names = _names(function, len(inputs.arguments))
    given = dict(zip(names, inputs.arguments, strict=False))
    own = {name: _copied(x, widens) for name, x in given.items()}
    arguments, state = tuple(own.values()), {}
    if isinstance(function, nn.Module):
        for name, x in function.state_dict(keep_vars=True).items():
            values = (inputs.parameters or {}).get(name, x)
            state[name] = _copied(values, widens).requires_grad_(x.requires_grad)
        out = torch.func.functional_call(function, state, arguments)
    elif isinstance(function, ctypes._CFuncPtr):
        out = function(*(x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments))
    else:
        out = function(*arguments)
    outputs = _flat(out, "out")
    results = {name: x.detach().clone() for name, x in outputs.items()}
    leaves = {k: x for k, x in (own | state).items() if getattr(x, "requires_grad", False)}
    tracked = {name: x for name, x in outputs.items() if x.requires_grad}
    if inputs.cotangents is not None:
        tracked = {name: x for name, x in tracked.items() if name in inputs.cotangents}
    for seed, (name, x) in enumerate(tracked.items()):
        drawn = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
        key = f"{name}.cotangent"
        given[key] = drawn.to(x.dtype) if inputs.cotangents is None else inputs.cotangents[name]
        own[key] = _copied(given[key], widens)
    if leaves and tracked:
        cotangents = [own[f"{name}.cotangent"] for name in tracked]
        gradients = torch.autograd.grad(
            list(tracked.values()), list(leaves.values()), cotangents, materialize_grads=True
        )
        # By position, since the two sides may name their parameters differently.
        labels = [f"argument {names.index(k)}" if k in names else k for k in leaves]
        results |= {f"gradient of {k}": x for k, x in zip(labels, gradients, strict=True)}
    return Run(results, arguments, [name for name in given if _changed(given[name], own[name])])


def _declared(subject: Subject) -> list[str]:
    names = _names(subject.kernel, len(subject.example))
    return [names[x] if isinstance(x, int) else x for x in subject.options.get("writes", ())]


def assert_close_objection(subject: Subject) -> str | None:
    """What `assert_close` says of the example, with the reference in the example's dtypes."""
    inputs = Inputs(subject.example)
    actual, expected = run(subject.kernel, inputs), run(subject.reference, inputs)
    found, wanted = list(actual.results.values()), list(expected.results.values())
    if not found:  # its results are the arguments that it writes
        names = _names(subject.kernel, len(subject.example))
        places = [names.index(name) for name in _declared(subject)]
        found = [torch.from_numpy(actual.arguments[i]) for i in places]
        wanted = wanted or [torch.from_numpy(expected.arguments[i]) for i in places]
    try:
        torch.testing.assert_close(found, wanted)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


def _largest(x: Tensor) -> float:
    return float(x.abs().max()) if x.numel() else 0.0


def _largest_result(exact: Run) -> float:
    """One scale for all results: a gradient that is all cancellation has none of its own."""
    return max(_largest(x[x.isfinite()]) for x in exact.results.values())


def _errors(found: Run, exact: Run) -> dict[str, float]:
    """Each result's largest error where float64 is finite. It is inf for a NaN there, and for an
    output that hides float64's NaN."""
    errors = {}
    for name, x in exact.results.items():
        own = found.results.get(name)
        is_misshapen = own is None or own.shape != x.shape
        if is_misshapen or (name.startswith("out") and (x.isnan() & own.isfinite()).any()):
            errors[name] = math.inf
        else:
            error = (own.double() - x)[x.isfinite()]
            errors[name] = _largest(error.nan_to_num(math.inf, math.inf, math.inf))
    return errors


def decide(subject: Subject, inputs: Inputs) -> Decision:
    """Is a torch kernel really wrong on these inputs?"""
    try:
        exact = run(subject.reference, inputs, widens=True)
    except Exception as error:
        return Decision(False, f"the float64 reference raises {error!r:.200}")
    try:
        found = run(subject.kernel, inputs)
    except Exception as error:
        return Decision(True, f"it raises {error!r:.200}")
    if undeclared := [name for name in found.written if name not in _declared(subject)]:
        return Decision(True, f"it writes to {', '.join(undeclared)}")
    largest = _largest_result(exact)
    # Shrinking may leave only a result near 0, as in GELU's tail, where any rounding looks large.
    usual = _largest_result(run(subject.reference, Inputs(subject.example), widens=True))
    limit = max(_TOLERANCE * largest, _ROUNDING * usual)
    name, error = max(_errors(found, exact).items(), key=lambda pair: pair[1])
    if error == math.inf:
        reason = f"{name} is misshapen, or finite where float64 is not, or the other way round"
    else:
        reason = f"{name} errs by {error:.3g} for a limit of {limit:.3g}"
        reason += f", and the largest float64 result is {largest:.3g}"
    # For the reader only. If it is as large, float32 is to blame rather than this kernel.
    with contextlib.suppress(Exception):
        own = _errors(run(subject.reference, inputs), exact)[name]
        reason += f" (the reference in float32 errs by {own:.3g})"
    return Decision(error > limit, reason)


def decide_crash(subject: Subject, inputs: Inputs) -> Decision:
    """As `decide`, after a trial in a child, for inputs that are said to end the process."""
    child = multiprocessing.get_context("fork").Process(target=decide, args=(subject, inputs))
    child.start()
    child.join(_SECONDS_TO_HANG)
    if child.exitcode is None:
        child.kill()
        child.join()
        return Decision(True, f"it has not returned after {_SECONDS_TO_HANG} s")
    if child.exitcode < 0:
        return Decision(True, f"it dies of signal {-child.exitcode}")
    return decide(subject, inputs)
