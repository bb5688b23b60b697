"""Whole training steps, against torch in float64."""

import numpy as np
import pytest

import placeops
from examples import train
from examples.toy_device.toy_device import ToyBackend
from placeops import run_op, to_numpy, value_and_grad
from tests.support import ROOT, randn, run_python

STEPS = 60


@pytest.mark.thorough
def test_the_example_learns():
    lines = run_python(
        "import runpy, sys; sys.argv[1:] = ['--place', 'npu']\n"
        f"runpy.run_path({str(ROOT / 'examples' / 'train.py')!r}, run_name='__main__')"
    ).splitlines()
    assert float(lines[-1].split()[-1]) < 0.05 < 0.5 < float(lines[0].split()[-1])


@pytest.fixture(scope="module")
def torch_losses(torch):
    functional = torch.nn.functional
    p = {
        x: torch.tensor(y).double().requires_grad_() for x, y in train.initial_parameters().items()
    }
    points, targets = (torch.tensor(each).double() for each in train.spirals())
    losses = []
    for number in range(STEPS):
        hidden = functional.silu(points @ p["w1"] + p["b1"]) @ p["w2"]
        hidden = functional.group_norm(hidden, train.GROUPS, p["scale"], p["bias"])
        loss = (((functional.gelu(hidden) @ p["w3"]).softmax(-1) - targets) ** 2).sum(1).mean()
        gradients = dict(zip(p, torch.autograd.grad(loss, list(p.values())), strict=True))
        p = {name: p[name] - train.rate_at(number) * gradients[name] for name in p}
        losses.append(loss.item())
    return losses


@pytest.mark.peers
def test_the_loss_follows_torch(place, torch_losses):
    np.testing.assert_allclose(list(train.train(place, STEPS)), torch_losses, rtol=1e-3)


@pytest.mark.peers
def test_the_loss_follows_torch_on_the_example_device(scratch_registry, torch_losses):
    placeops.register_backend(ToyBackend())
    np.testing.assert_allclose(list(train.train("toy", STEPS)), torch_losses, rtol=1e-3)


@pytest.mark.peers
def test_a_gradient_penalty_matches_torch(place, torch):
    x, u, v = randn(5, 6), randn(6, seed=1), randn(8, seed=2)
    parameters = [randn(6, 8), randn(8, seed=3), randn(8, seed=4)]

    def critic(x, weight, scale, bias):
        hidden = x @ run_op("spectral_norm", weight, u, v).out
        return run_op("silu", run_op("group_norm", hidden, scale, bias, groups=2).y).sum()

    def penalty(parameters, x):
        slopes = value_and_grad(critic)(x, *parameters)[1]
        return (((slopes**2).sum(1).sqrt() - 1) ** 2).mean()

    value, gradients = value_and_grad(penalty, place=place)(parameters, x)

    functional = torch.nn.functional
    x, weight, scale, bias = (
        torch.tensor(each).double().requires_grad_() for each in (x, *parameters)
    )
    right = functional.normalize(weight.detach().T @ torch.tensor(u).double(), dim=0)
    left = functional.normalize(weight.detach() @ right, dim=0)
    score = functional.silu(
        functional.group_norm(x @ (weight / (left @ weight @ right)), 2, scale, bias)
    )
    (slopes,) = torch.autograd.grad(score.sum(), x, create_graph=True)
    expected = ((slopes.norm(dim=1) - 1) ** 2).mean()
    for ours, theirs in zip(
        (value, *gradients),
        (expected, *torch.autograd.grad(expected, (weight, scale, bias))),
        strict=True,
    ):
        reference = theirs.detach().numpy()
        np.testing.assert_allclose(to_numpy(ours), reference, atol=2e-5 * np.abs(reference).max())
