"""`swap`, on torch's modules and on a model's own classes."""

import copy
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
