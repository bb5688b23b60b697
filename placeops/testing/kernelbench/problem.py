"""Builds both models and the example from their files, at the sizes that scaling chose."""

import contextlib
import copy
import sys
from typing import Any

import torch

from placeops.registry import require

from .cost import OffCuda, moved
from .files import REFERENCE_NAMES, File, forget_shared_siblings
from .scaling import Scaler
from .sizes import Resize

_MOST_UNASKED = 2**28
"""The largest tensor that is allocated without --full-size."""


def _has_dropout(model: Any) -> bool:
    modules = model.modules()
    rates = (getattr(x, "p" if "Dropout" in type(x).__name__ else "dropout", 0) for x in modules)
    return any(isinstance(rate, int | float) and rate > 0 for rate in rates)


def _build(kind: Any, arguments: Any, seed: int, device: str) -> Any:
    torch.manual_seed(seed)
    model = kind(*copy.deepcopy(arguments))
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{type(model).__name__} is not a torch.nn.Module")
    return model.to(device)


def load(
    reference: File, kernel: File, seed: int, kept: set[int], full_size: bool
) -> tuple[Any, dict[str, Any], list[str]]:
    """ModelNew, the other arguments of `check_function`, and notes on what goes unchecked."""
    device, notes = "cuda" if torch.cuda.is_available() else "cpu", []
    mode = contextlib.nullcontext if device == "cuda" else OffCuda
    sys.path.insert(0, str(reference.path.parent))
    scaler = Scaler(reference, kept)
    sizes = scaler.full if full_size else scaler.choose()
    full, cost = scaler.cost(scaler.full), scaler.cost(sizes)
    require(
        full_size or cost.largest <= _MOST_UNASKED,
        f"cannot scale {reference.name} down: a tensor still has {cost.largest:,} elements.\n"
        "Give its sizes as integers outside its classes, or run it as it is with --full-size.",
    )
    if sizes != scaler.full:
        notes.append(f"the full sizes: {scaler.describe(sizes)} (see --keep-size, --full-size)")
    # A kernel's file often repeats the reference's constants, which must then change alike.
    resized = {k: (x, cost.constants[k]) for k, x in full.constants.items() if k in cost.constants}

    with reference.blamed("import"):
        torch.manual_seed(seed)
        names = reference.run(Resize(sizes).apply(reference.body), mode)
    reference.require_names(names, REFERENCE_NAMES)
    with reference.blamed("build Model of"), mode():
        arguments = names["get_init_inputs"]()
        model = _build(names["Model"], arguments, seed, device)
    with reference.blamed("get the inputs of"), mode():
        torch.manual_seed(seed + 1)  # or they would repeat the first weight
        if not isinstance(inputs := names["get_inputs"](), list | tuple):
            raise TypeError(f"get_inputs must return a list, not {type(inputs).__name__}")
        inputs = moved(tuple(inputs), device)

    forget_shared_siblings(reference.path.parent, kernel.path.parent)
    sys.path.insert(0, str(kernel.path.parent))
    with kernel.blamed("import"):
        torch.manual_seed(seed)
        names = kernel.run(kernel.body, resized=resized)
    kernel.require_names(names, ["ModelNew"])
    with kernel.blamed(f"build ModelNew{', at smaller sizes,' * (sizes != scaler.full)} of"):
        model_new = _build(names["ModelNew"], arguments, seed, device)
    if cost.has_dropout or _has_dropout(model):
        model, model_new = model.eval(), model_new.eval()
        notes.append("training mode: the Model has dropout, so both ran in eval mode")
    if device == "cpu" and "triton" in names:
        notes.append("compiled Triton: there is no GPU, so its interpreter ran the kernels")
    # check_function refuses a size that no input has, though it may have been one to scale.
    unseen = {x.value for x in sizes} | cost.given
    unseen -= {size for x in inputs if torch.is_tensor(x) for size in x.shape}
    # A problem's inner size of 1 is its point, as in a matrix-vector product. A batch's is not.
    ones = {1} & {size for x in inputs if torch.is_tensor(x) for size in x.shape[1:]}
    keep_sizes = sorted(kept - unseen | ones)
    arguments = {"reference": model, "examples": [inputs], "keep_sizes": keep_sizes}
    return model_new, arguments, notes
