"""Recurrent layers against onnxruntime, and the op's gradient against torch."""

import warnings

import numpy as np
import pytest

from placeops import PlaceopsError, load, run_op, to_numpy, value_and_grad
from tests.peers.onnx_files import model_of, saved
from tests.peers.paddle_models import save
from tests.peers.test_onnxruntime import compare  # noqa: F401
from tests.support import randn

pytestmark = [
    pytest.mark.peers,
    pytest.mark.places("cpu", "npu"),
    pytest.mark.slow_on("npu-opencl"),
]
GATES, SIZE = {"LSTM": 4, "GRU": 3, "RNN": 1}, 5
BOTH = 'direction = "bidirectional"'


def layer(mode, attributes="", inputs="b, n, h"):
    """A file whose steps and batch are open. n is the input of lengths."""
    count, width, is_lstm = 1 + (BOTH in attributes), GATES[mode] * SIZE, mode == "LSTM"
    shapes = {"w": (width, 3), "r": (width, SIZE), "b": (2 * width,), "p": (3 * SIZE,)}
    weights = {name: randn(count, *shape) / 2 for name, shape in shapes.items()}
    attributes = ", ".join(filter(None, [f"hidden_size = {SIZE}", attributes]))
    model = model_of(
        f"""g (float[T, N, 3] x, int32[N] n, float[{count}, N, {SIZE}] h) => () {{
            c = Neg(h)
            y, y2{", y3" * is_lstm} = {mode}<{attributes}>(x, w, r{inputs and ", "}{inputs})
        }}""",
        **weights,
    )
    for name in ("y", "y2", "y3")[: 2 + is_lstm]:
        model.graph.output.add(name=name)
    return model, count


def feed(steps, batch, count):
    lengths = np.random.default_rng(steps).integers(1, steps + 1, batch, np.int32)
    return {"x": randn(steps, batch, 3), "n": lengths, "h": randn(count, batch, SIZE)}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


# fmt: off
LAYERS = [
    ("LSTM", f"{BOTH}, clip = 0.9", "b, n, h, c, p"),
    ("GRU", 'direction = "reverse"', "b, n, h"),
    slow("GRU", f"{BOTH}, linear_before_reset = 1, clip = 1.5", "b, n, h"),
    slow("GRU", 'activations = ["HardSigmoid", "ScaledTanh"], activation_alpha = [0.3, 1.2], activation_beta = [0.4, 0.7]', ""),  # noqa: E501
    slow("LSTM", "input_forget = 1", "b"),
    slow("LSTM", 'activations = ["Sigmoid", "Softsign", "LeakyRelu"], activation_alpha = [0.2]', "b, n, h"),  # noqa: E501
    slow("LSTM", 'activations = ["Sigmoid", "Elu", "Affine"], activation_alpha = [0.7, 0.5], activation_beta = [0.1]', ""),  # noqa: E501
    slow("RNN", f'{BOTH}, activations = ["Softsign", "Tanh"]', "b, n, h"),
]
# fmt: on


@pytest.mark.slow_on("npu-numpy")
@pytest.mark.parametrize(("mode", "attributes", "inputs"), LAYERS)
def test_onnx_layers_take_any_length_in_one_program(compare, place, mode, attributes, inputs):  # noqa: F811
    proto, count = layer(mode, attributes, inputs)
    model, check = compare(proto, place)
    for steps in (3, 4, 19):
        check(**feed(steps, 2, count))
    assert model.why_traced() == ["the first call"]


@pytest.mark.places("npu")
@pytest.mark.usefixtures("edge")
def test_the_edge_profile_runs_a_layer_in_mixed_precision(peer, place, tmp_path):
    peer("onnx")
    path, inputs = saved(tmp_path, layer("LSTM")[0]), feed(11, 2, 1)
    found = load(path, precision="float16").run(inputs, place=place)
    for name, exact in load(path).run(inputs).items():
        np.testing.assert_allclose(to_numpy(found[name]), exact, atol=8 * 2**-11)


def test_no_steps_no_samples_and_a_length_that_is_too_long(compare):  # noqa: F811
    (model, check), inputs = compare(layer("GRU")[0]), feed(2, 2, 1)
    check(**inputs | {"n": np.int32([0, 2])})
    found = model.run(inputs | {"x": randn(0, 2, 3), "n": np.zeros(2, np.int32)})
    assert found["y"].shape == (0, 1, 2, SIZE)
    assert model.run(feed(2, 0, 1))["y"].shape == (2, 1, 0, SIZE)
    with pytest.raises(PlaceopsError, match="out of range"):
        model.run(inputs | {"n": np.int32([1, 3])})


@pytest.mark.parametrize("mode", ["LSTM", slow("GRU")])
def test_gradients_are_torchs(torch, mode):
    theirs = getattr(torch.nn, mode)(3, SIZE, bias=False)
    x = torch.tensor(randn(3, 2, 3), requires_grad=True)
    theirs(x)[0].square().sum().backward()
    tensors = [x, theirs.weight_ih_l0, theirs.weight_hh_l0]

    def loss(inputs):
        x, w, r = inputs
        return (run_op("recurrence", x @ w.T, r, x.full(0, (2, SIZE)), mode=mode).out ** 2).sum()

    found = value_and_grad(loss)([each.detach().numpy() for each in tensors])[1]
    for ours, expected in zip(found, tensors, strict=True):
        np.testing.assert_allclose(ours, expected.grad.numpy(), 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTM", {"direction": "bidirect"}),
        slow("SimpleRNN", {}),
        slow("GRU", {"num_layers": 2}),
    ],
)
def test_paddles_layers_with_lengths(paddle, tmp_path, name, options):
    class Padded(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.layer = getattr(paddle.nn, name)(3, SIZE, **options)

        def forward(self, x, y):
            return paddle.utils.flatten(self.layer(x, sequence_length=y))

    inputs, net = [randn(3, 4, 3), np.array([4, 1, 3])], Padded()
    net.eval()
    with warnings.catch_warnings(action="ignore"):
        expected = net(*map(paddle.to_tensor, inputs))
        path = save(paddle, net, [(-1, -1, 3), (-1,)], tmp_path / "model", ["float32", "int64"])
    for ours, theirs in zip(load(path).run(inputs).values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), 1e-5, 1e-6, strict=True)
