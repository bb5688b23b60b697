"""Exports published torch models with torch.onnx, for generate.py, diffusion.py and the benchmark.

    python examples/exports.py smollm2 smollm2.onnx
    python examples/exports.py distilgpt2 distilgpt2.onnx
    python examples/exports.py ddpm unet.onnx

It needs torch, onnxscript, transformers and diffusers. Running the files needs none of those.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

DISTILGPT2, DDPM = "distilbert/distilgpt2", "google/ddpm-cifar10-32"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class CachedDecoder(torch.nn.Module):
    """From new token ids and a cache of keys and values, to the next logits and the longer cache.

    Each layer's keys and values are [batch, heads, past, head size]. For a prompt, past is 0.
    """

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> Any:
        from transformers import DynamicCache

        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(input_ids, past_key_values=cache, logits_to_keep=1).logits[:, 0]
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    def export(self, path: Path) -> None:
        config = self.model.config
        names = [f"{k}.{x}" for k in range(config.num_hidden_layers) for x in ("key", "value")]
        # torch.export would take an example's size of 0 or 1 for a constant.
        past = [torch.zeros(2, config.num_key_value_heads, 7, config.head_dim) for _ in names]
        example = torch.zeros(2, 5, dtype=torch.int64), past
        sizes = {
            "input_ids": {0: "batch", 1: "tokens"},
            "past": [{0: "batch", 2: "past"}] * len(names),
        }
        inputs = ["input_ids", *(f"past.{name}" for name in names)]
        _export(self, example, path, sizes, ["logits", *(f"present.{x}" for x in names)], inputs)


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
        _export(self, (torch.zeros(2, 5, dtype=torch.int64),), path, sizes, ["logits"])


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
        _export(self, (torch.zeros(2, 3, 32, 32), torch.ones(1)), path, sizes, ["noise"])


def _export(
    module: Any,
    example: Any,
    path: Path,
    sizes: dict[str, Any],
    outputs: list[str],
    inputs: list[str] | None = None,
) -> None:
    names = {"input_names": inputs, "output_names": outputs}
    torch.onnx.export(module.eval(), example, path, dynamic_shapes=sizes, verbose=False, **names)


MODELS = {"smollm2": CachedDecoder, "distilgpt2": NextToken, "ddpm": Denoiser}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    MODELS[options.model]().export(options.file)
