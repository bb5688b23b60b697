"""The layers and `spectral_norm` against those of torch that they stand in for."""

import copy
import importlib
import inspect
import pickle

import pytest

import placeops
from placeops import InvalidArgumentError
from placeops.registry.observers import Observer, observe

pytestmark = pytest.mark.peers


def results(module, x, run=None):
    """The output and every gradient, through a loss that weighs each element differently."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    out = (run or module)(x)
    out.sin().sum().backward()
    return [out, x.grad, *(parameter.grad for parameter in module.parameters())]


def group_norms(ours, nn, **options):
    theirs, layer = nn.GroupNorm(2, 6, **options), ours.GroupNorm(2, 6, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    layer.load_state_dict(theirs.state_dict())
    return layer, theirs


@pytest.mark.parametrize("options", [{}, {"affine": False}, {"bias": False}, {"eps": 0.5}])
@pytest.mark.parametrize("shape", [(3, 6), (2, 6, 5), (2, 6, 3, 4), (2, 6, 2, 3, 2)])
def test_group_norm(torch, ours, nn, shape, options):
    if not options.keys() <= inspect.signature(nn.GroupNorm).parameters.keys():
        options = {"affine": False, "eps": 0.1}  # an older torch has no `bias`
    layer, theirs = group_norms(ours, nn, dtype=torch.float64, **options)
    x = torch.randn(shape, dtype=torch.float64)
    for form in (x, x.movedim(1, -1).contiguous().movedim(-1, 1), x.repeat_interleave(2, 0)[::2]):
        torch.testing.assert_close(results(layer, form), results(theirs, x))


@pytest.mark.parametrize("layout", ["channels_last", "channels_last_3d"])
def test_channels_last_is_not_copied(torch, ours, layout):
    class Addresses(Observer):
        def on_call(self, plan, inputs, proceed):
            result = proceed()
            assert all(array.flags.c_contiguous for array in inputs)
            seen.extend(array.ctypes.data for array in (inputs[0], result[0]))
            return result

    seen, memory_format = [], getattr(torch, layout)
    x = torch.randn(2, 6, 3, 4, *[2] * layout.endswith("3d")).to(memory_format=memory_format)
    with observe(Addresses()):
        y = ours.GroupNorm(2, 6)(x.requires_grad_())
        (x_grad,) = torch.autograd.grad(y, x, torch.randn_like(y))
    assert seen == [each.data_ptr() for each in (x, y, x, x_grad)]
    assert y.stride() == x_grad.stride() == x.stride()


def test_group_norm_under_autocast(torch, ours, nn):
    layer, theirs = group_norms(ours, nn)
    x = torch.randn(2, 6, 5).bfloat16()
    with torch.autocast("cpu"):
        y = layer(x)
        y.relu_().sum().backward()
    assert layer.weight.grad.dtype == torch.float32
    torch.testing.assert_close(y, theirs(x.float()).relu().bfloat16())


def test_copies_and_pickles(torch, ours, nn):
    layer, x = group_norms(ours, nn)[0], torch.randn(2, 6, 6)
    normalized = ours.spectral_norm(nn.Linear(6, 3))
    for module, twin in [
        (layer, pickle.loads(pickle.dumps(layer))),
        (layer, copy.deepcopy(layer)),
        (normalized, copy.deepcopy(normalized)),
    ]:
        with placeops.trace() as trace:
            torch.testing.assert_close(results(twin, x), results(module, x), rtol=0, atol=0)
        assert len(trace.events) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(torch, ours, nn, reentrant):
    net = nn.Sequential(ours.spectral_norm(nn.Conv1d(3, 6, 1)), ours.GroupNorm(2, 6)).eval()
    x = torch.randn(2, 3, 5)
    checkpoint = importlib.import_module("torch.utils.checkpoint").checkpoint
    again = results(net, x, lambda x: checkpoint(net, x, use_reentrant=reentrant))
    torch.testing.assert_close(again, results(net, x), rtol=0, atol=0)


def test_spectral_norm_compiles_whole_and_updates_its_state(torch, ours, nn):
    net = nn.Sequential(ours.spectral_norm(nn.Conv1d(3, 6, 1)), ours.GroupNorm(2, 6), nn.ReLU())
    twin, x = copy.deepcopy(net), torch.randn(2, 3, 5)
    with placeops.trace() as trace:
        compiled = results(net, x, torch.compile(net, fullgraph=True, backend="aot_eager"))
    assert len(trace.events) == 4
    torch.testing.assert_close(compiled, results(twin, x))
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("kind", "sizes", "shape", "options"),
    [
        ("Linear", (5, 7), (2, 5), {}),
        ("Linear", (5, 7), (2, 5), {"n_power_iterations": 3, "dim": -1, "eps": 1e-3}),
        ("Linear", (5, 7), (2, 5), {"name": "bias"}),
        ("Conv2d", (3, 4, 2), (2, 3, 4, 4), {}),
        ("Conv2d", (3, 4, 2), (2, 3, 4, 4), {"dim": 2}),
        ("ConvTranspose2d", (3, 4, 2), (2, 3, 4, 4), {}),
    ],
)
def test_spectral_norm(torch, ours, nn, kind, sizes, shape, options):
    def history(spectral_norm):
        torch.manual_seed(1)
        module = spectral_norm(getattr(nn, kind)(*sizes, dtype=torch.float64), **options)
        x, name = torch.randn(shape, dtype=torch.float64), options.get("name", "weight")
        states = [copy.deepcopy(module.state_dict())]
        for training in (True, False, True):
            # A new weight is far from converged, so the order and number of iterations show.
            setattr(module, name, torch.randn_like(module.parametrizations[name].original))
            module.train(training)
            states.append(results(module, x, lambda x: module(x) - module(x.cos())))
            states.append(copy.deepcopy(module.state_dict()))
        module.to(memory_format=torch.channels_last)
        states.append(getattr(module, name).stride())
        return [*states, nn.utils.parametrize.remove_parametrizations(module, name).state_dict()]

    expected = history(nn.utils.parametrizations.spectral_norm)
    torch.testing.assert_close(history(ours.spectral_norm), expected, rtol=1e-10, atol=1e-12)


def test_spectral_norm_trains_after_inference_mode(torch, ours, nn):
    module, x = ours.spectral_norm(nn.Linear(3, 4)), torch.randn(2, 3)
    twin = copy.deepcopy(module)
    with torch.inference_mode():
        module(x)
    twin(x)
    torch.testing.assert_close(results(module, x), results(twin, x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "kernel"}, "Linear has no parameter or buffer 'kernel'"),
        ({"dim": 2}, "dim must be an axis"),
        ({"n_power_iterations": 0}, "n_power_iterations must be a positive"),
    ],
)
def test_spectral_norm_refuses_bad_arguments(ours, nn, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        ours.spectral_norm(nn.Linear(2, 2), **options)


def test_a_transposed_sequence_gives_torch_s_strides(torch, ours, nn):
    x = torch.randn(2, 5, 4).transpose(1, 2)
    assert ours.GroupNorm(2, 4)(x).stride() == nn.GroupNorm(2, 4)(x).stride()


LAYERS = [
    ("LayerNorm", (5,), {}),
    ("LayerNorm", ((3, 5),), {"eps": 0.1, "bias": False}),
    ("LayerNorm", (5,), {"elementwise_affine": False}),
    ("RMSNorm", (5,), {}),
    ("RMSNorm", ((3, 5),), {"eps": 0.1, "elementwise_affine": False}),
    ("GELU", (), {}),
    ("GELU", (), {"approximate": "tanh"}),
    ("SiLU", (), {}),
]


@pytest.mark.parametrize(("name", "args", "options"), LAYERS)
def test_the_other_layers(torch, ours, nn, name, args, options):
    theirs, layer = (getattr(each, name)(*args, **options).double() for each in (nn, ours))
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    layer.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 5, dtype=torch.float64)
    for form in (x, x * 1e-8, x[0], x.mT.contiguous().mT):
        torch.testing.assert_close(results(layer, form), results(theirs, form))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_default_epsilon_of_rms_norm(torch, ours, nn, dtype):
    x = torch.randn(3, 8, dtype=getattr(torch, dtype)) * 1e-3
    torch.testing.assert_close(*(each.RMSNorm(8, dtype=x.dtype)(x) for each in (ours, nn)))


def test_a_norm_with_no_weight_still_checks_its_shape(torch, ours):
    with pytest.raises(InvalidArgumentError, match=r"must end in the shape \(4,\), got \(2, 5\)"):
        ours.LayerNorm(4, elementwise_affine=False)(torch.ones(2, 5))


def test_16_bit_weights_with_a_float32_input(torch, ours, nn):
    x = torch.randn(3, 4)
    for name, args in [("RMSNorm", (4,)), ("LayerNorm", (4,)), ("GroupNorm", (2, 4))]:
        layer = getattr(ours, name)(*args, dtype=torch.bfloat16)
        torch.testing.assert_close(layer(x), getattr(nn, name)(*args)(x))


def test_silu_in_place(torch, ours, nn):
    x = torch.randn(7)
    in_place = results(ours.SiLU(), x, lambda x: (ours.SiLU(inplace=True)(y := x * 1), y)[1])
    torch.testing.assert_close(in_place, results(nn.SiLU(), x))


def test_a_wgan_step_with_a_gradient_penalty(torch, ours, nn):
    def step(layers, spectral_norm):
        torch.manual_seed(0)
        critic = nn.Sequential(
            spectral_norm(nn.Conv2d(3, 8, 3, dtype=torch.float64)),
            layers.GroupNorm(2, 8),
            layers.SiLU(),
            nn.Flatten(),
            spectral_norm(nn.Linear(8 * 9, 1, dtype=torch.float64)),
        ).double()
        real, fake = torch.randn(2, 4, 3, 5, 5, dtype=torch.float64)
        mixed = real.lerp(fake, torch.rand(4, 1, 1, 1).double()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        loss = critic(fake).mean() - critic(real).mean() + 10 * penalty
        return loss, torch.autograd.grad(loss, list(critic.parameters()))

    expected = step(nn, nn.utils.parametrizations.spectral_norm)
    torch.testing.assert_close(step(ours, ours.spectral_norm), expected, rtol=1e-10, atol=1e-12)
