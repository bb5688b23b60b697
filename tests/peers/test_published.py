"""Published torch models, exported with torch.onnx, against torch. They come from Hugging Face."""

import importlib

import numpy as np
import pytest

from placeops import load, to_numpy
from tests.support import ROOT, run_python

pytestmark = [pytest.mark.peers, pytest.mark.slow, pytest.mark.places("cpu", "npu", "gpu")]

GPT2 = """
module = exports.NextToken()
ids, prompt = torch.randint(50257, (3, 11)), torch.tensor([[464, 1266, 835]])
text = module.model.generate(prompt, max_new_tokens=6, do_sample=False)[0]
results = dict(ids=ids, logits=module(ids), text=text)
"""
UNET = """
from diffusers import DDIMScheduler
module, scheduler = exports.Denoiser(), DDIMScheduler()
scheduler.set_timesteps(3)
x = noise = torch.randn(1, 3, 32, 32)
for time in scheduler.timesteps:
    x = scheduler.step(module(x, time), time, x, use_clipped_model_output=True).prev_sample
results = dict(noise=noise, first=module(noise, torch.tensor([666.0])), picture=x)
"""


def exported(script, folder):
    """In a process of its own: transformers imports a package that our kernels/ would hide."""
    start = "import exports, numpy, torch\ntorch.manual_seed(0)\ntorch.set_grad_enabled(False)"
    end = "module.export('model.onnx')\nnumpy.savez('torch.npz', **results)"
    run_python(start + script + end, cwd=folder, timeout=1200, PYTHONPATH=ROOT / "examples")
    with np.load(folder / "torch.npz") as stored:
        return folder / "model.onnx", dict(stored)


@pytest.fixture(scope="module")
def gpt2(torch, tmp_path_factory):
    return exported(GPT2, tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module")
def unet(torch, tmp_path_factory):
    return exported(UNET, tmp_path_factory.mktemp("unet"))


def test_distilgpt2_generates_torch_s_text(place, gpt2):
    model, theirs = load(gpt2[0]), gpt2[1]
    logits = to_numpy(model.run([theirs["ids"]], place=place)["logits"])
    np.testing.assert_allclose(logits, theirs["logits"], rtol=1e-5)
    continued, text = (
        importlib.import_module("examples.generate").continued,
        theirs["text"].tolist(),
    )
    assert continued(model, text[:3], 6, place) == text


def test_the_unet_samples_diffusers_picture(place, unet):
    model, theirs = load(unet[0]), unet[1]
    first = to_numpy(model.run([theirs["noise"], [666]], place=place)["noise"])
    np.testing.assert_allclose(first, theirs["first"], rtol=0, atol=1e-4)
    picture = importlib.import_module("examples.diffusion").sample(model, theirs["noise"], 3, place)
    np.testing.assert_allclose(picture, theirs["picture"], rtol=0, atol=1 / 255)
