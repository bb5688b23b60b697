"""Times published torch models: eager, under Inductor, by our back end, and after `swap`."""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from placeops.interop.torch import swap

from .tables import duration, print_header, print_row

_OWN_CLASSES = ("NewGELUActivation", "SiLUActivation", "GELUActivation", "LlamaRMSNorm")
CONTENDERS = ("eager", "Inductor", "placeops", "swap")


class Run(NamedTuple):
    hub_name: str
    kind: str
    """The class that loads it."""
    label: str
    inputs: Callable[[], dict[str, Any]]
    mode: str = "inference"


def _images(count: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(count, 3, 224, 224)}


def _tokens(*shape: int, names: str = "input_ids") -> dict[str, Any]:
    return dict.fromkeys(names.split(), torch.randint(1000, 2000, shape))


_LANGUAGE, _IMAGE = "AutoModelForCausalLM", "AutoModelForImageClassification"
_RESNET, _SMOLLM2 = "microsoft/resnet-50", "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = {
    "resnet50": Run(_RESNET, _IMAGE, "1 of 224x224", lambda: _images(1)),
    "vit": Run("google/vit-base-patch16-224", _IMAGE, "1 of 224x224", lambda: _images(1)),
    "bert": Run("google-bert/bert-base-uncased", "AutoModel", "1x128", lambda: _tokens(1, 128)),
    "t5": Run(
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        "1x128",
        lambda: _tokens(1, 128, names="input_ids decoder_input_ids"),
    ),
    "whisper": Run(
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        "30 s, 32 tokens",
        lambda: (
            {"input_features": torch.randn(1, 80, 3000)} | _tokens(1, 32, names="decoder_input_ids")
        ),
    ),
    "smollm2": Run(_SMOLLM2, _LANGUAGE, "16 + 16 tokens", lambda: _tokens(1, 16), "generate"),
    "distilgpt2": Run(
        "distilbert/distilgpt2",
        _LANGUAGE,
        "2x128",
        lambda: _tokens(2, 128, names="input_ids labels"),
        "training",
    ),
    "ddpm": Run(
        "google/ddpm-cifar10-32",
        "UNet2DModel",
        "4 of 32x32",
        lambda: {"sample": torch.randn(4, 3, 32, 32), "timestep": torch.tensor(500)},
        "training",
    ),
}


def pretrained(run: Run) -> Any:
    # transformers and diffusers import a package that the repository's kernels/ would hide.
    sys.path[:] = [x for x in sys.path if Path(x).resolve() != Path(__file__).resolve().parents[1]]
    if run.kind == "UNet2DModel":
        from diffusers import UNet2DModel

        return UNet2DModel.from_pretrained(run.hub_name, low_cpu_mem_usage=False).eval()
    import transformers

    return getattr(transformers, run.kind).from_pretrained(run.hub_name, dtype=torch.float32).eval()


def step_of(model: Any, contender: str, run: Run, inputs: dict[str, Any]) -> Callable[[], Any]:
    """Training is a forward pass, a backward pass and a step of SGD, with no dropout."""
    model = copy.deepcopy(model)
    if contender == "swap":
        swap(model, also={type(x) for x in model.modules() if type(x).__name__ in _OWN_CLASSES})
    elif contender != "eager":
        model.forward = torch.compile(model.forward, backend=contender.lower())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> Any:
        if run.mode == "generate":
            lengths = dict.fromkeys(["min_new_tokens", "max_new_tokens"], 16)
            return model.generate(**inputs, **lengths, do_sample=False).float()
        with torch.set_grad_enabled(run.mode == "training"):
            out = model(**inputs)[0]
        if run.mode == "training":
            optimizer.zero_grad()
            out.square().mean().backward()
            optimizer.step()
        return out.detach()

    return step


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), function()
    return time.perf_counter() - start, result


def report(name: str, contenders: list[str], seconds: float) -> None:
    """They take turns, so that each meets the same load. The first three turns do not count."""
    torch.compiler.reset()
    torch.manual_seed(0)
    model, inputs = pretrained(run := RUNS[name]), run.inputs()
    steps = {each: step_of(model, each, run, inputs) for each in contenders}
    firsts = {each: timed(step) for each, step in steps.items()}
    times: dict[str, list[float]] = {each: [] for each in steps}
    while len(times["eager"]) < 7 or sum(sum(x[2:]) for x in times.values()) < seconds:
        for each, step in steps.items():
            times[each].append(timed(step)[0])
    medians = {each: statistics.median(x[2:]) for each, x in times.items()}
    peer = min(medians[each] for each in contenders if each in CONTENDERS[:2])
    ours, wanted = firsts["placeops"][1], firsts["eager"][1]
    print_row(
        *(name, run.label, run.mode, *map(duration, medians.values())),
        f"{peer / medians['placeops']:.2f}",
        f"{(ours - wanted).abs().max() / wanted.abs().max():.0e}",
        duration(firsts["placeops"][0]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--without", nargs="+", choices=["Inductor", "swap"], default=[])
    parser.add_argument("--seconds", type=float, default=10, help="for each row, at least")
    options = parser.parse_args()
    contenders = [each for each in CONTENDERS if each not in options.without]
    print_header("model", "input", "mode", *contenders, "ratio", "largest difference", "first call")
    for name in options.models:
        report(name, contenders, options.seconds)


if __name__ == "__main__":
    main()
