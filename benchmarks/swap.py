"""Times published torch models before and after `swap`, and prints a Markdown table."""

import argparse
import copy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from placeops.interop.torch import swap
from placeops.interop.torch.layers import LAYERS

from .tables import duration, print_header, print_row

_LANGUAGE_MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
_OWN_CLASSES = ("NewGELUActivation", "SiLUActivation", "LlamaRMSNorm")


class Run(NamedTuple):
    model: str
    label: str
    inputs: tuple[Any, ...]
    trains: bool


def runs_of(model: str) -> list[Run]:
    if model == "ddpm":
        sizes = [(1, False), (8, False), (4, True)]
        return [Run(model, f"{n} of 32x32", (torch.randn(n, 3, 32, 32), 500), x) for n, x in sizes]
    sizes = [(1, False), (256, False), (128, True)]
    return [Run(model, f"1x{n} tokens", (torch.randint(1000, (1, n)),), x) for n, x in sizes]


def pretrained(model: str) -> Any:
    # transformers and diffusers import a package that the repository's kernels/ would hide.
    sys.path[:] = [x for x in sys.path if Path(x).resolve() != Path(__file__).resolve().parents[1]]
    if model == "ddpm":
        from diffusers import UNet2DModel

        return UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False).eval()
    from transformers import AutoModel

    return AutoModel.from_pretrained(_LANGUAGE_MODELS[model], dtype=torch.float32).eval()


def step(module: Any, inputs: tuple[Any, ...], trains: bool) -> torch.Tensor:
    with torch.set_grad_enabled(trains):
        out = module(*inputs)
        out = out if isinstance(out, torch.Tensor) else out[0]
        if trains:
            module.zero_grad()
            out.backward(out.detach())
    return out.detach()


def swapped_calls(model: Any, run: Run) -> list[tuple[str, torch.Tensor]]:
    """The name of each of our layers that a pass calls, and its input."""
    calls: list[tuple[str, torch.Tensor]] = []
    hooks = [
        each.register_forward_pre_hook(lambda _, x, name=name: calls.append((name, x[0].clone())))
        for name, each in model.named_modules()
        if type(each) in LAYERS.values()
    ]
    step(model, run.inputs, trains=False)
    for hook in hooks:
        hook.remove()
    return [(name, x.requires_grad_(run.trains)) for name, x in calls]


def medians(functions: list[Callable[[], Any]], seconds: float) -> list[float]:
    """They take turns, so that each meets the same load. The first turn is not counted."""
    times: list[list[float]] = [[] for _ in functions]
    while len(times[0]) < 6 or sum(map(sum, times)) - times[0][0] - times[1][0] < seconds:
        for own, function in zip(times, functions, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [sorted(own[1:])[(len(own) - 1) // 2] for own in times]


def report(models: list[Any], run: Run, seconds: float) -> None:
    calls = swapped_calls(models[1], run)

    def layers_of(model: Any) -> Callable[[], Any]:
        own = [(model.get_submodule(name), x) for name, x in calls]
        return lambda: [step(layer, (x,), run.trains).shape for layer, x in own]

    whole = medians([lambda x=x: step(x, run.inputs, run.trains) for x in models], seconds)
    alone = medians(list(map(layers_of, models)), seconds / 4)
    before, after = (step(each, run.inputs, trains=False) for each in models)
    print_row(
        *(run.model, run.label, "training" if run.trains else "inference"),
        *(x for a, b in (whole, alone) for x in (duration(a), duration(b), f"{a / b:.2f}")),
        f"{(after - before).abs().max() / before.abs().max():.0e}",
    )


def main() -> None:
    names = ["ddpm", *_LANGUAGE_MODELS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.swap", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=6, help="for each row, at least")
    options = parser.parse_args()
    print_header(
        *("model", "input", "mode", "torch", "swapped", "ratio"),
        *("those layers in torch", "swapped", "ratio", "largest difference"),
    )
    for name in options.models:
        original = pretrained(name)
        own = {type(x) for x in original.modules() if type(x).__name__ in _OWN_CLASSES}
        models = [original, swap(copy.deepcopy(original), also=own)]
        for run in runs_of(name):
            report(models, run, options.seconds)


if __name__ == "__main__":
    main()
