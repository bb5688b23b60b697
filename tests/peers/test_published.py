"""Published torch models, exported with torch.onnx, against torch. They come from Hugging Face."""

import importlib
import warnings

import numpy as np
import pytest

from placeops import load, to_numpy
from tests.support import randn

pytestmark = [pytest.mark.peers, pytest.mark.slow, pytest.mark.places("cpu", "npu", "gpu")]


def exported(name, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = importlib.import_module("examples.exports").MODELS[name]()
        module.export(folder / "model.onnx")
    return module, folder / "model.onnx"


@pytest.fixture(scope="module")
def gpt2(torch, tmp_path_factory):
    return exported("distilgpt2", tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module")
def unet(torch, tmp_path_factory):
    return exported("ddpm", tmp_path_factory.mktemp("unet"))


def test_distilgpt2_generates_torch_s_text(place, torch, gpt2):
    module, model = gpt2[0], load(gpt2[1])
    ids = np.random.default_rng(0).integers(50257, size=(3, 11))
    with torch.no_grad():
        expected = module(torch.tensor(ids)).numpy()
        text = module.model.generate(
            torch.tensor([[464, 1266, 835]]), max_new_tokens=6, do_sample=False
        )
    np.testing.assert_allclose(
        to_numpy(model.run([ids], place=place)["logits"]), expected, rtol=1e-5
    )
    continued = importlib.import_module("examples.generate").continued
    assert continued(model, [464, 1266, 835], 6, place) == text[0].tolist()


def test_the_unet_samples_diffusers_picture(place, torch, unet):
    module, model, noise = unet[0], load(unet[1]), randn(1, 3, 32, 32)
    scheduler = importlib.import_module("diffusers").DDIMScheduler()
    scheduler.set_timesteps(3)
    with torch.no_grad():
        x = torch.tensor(noise)
        first = module(x, torch.tensor([666.0])).numpy()
        for time in scheduler.timesteps:
            x = scheduler.step(module(x, time), time, x, use_clipped_model_output=True).prev_sample
    ours = model.run([noise, [666]], place=place)["noise"]
    np.testing.assert_allclose(to_numpy(ours), first, rtol=0, atol=1e-4)
    picture = importlib.import_module("examples.diffusion").sample(model, noise, 3, place)
    np.testing.assert_allclose(picture, x.numpy(), rtol=0, atol=1 / 255)
