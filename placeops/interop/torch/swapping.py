"""`swap`: gives a model's norms and activations the classes of our layers."""

import warnings
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from placeops.registry import Place, require
from placeops.registry.internal import brief, open_place, parse_place

from .equivalence import Form, form_of
from .layers import LAYERS

_Module = TypeVar("_Module", bound=nn.Module)


def swap(
    model: _Module, *, place: str | Place | None = None, also: Iterable[type[nn.Module]] = ()
) -> _Module:
    """Run a model's GroupNorm, LayerNorm, RMSNorm, GELU and SiLU modules on our ops.

    The modules stay the same objects, with their parameters and hooks. Returns the model.
    Most models gain no speed by it; `torch.compile(model, backend="placeops")` runs all of one.

    Args:
        place: Where those ops run. By default, on their inputs' device.
        also: The model's own classes that compute one of the five. Each module is run on samples
            to find which. If one computes none of them, that is an error, and nothing is changed.
    """
    require(isinstance(model, nn.Module), f"swap takes a torch.nn.Module, got {brief(model)}.")
    named = list(also) if isinstance(also, Iterable) and not isinstance(also, str) else [also]
    for each in named:
        is_class = isinstance(each, type) and issubclass(each, nn.Module)
        require(is_class, f"swap: also takes classes of modules, got {brief(each)}.")
    if place is not None:
        open_place(parse_place(place))
    forms: dict[nn.Module, Form] = {}
    for path, module in model.named_modules():
        if type(module) in LAYERS:
            if not getattr(module, "inplace", False):  # a copy would make that one slower
                forms[module] = Form(type(module), {})
        elif type(module) in named:
            forms[module] = form_of(module, path)
    for module, form in forms.items():
        form.give_to(module, LAYERS[form.kind])
        names = ("eps", form.epsilon_name) if form.epsilon_name else ()
        vars(module).update(_epsilon_names=names, _fixed_attributes=form.fixed)
    layers = [x for x in model.modules() if isinstance(x, tuple(LAYERS.values()))]
    for module in layers:
        vars(module)["place"] = None if place is None else str(place)
    if not layers:
        warnings.warn(
            "swap found no GroupNorm, LayerNorm, RMSNorm, GELU or SiLU, so it gains nothing.\n"
            "Name the model's own classes in `also`, or use torch.compile(backend='placeops').",
            stacklevel=2,
        )
    return model
