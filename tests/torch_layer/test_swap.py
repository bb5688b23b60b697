"""`swap`, on torch's modules and on a model's own classes."""

import copy
import math
import pickle
from types import SimpleNamespace

import pytest

import placeops
from placeops import InvalidArgumentError, PlaceopsError

pytestmark = pytest.mark.peers


@pytest.fixture
def own(torch, nn):
    """As transformers writes them."""

    class Rms(nn.Module):
        offset = 0

        def __init__(self, size):
            super().__init__()
            self.weight, self.variance_epsilon = nn.Parameter(torch.randn(size)), 1e-6

        def forward(self, x):
            scale = (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()
            return (self.offset + self.weight) * x * scale

    class OnePlusRms(Rms):
        offset = 1

    class ChannelsFirst(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    class NewGelu(nn.Module):
        def forward(self, x):
            return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))

    class ClippedGelu(nn.Module):
        def forward(self, x):
            return nn.functional.gelu(x).clamp(-10, 10)

    class Images(nn.LayerNorm):
        def forward(self, x):
            axis = 1 if x.ndim == 4 else -1
            return super().forward(x.movedim(axis, -1)).movedim(-1, axis)

    class DroppingGelu(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(nn.functional.gelu(x), training=self.training)

    class GroupNorm32(nn.GroupNorm):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    return SimpleNamespace(**locals())


def ops_of(function):
    with placeops.trace() as trace:
        result = function()
    return result, [(event.name, event.place) for event in trace.events if event.name != "copy"]


def test_the_modules_keep_their_parameters_state_and_hooks(torch, ours, nn):
    shared, seen = nn.GELU("tanh"), []
    inner = nn.Sequential(nn.LayerNorm(6), shared, nn.RMSNorm(6), nn.SiLU(), nn.SiLU(inplace=True))
    model = nn.Sequential(nn.GroupNorm(2, 4), shared, inner)
    before, parameters, x = copy.deepcopy(model), list(model.parameters()), torch.randn(3, 4, 6)
    hook = inner[0].register_forward_hook(lambda *_: seen.append(1))
    assert ours.swap(ours.swap(model)) is model
    out, ops = ops_of(lambda: model(x))
    assert " ".join(name for name, _ in ops) == "group_norm gelu layer_norm gelu rms_norm silu"
    torch.testing.assert_close(out, before(x))
    assert seen == [1]
    assert [id(each) for each in model.parameters()] == list(map(id, parameters))
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    hook.remove()
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), out)
    assert type(ours.swap(nn.SiLU())) is ours.SiLU


@pytest.mark.places("npu")
def test_on_a_place(torch, ours, nn, place):
    model, x = nn.Sequential(nn.LayerNorm(6), nn.SiLU()), torch.randn(3, 6)
    expected = model(x)
    with placeops.trace() as trace:
        (out := ours.swap(model, place=place)(x)).sum().backward()
    assert {event.place for event in trace.events if event.name != "copy"} == {place}
    torch.testing.assert_close(out, expected)
    assert ops_of(lambda: ours.swap(model)(x))[1] == [("layer_norm", "cpu"), ("silu", "cpu")]


def test_a_models_own_classes_are_swapped_only_if_named(torch, ours, nn, own):
    model = nn.Sequential(own.GroupNorm32(2, 4), own.Rms(6), own.NewGelu())
    x = torch.randn(3, 4, 6)
    with pytest.warns(UserWarning, match="gains nothing"):
        expected, ops = ops_of(lambda: ours.swap(model)(x))
    assert not ops
    keys, state = list(model.state_dict()), torch.get_rng_state()
    ours.swap(model, also=[own.GroupNorm32, own.Rms, own.NewGelu])
    out, ops = ops_of(lambda: model(x))
    assert [name for name, _ in ops] == ["group_norm", "rms_norm", "gelu"]
    torch.testing.assert_close(out, expected)
    assert list(model.state_dict()) == keys
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "name", ["OnePlusRms", "ChannelsFirst", "Images", "ClippedGelu", "DroppingGelu"]
)
def test_a_class_that_computes_something_else_changes_nothing(ours, nn, own, name):
    kind = getattr(own, name)
    model = nn.Sequential(nn.SiLU(), kind() if name.endswith("Gelu") else kind(6)).eval()
    with pytest.raises(InvalidArgumentError, match=rf"swap: 1 \({name}\) cannot become"):
        ours.swap(model, also=[kind])
    assert [type(each) for each in model] == [nn.SiLU, kind]


def test_bad_arguments(ours, nn):
    for call, message in [
        (lambda: ours.swap(print), "takes a torch.nn.Module"),
        (lambda: ours.swap(nn.SiLU(), also=[nn.SiLU()]), "takes classes of modules"),
        (lambda: ours.swap(nn.SiLU(), also="RMSNorm"), "takes classes of modules, got 'RMSNorm'"),
        (lambda: ours.swap(nn.SiLU(), also=None), "takes classes of modules, got None"),
        (lambda: ours.swap(nn.SiLU(), place="tpu"), "tpu"),
    ]:
        with pytest.raises(PlaceopsError, match=message):
            call()


def llama_norm(torch, change=lambda self, x, factor: self.weight * (x * factor)):
    """transformers' LlamaRMSNorm, or that with another last line."""

    class Norm(torch.nn.Module):
        def __init__(self, size=6):
            super().__init__()
            self.weight, self.variance_epsilon = torch.nn.Parameter(torch.ones(size)), 1e-6
            self.offset, self.config = 0, SimpleNamespace(offset=0)

        def forward(self, hidden_states):
            x = hidden_states.to(torch.float32)
            factor = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.variance_epsilon)
            return change(self, x, factor).to(hidden_states.dtype)

    return Norm


def activation(torch, function, **members):
    return type("Own", (torch.nn.Module,), {"forward": lambda self, x: function(x), **members})


def new_gelu(x):
    return 0.5 * x * (1.0 + (math.sqrt(2.0 / math.pi) * (x + 0.044715 * x.pow(3.0))).tanh())


def assert_refused(ours, module, why=""):
    kind = type(module)
    with pytest.raises(InvalidArgumentError, match=f"cannot become.*{why}"):
        ours.swap(module, also=[kind])
    assert type(module) is kind


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_sound_classes_swap_at_any_width_and_in_any_mode(torch, ours, nn, own, mode):
    class Ln(nn.LayerNorm):
        pass

    norm, gelu = llama_norm(torch), activation(torch, new_gelu)
    erf = activation(torch, lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))))
    swish = activation(torch, lambda x: x * x.sigmoid())
    modules = [norm(1), norm(4096).bfloat16().requires_grad_(False), Ln(2), Ln((3, 5), bias=False)]
    model = nn.Sequential(*modules, own.GroupNorm32(32, 320), gelu(), erf(), swish())
    with getattr(torch, mode)():
        ours.swap(model, also={type(each) for each in model})
    names = "RMSNorm RMSNorm LayerNorm LayerNorm GroupNorm GELU GELU SiLU"
    assert [type(each) for each in model] == [getattr(ours, name) for name in names.split()]
    assert [model[5].approximate, model[6].approximate] == ["tanh", "none"]


OTHER_NORMS = {
    "a detached factor": lambda m, x, factor: m.weight * x * factor.detach(),
    "a detached weight": lambda m, x, factor: m.weight.detach() * x * factor,
    "a clipped result": lambda m, x, factor: (m.weight * x * factor).clamp(-65504, 65504),
    "a clipped input": lambda m, x, factor: m.weight * x.clamp(-1e12, 1e12) * factor,
    "a clipped factor": lambda m, x, factor: m.weight * x * factor.clamp(max=1e4),
    "no NaN": lambda m, x, factor: (m.weight * x * factor).nan_to_num(),
    "a config": lambda m, x, factor: (m.weight + m.config.offset) * x * factor,
    "a record": lambda m, x, factor: setattr(m, "last", factor) or m.weight * x * factor,
}


@pytest.mark.parametrize("name", OTHER_NORMS)
@pytest.mark.parametrize("size", [6, 4096])
def test_a_norm_that_differs_anywhere_is_refused(torch, ours, name, size):
    assert_refused(ours, llama_norm(torch, OTHER_NORMS[name])(size))


def clipping_its_gradient(x):
    if (x := x * 1).requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-1e3, 1e3))
    return new_gelu(x)


OTHER_ACTIVATIONS = {
    "clipped at 255": lambda x: new_gelu(x).clamp(max=255),
    "clipped at 1e30": lambda x: new_gelu(x).clamp(max=1e30),
    "clipped in 16 bits": lambda x: new_gelu(x).clamp(max=255 if x.itemsize == 2 else math.inf),
    "zero when small": lambda x: new_gelu(x) * (x.abs() > 1e-7),
    "a detached gate": lambda x: x * x.sigmoid().detach(),
    "straight through": lambda x: x + (new_gelu(x) - x).detach(),
    "a clipped gradient": clipping_its_gradient,
    "in place": lambda x: x.mul_(x.sigmoid()),
    "a wider result": lambda x: new_gelu(x.float()),
}


@pytest.mark.parametrize("name", OTHER_ACTIVATIONS)
def test_an_activation_that_differs_anywhere_is_refused(torch, ours, name):
    assert_refused(ours, activation(torch, OTHER_ACTIVATIONS[name])())


def test_behaviour_outside_the_classes_forward_is_refused(torch, ours):
    module = activation(torch, new_gelu)()
    module.forward = lambda x: new_gelu(x)
    assert_refused(ours, module, "a forward of its own")
    doubled = activation(torch, new_gelu, __call__=lambda self, x: 2 * self.forward(x))
    assert_refused(ours, doubled(), "overrides __call__")


def test_a_setting_that_is_changed_later_is_followed_or_refused(torch, ours):
    def offset_and_cap(m, x, factor):
        return ((m.weight + m.offset) * x * factor).clamp(max=getattr(m, "cap", math.inf))

    kind, x = llama_norm(torch, offset_and_cap), torch.randn(3, 6)
    before, module = kind(), kind()
    module.eps = 1e-6  # which its forward does not read
    module = pickle.loads(pickle.dumps(ours.swap(module, also=[kind])))
    before.variance_epsilon = module.variance_epsilon = 0.25
    torch.testing.assert_close(module(x), before(x))
    module.offset, module.note = 0, "no forward reads this"
    for name in ("offset", "cap"):
        with pytest.raises(InvalidArgumentError, match=f"{name} was read by this module's forward"):
            setattr(module, name, 1)
