"""`swap`: gives a model's norms and activations the classes of our layers."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import torch
from torch import nn

from placeops.registry import InvalidArgumentError, Place, reason_of, require
from placeops.registry.internal import brief, open_place, parse_place

from .layers import LAYERS

_Module = TypeVar("_Module", bound=nn.Module)
_Form: TypeAlias = tuple[type[nn.Module], dict[str, Any]]
"""One of torch's classes, and the attributes that a module lacks to be one."""

_EPSILON_NAMES = ("eps", "variance_epsilon", "epsilon")


def swap(
    model: _Module, *, place: str | Place | None = None, also: Iterable[type[nn.Module]] = ()
) -> _Module:
    """Run a model's GroupNorm, LayerNorm, RMSNorm, GELU and SiLU modules on our ops.

    The modules stay the same objects, with their parameters and hooks. Returns the model.

    Args:
        place: Where those ops run. By default, on their inputs' device.
        also: The model's own classes that compute one of the five. Each module is run on a sample
            to find which. If one computes none of them, that is an error, and nothing is changed.
    """
    require(isinstance(model, nn.Module), f"swap takes a torch.nn.Module, got {brief(model)}.")
    named = list(also) if isinstance(also, Iterable) and not isinstance(also, str) else [also]
    for each in named:
        is_class = isinstance(each, type) and issubclass(each, nn.Module)
        require(is_class, f"swap: also takes classes of modules, got {brief(each)}.")
    if place is not None:
        open_place(parse_place(place))
    forms: dict[nn.Module, _Form] = {}
    for path, module in model.named_modules():
        if type(module) in LAYERS:
            if not getattr(module, "inplace", False):  # a copy would make that one slower
                forms[module] = type(module), {}
        elif type(module) in named:
            forms[module] = _form_of(module, path)
    for module, (kind, attributes) in forms.items():
        _become(module, LAYERS[kind], attributes)
    for module in model.modules():
        if isinstance(module, tuple(LAYERS.values())):
            vars(module)["place"] = None if place is None else str(place)
    return model


def _become(module: nn.Module, kind: type[nn.Module], attributes: dict[str, Any]) -> None:
    module.__class__ = kind
    for name, value in attributes.items():
        setattr(module, name, value)


def _candidates(module: Any) -> Iterator[_Form]:
    parameters = dict(module.named_parameters())
    if not parameters:
        yield nn.SiLU, {"inplace": False}
        yield from ((nn.GELU, {"approximate": each}) for each in ("none", "tanh"))
    eps = next((getattr(module, x) for x in _EPSILON_NAMES if hasattr(module, x)), None)
    if "weight" in parameters and parameters.keys() <= {"weight", "bias"} and eps is not None:
        shape = tuple(module.weight.shape)
        common = {"eps": float(eps)} | ({} if "bias" in parameters else {"bias": None})
        row = common | {"normalized_shape": shape, "elementwise_affine": True}
        yield from ((kind, row) for kind in (nn.LayerNorm, nn.RMSNorm))
        if hasattr(module, "num_groups"):
            yield nn.GroupNorm, common | {"num_channels": shape[0], "affine": True}


def _agree(trial: nn.Module, kind: Any, attributes: dict[str, Any]) -> bool:
    """Does the module compute what torch's `kind` does, in both modes and at several ranks?"""
    _become(twin := copy.deepcopy(trial), kind, attributes)
    row = getattr(getattr(trial, "weight", None), "shape", (64,))
    for others, is_training in [((), False), ((3,), True), ((2, 3), False)]:
        shape = (*row, *others, 2) if kind is nn.GroupNorm else (*others, *row)
        x = torch.randn(4, *shape, device="cpu", dtype=torch.float32) + 0.5
        # The spreads run from where epsilon matters to where a clipped activation would show.
        x *= x.new_tensor([1e-3, 0.1, 1, 30]).view(-1, *[1] * len(shape))
        found, expected = trial.train(is_training).forward(x.clone()), kind.forward(twin, x)
        if found.shape != expected.shape or not torch.allclose(found, expected, 1e-5, 1e-5):
            return False
    return True


def _form_of(module: nn.Module, path: str) -> _Form:
    """The torch layer that a module computes, found by trying a copy with random parameters."""
    label, why = f"{path or 'the model'} ({type(module).__name__})", "it computes none of them"
    trial = copy.deepcopy(module).to_empty(device="cpu").float().requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for parameter in trial.parameters():
            parameter.normal_()
        for form in () if any(True for _ in trial.buffers()) else _candidates(trial):
            try:
                if _agree(trial, *form):
                    return form
            except Exception as error:  # whatever a foreign forward raises
                why = f"a trial failed: {reason_of(error)}"
    raise InvalidArgumentError(
        f"swap: {label} cannot become a GroupNorm, LayerNorm, RMSNorm, GELU or SiLU; {why}.\n"
        f"A norm needs a parameter `weight`, and its epsilon as {' or '.join(_EPSILON_NAMES)}."
    )
