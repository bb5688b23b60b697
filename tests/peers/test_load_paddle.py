"""Models that Paddle saves give Paddle's own results. Bad files are in tests/models."""

import functools
import pickle
import warnings

import numpy as np
import pytest

import placeops
from examples.toy_device.toy_device import ToyBackend
from placeops.registry import COMPLEX_DTYPES, DTYPES, FLOAT8_DTYPES
from tests.peers import paddle_models
from tests.peers.paddle_models import LAYERS, LONG_LAYERS, RANDOM, build, draw, save

pytestmark = [pytest.mark.peers, pytest.mark.places("cpu", "npu")]

SIZES = 2, 3, 4
TOLERANCE = 2e-5
DRAWN = {
    f"random {seed}": (RANDOM[seed % 2], list(paddle_models.random_layers(seed)))
    for seed in range(8)
}
GROUPS = LAYERS | LONG_LAYERS | DRAWN
SMALL = "everyday", "scalars"
# The side of an image that leaves the last layers one pixel, or the least that the model takes.
FAMILIES = {
    "resnet18": 32,
    "LeNet": 28,
    "mobilenet_v3_small": 32,
    "alexnet": 223,
    "densenet121": 32,
    "googlenet": 224,
    "inception_v3": 75,
    "mobilenet_v1": 32,
    "mobilenet_v2": 32,
    "resnext50_32x4d": 32,
    "shufflenet_v2_swish": 32,
    "squeezenet1_1": 29,
    "vgg11": 32,
    "wide_resnet50_2": 32,
}


def slow_after(count, names):
    return [pytest.param(x, marks=[pytest.mark.slow] * (k >= count)) for k, x in enumerate(names)]


@pytest.fixture(scope="module")
def saved(paddle, tmp_path_factory):
    """A model's path, and inputs with Paddle's outputs for each size. It is made once."""

    @functools.cache
    def make(name):
        with warnings.catch_warnings(action="ignore"), paddle.no_grad():
            if name in GROUPS:
                shapes, layer = GROUPS[name][0], build(paddle, GROUPS[name][1])
            else:
                shapes = [(-1, 1 if name == "LeNet" else 3, FAMILIES[name], FAMILIES[name])]
                layer = paddle_models.vision_model(paddle, name, shapes[0])
            runs = [draw(shapes, size) for size in SIZES]
            runs = [(inputs, layer(*map(paddle.to_tensor, inputs))) for inputs in runs]
            return save(paddle, layer, shapes, tmp_path_factory.mktemp("paddle") / "model"), runs

    return make


def results(model, inputs, place):
    return [placeops.to_numpy(each) for each in model.run(inputs, place=place).values()]


def assert_close(ours, theirs, label=""):
    np.testing.assert_allclose(
        ours, theirs.numpy(), TOLERANCE, TOLERANCE, err_msg=label, strict=True
    )


@pytest.mark.parametrize(
    "group", slow_after(len(LAYERS), [x for x in LAYERS | DRAWN if x not in SMALL])
)
def test_layers(saved, group, place):
    path, runs = saved(group)
    model = placeops.load(path)
    for inputs, expected in runs:
        labelled = [(x, y) for x, ys in zip(GROUPS[group][1], expected, strict=True) for y in ys]
        for ours, (label, theirs) in zip(results(model, inputs, place), labelled, strict=True):
            assert_close(ours, theirs, label)


@pytest.mark.slow_on("npu-opencl")
@pytest.mark.parametrize("group", SMALL)
def test_masks_integers_and_scalars(saved, group, place):
    test_layers(saved, group, place)


@pytest.mark.slow_on("cpu", "npu-opencl")
@pytest.mark.parametrize("group", slow_after(1, ["everyday", "activations", "lines", "volumes"]))
def test_an_empty_batch(paddle, saved, group, place):
    (shapes, expressions), (path, _) = GROUPS[group], saved(group)
    with warnings.catch_warnings(action="ignore"), paddle.no_grad():
        expected = build(paddle, expressions)(paddle.to_tensor(*(inputs := draw(shapes, 0))))
    labelled = [(x, y) for x, ys in zip(expressions, expected, strict=True) for y in ys]
    found = results(placeops.load(path), inputs, place)
    for ours, (label, theirs) in zip(found, labelled, strict=True):
        assert_close(ours, theirs, label)


@pytest.mark.slow_on("npu-opencl")
@pytest.mark.parametrize("group", LONG_LAYERS)
def test_layers_of_many_kernels(saved, group, place):
    test_layers(saved, group, place)


@pytest.mark.parametrize("family", slow_after(3, FAMILIES))
def test_vision_models(saved, family, place):
    path, runs = saved(family)
    model = placeops.load(path)
    for inputs, expected in runs[: 2 if family == "LeNet" else 1]:
        expected = expected if isinstance(expected, list | tuple) else [expected]
        for ours, theirs in zip(results(model, inputs, place), expected, strict=True):
            bound = TOLERANCE * abs(theirs.numpy()).max()
            assert np.ptp(theirs.numpy(), axis=0).max() > 100 * bound, "the image hardly matters"
            np.testing.assert_allclose(ours, theirs.numpy(), 0, bound, strict=True)


def test_sizes_that_depend_on_data_and_random_numbers(paddle, place, tmp_path):
    exact = ["p.nonzero(x > 0)", "p.masked_select(x, x[:1] > 0)", "x[x > 0.5].sum()"]
    exact += ["p.einsum('ii->i', x[:2, :2])"]
    drawn = [
        "p.uniform([9000], min=1, max=3)",
        "p.randn([9000]) + 2",
        "p.bernoulli(x[0, 0] * 0 + p.full([9000], 0.5)) * 4",
    ]
    with warnings.catch_warnings(action="ignore"), paddle.no_grad():
        layer = build(paddle, exact + drawn)
        runs = [draw([(-1, 6)], size) for size in SIZES]
        runs = [(inputs, layer(paddle.to_tensor(*inputs))) for inputs in runs]
        model = placeops.load(save(paddle, layer, [(-1, 6)], tmp_path / "model"))
    for inputs, expected in runs:
        ours = [placeops.to_numpy(x) for x in model.run(inputs, place=place, seed=0).values()]
        for label, found, (theirs,) in zip(exact, ours, expected, strict=False):
            assert_close(found, theirs, label)
    moments = [(x.mean(), x.std()) for x in ours[len(exact) :]]
    np.testing.assert_allclose(moments, [(2, 3**-0.5), (2, 1), (2, 2)], rtol=0.04)


def test_the_example_device_runs_resnet18(saved, scratch_registry):
    placeops.register_backend(ToyBackend())
    test_vision_models(saved, "resnet18", "toy")


def test_images_of_any_size_take_one_trace(paddle, place, tmp_path):
    pools = "MaxPool2D(3, 2, 1)", "AvgPool2D(2)", "AdaptiveAvgPool2D(1)", "Conv2D(4, 2, 3, 2)"
    resizes = "Upsample(scale_factor=2)", "Upsample(scale_factor=2, mode='bilinear')"
    with warnings.catch_warnings(action="ignore"), paddle.no_grad():
        layer = build(paddle, [f"nn.{each}" for each in (*pools, *resizes)])
        runs = [draw([shape], 0) for shape in [(2, 4, 9, 12), (3, 4, 10, 7), (4, 4, 8, 8)]]
        runs = [(inputs, layer(paddle.to_tensor(*inputs))) for inputs in runs]
        model = placeops.load(save(paddle, layer, [(-1, 4, -1, -1)], tmp_path / "model"))
    for inputs, expected in runs:
        for ours, (theirs,) in zip(results(model, inputs, place), expected, strict=True):
            assert_close(ours, theirs)
    assert model.why_traced() == ["the first call"]


def test_a_language_model_takes_any_batch_and_length(paddle, place, tmp_path):
    nn = paddle.nn

    class Decoder(nn.Layer):
        """With tied weights, a buffer, an unused parameter and a causal mask."""

        def __init__(self):
            super().__init__()
            self.words, self.unused = nn.Embedding(11, 8, padding_idx=0), nn.Linear(2, 2)
            self.register_buffer("positions", paddle.randn([16, 8]))
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2)

        def forward(self, ids):
            length = paddle.shape(ids)[1]
            mask = (
                paddle.tril(paddle.ones([length, length])) * (ids != 0).astype("float32")[:, None]
            )
            x = self.encoder(self.words(ids) + self.positions[:length], mask[:, None] > 0)
            return paddle.matmul(x, self.words.weight, transpose_y=True)[:, -1]

    paddle.seed(0)
    layer = Decoder()
    layer.eval()
    with warnings.catch_warnings(action="ignore"):
        batches = [paddle.to_tensor(x) for x in ([[3, 1, 10, 4, 7]], [[5, 2, 0], [9, 9, 6]], [[8]])]
        runs = [(ids.numpy(), layer(ids)) for ids in batches]
        path = save(paddle, layer, [(-1, -1)], tmp_path / "model", ["int64"])
    model = pickle.loads(pickle.dumps(placeops.load(path)))
    for ids, expected in runs:
        assert_close(*results(model, [ids], place), expected)


def test_if_takes_the_branch_that_the_values_choose(paddle, place, tmp_path):
    class Gate(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = paddle.nn.Linear(2, 2)

        def forward(self, x):
            changed = x * 2
            if x.sum() > 0:
                y = self.linear(x)
                if x[0, 0] > 1:
                    changed[:, 1] = 7.0
            else:
                y = x
                changed[:, 0] = x[:, 1]
            if paddle.shape(x)[0] > 1:
                y = y[1:]
            return y + 1, changed + 1

    paddle.seed(0)
    layer = Gate()
    layer.eval()
    batches = [np.float32(x) for x in ([[2, 1]], [[1, 1], [0, 3]], [[-1, -2]], [[5, -9], [0, 1]])]
    with warnings.catch_warnings(action="ignore"), paddle.no_grad():
        runs = [(x, layer(paddle.to_tensor(x))) for x in batches]
        path = save(paddle, layer, [(-1, 2)], tmp_path / "model")
    assert path.read_text().count('"1.if"') == 3
    model = pickle.loads(pickle.dumps(placeops.load(path)))
    for x, expected in runs:
        for ours, theirs in zip(results(model, [x], place), expected, strict=True):
            assert_close(ours, theirs)


def test_complex_numbers(paddle, tmp_path):
    layer = build(paddle, ["p.real(p.conj(x) * y)"])
    inputs = [x + 1j * x[::-1] for x in draw([(5,), (5,)], 2)]
    with warnings.catch_warnings(action="ignore"):
        ((expected,),) = layer(*map(paddle.to_tensor, inputs))
        path = save(paddle, layer, [(5,), (5,)], tmp_path / "model", ["complex64"] * 2)
    assert_close(*results(placeops.load(path), inputs, "cpu"), expected)


@pytest.mark.parametrize("dtype", [x for x in DTYPES if x not in COMPLEX_DTYPES])
def test_weights_keep_their_dtype_and_bits(paddle, dtype, tmp_path):
    class Table(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", (paddle.arange(-300, 300) / 7).astype(dtype))

        def forward(self, index):
            return self.rows.clone(), index * 2

    layer = Table()
    with warnings.catch_warnings(action="ignore"):
        path = save(paddle, layer, [(-1,)], tmp_path / "model", ["int64"])
    ours, _ = results(placeops.load(path), [np.arange(3)], "cpu")
    assert (ours.dtype.name, ours.tobytes()) == (dtype, layer.rows.numpy().tobytes())


def test_a_uint8_image_is_moved_and_cast_and_float8_saturates(paddle, tmp_path):
    """No value is in the half step below 480 or 65,536, where Paddle forgets to saturate."""
    expressions = ["x.transpose([2, 0, 1])[:, 1:].astype('float32') / 255", "x.sum(0)", "x > 127"]
    expressions += [
        f"(x.astype('float32') * -1200).astype('{each}').astype('float32')"
        for each in FLOAT8_DTYPES
    ]
    image, layer = np.arange(0, 252, 7, np.uint8).reshape(3, 4, 3), build(paddle, expressions)
    with warnings.catch_warnings(action="ignore"):
        expected = [each for (each,) in layer(paddle.to_tensor(image))]
        path = save(paddle, layer, [image.shape], tmp_path / "model", ["uint8"])
    for ours, theirs in zip(results(placeops.load(path), [image], "cpu"), expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("expressions", "message"),
    [
        (["x.median(1)", "x.cumprod(0)", "x.exp()"], "not supported:\n'cumprod', 'median'.$"),
        (
            ["p.round(x, 2)", "x.median(1)", "nn.FractionalMaxPool2D(3)"],
            "random_u=0.*, 'median', 'round' with decimals=2",
        ),
        (["p.static.nn.cond(x.sum() > 0, lambda: x.cumprod(0), x.exp)"], ":\n'cumprod'.$"),
        (["F.fold(x[0, :, :3, :3].reshape([1, 4, 9]), [2, 4], 2, 1, [1, 0, 0, 0])"], "paddings"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(paddle, expressions, message, tmp_path):
    shapes = [paddle_models.IMAGE]
    with warnings.catch_warnings(action="ignore"):
        path = save(paddle, build(paddle, expressions), shapes, tmp_path / "model")
    with pytest.raises(placeops.NotFoundError, match=message):
        placeops.load(path)


@pytest.mark.parametrize("expression", ["x[0].gather_nd(y)", "x.gather(y[0])", "F.one_hot(y, 4)"])
def test_an_index_out_of_range_is_an_error(paddle, expression, tmp_path):
    shapes, layer = [(2, 3, 4), (1, 2)], build(paddle, [expression, "x * 2"])
    with warnings.catch_warnings(action="ignore"):
        path = save(paddle, layer, shapes, tmp_path / "model", ["float32", "int64"])
    with pytest.raises(placeops.InvalidArgumentError, match=r"out of range|outside"):
        placeops.load(path).run([np.ones(shapes[0], "float32"), np.array([[0, 4]])])
