"""Exports two published torch models with torch.onnx, for generate.py and diffusion.py.

    python examples/exports.py distilgpt2 distilgpt2.onnx
    python examples/exports.py ddpm unet.onnx

It needs torch, onnxscript, transformers and diffusers. Running the files needs none of those.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

DISTILGPT2, DDPM = "distilbert/distilgpt2", "google/ddpm-cifar10-32"


class NextToken(torch.nn.Module):
    """From token ids to the logits of the one after them."""

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(DISTILGPT2)

    def forward(self, input_ids: torch.Tensor) -> Any:
        return self.model(input_ids, use_cache=False, logits_to_keep=1).logits[:, 0]

    def export(self, path: Path) -> None:
        sizes = {"input_ids": {0: "batch", 1: "tokens"}}
        _export(self, (torch.zeros(2, 5, dtype=torch.int64),), path, sizes, "logits")


class Denoiser(torch.nn.Module):
    """From noisy pictures and the number of a step to the noise in them."""

    def __init__(self) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        self.unet = UNet2DModel.from_pretrained(DDPM, low_cpu_mem_usage=False)

    def forward(self, sample: torch.Tensor, step: torch.Tensor) -> Any:
        return self.unet(sample, step).sample

    def export(self, path: Path) -> None:
        sizes = {"sample": {0: "batch"}, "step": {}}
        _export(self, (torch.zeros(2, 3, 32, 32), torch.ones(1)), path, sizes, "noise")


def _export(module: Any, example: Any, path: Path, sizes: dict[str, Any], output: str) -> None:
    torch.onnx.export(
        module.eval(), example, path, dynamic_shapes=sizes, output_names=[output], verbose=False
    )


MODELS = {"distilgpt2": NextToken, "ddpm": Denoiser}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    MODELS[options.model]().export(options.file)
