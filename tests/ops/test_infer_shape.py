"""InferShape against what kernels return, and with unknown sizes."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import placeops
from placeops import TensorMeta, infer_shape, run_op, vjp
from tests.support import DIFFERENTIABLE, checked, kernels_on, randn

SIZE = st.integers(0, 5)


def shapes(fewest, most):
    return st.lists(SIZE, min_size=fewest, max_size=most).map(tuple)


def group_norm(draw):
    groups, batch, spatial = draw(st.integers(1, 3)), draw(SIZE), draw(shapes(0, 3))
    channels, layout = groups * draw(SIZE), draw(st.sampled_from(["NCHW", "NHWC"]))
    x = (batch, channels, *spatial) if layout == "NCHW" else (batch, *spatial, channels)
    affine = [draw(st.sampled_from([None, (channels,)])) for _ in range(2)]
    return [x, *affine], {"groups": groups, "data_layout": layout}


def spectral_norm(draw):
    weight = draw(shapes(2, 4))
    dim = draw(st.integers(-len(weight), len(weight) - 1))
    others = list(weight)
    sizes = others.pop(dim), math.prod(others)
    vectors = [draw(st.sampled_from([(size,), (size, 1)])) for size in sizes]
    return [weight, *vectors], {"dim": dim, "power_iters": draw(st.integers(0, 2))}


def eigvalsh(draw):
    size = draw(SIZE)
    return [(*draw(shapes(0, 2)), size, size)], {"is_test": draw(st.booleans())}


def cos_sim(draw):
    x = draw(shapes(2, 4))
    return [x, draw(st.sampled_from([x, (1, *x[1:])]))], {}


def mul(draw):
    rows, inner, columns = (draw(shapes(1, 2)) for _ in range(3))
    y_rows = draw(st.sampled_from([inner, inner[::-1], (math.prod(inner),)]))
    attrs = {"x_num_col_dims": len(rows), "y_num_col_dims": len(y_rows)}
    return [rows + inner, y_rows + columns], attrs


def layer_norm(draw, vectors=2):
    x = draw(shapes(1, 4))
    axis = draw(st.integers(-len(x), len(x) - 1))
    forms = st.sampled_from([None, x[axis:], (math.prod(x[axis:]),)])
    return [x, *(draw(forms) for _ in range(vectors))], {"begin_norm_axis": axis}


def rms_norm(draw):
    return layer_norm(draw, vectors=1)


def softmax(draw):
    x = draw(shapes(1, 4))
    return [x], {"axis": draw(st.integers(-len(x), len(x) - 1))}


def gelu(draw):
    return [draw(shapes(1, 3))], {"approximate": draw(st.booleans())}


def silu(draw):
    return [draw(shapes(1, 3))], {}


def meta(array):
    return None if array is None else TensorMeta.of(array)


@pytest.mark.thorough
@pytest.mark.slow_on("emulated_cuda", "npu-opencl")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
@settings(max_examples=60)
@given(data=st.data())
def test_kernels_return_what_was_inferred(place, name, data):
    op = placeops.get_op(name)
    kernel = data.draw(st.sampled_from(kernels_on(place, name)))
    sizes, attrs = globals()[name](data.draw)
    inputs = [shape and randn(*shape, dtype=kernel.dtype, seed=k) for k, shape in enumerate(sizes)]
    options = {"place": place, "variant": kernel.name}

    inferred = op.unpack(infer_shape(name, *map(meta, inputs), **attrs))
    results = op.unpack(run_op(name, *inputs, **attrs, **options))
    assert {key: meta(value) for key, value in results.items()} == inferred
    checked(name, *inputs, **attrs, **options)

    if not attrs.get("is_test"):
        first = inferred[op.output_names[0]]
        gradients = vjp(name, *inputs, **attrs, place=place)[1](
            randn(*first.shape, dtype=first.dtype)
        )
        for slot, primal, gradient in zip(op.input_names, inputs, gradients, strict=True):
            assert meta(gradient) == (meta(primal) if slot in op.gradient.wrt else None)

    # Hiding sizes may hide an output's size, but never changes it or refuses the call.
    def hide(shape):
        return TensorMeta([data.draw(st.sampled_from([size, -1])) for size in shape], kernel.dtype)

    vague = op.unpack(infer_shape(name, *(shape and hide(shape) for shape in sizes), **attrs))
    for key, exact in inferred.items():
        if exact is not None:
            assert all(a in (b, -1) for a, b in zip(vague[key].shape, exact.shape, strict=True))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("mul", [(-1, 3, 4), (12, 5)], {}, (-1, 5)),
        ("cos_sim", [(-1, 3), (7, -1)], {}, (7, 1)),
        ("cos_sim", [(-1, 3), (1, 3)], {}, (-1, 1)),
        ("group_norm", [(-1, -1, 5), (8,)], {"groups": 4}, (-1, 8, 5)),
        ("eigvalsh", [(2, -1, 3)], {}, (2, 3)),
        ("layer_norm", [(-1, -1, 4), (12,)], {}, (-1, -1, 4)),
        ("softmax_grad", [(-1, 3), (2, 3)], {}, (-1, 3)),
    ],
)
def test_known_sizes_are_carried_through(op, inputs, attrs, expected):
    result = infer_shape(op, *(TensorMeta(shape, "float32") for shape in inputs), **attrs)
    assert (result[0] if isinstance(result, tuple) else result) == TensorMeta(expected, "float32")


def test_a_size_known_from_another_input_is_checked():
    x, scale = TensorMeta((2, -1), "float32"), TensorMeta((6,), "float32")
    with pytest.raises(placeops.InvalidArgumentError, match="must divide the 6 channels"):
        infer_shape("group_norm", x, scale, groups=4)


def test_dtypes_are_inferred():
    assert (
        infer_shape("group_norm", TensorMeta((2, 4), "bfloat16"), groups=2).mean.dtype == "float32"
    )
    values, vectors = infer_shape("eigvalsh", TensorMeta((3, 3), "complex64"), is_test=True)
    assert (repr(values), vectors) == ("TensorMeta((3,), float32)", None)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, -2), "f4"), ((2.0,), "f4"), (3, "f4"), ((2,), "f33"), ((2,), None)]
)
def test_bad_meta_is_refused(shape, dtype):
    with pytest.raises(placeops.InvalidArgumentError):
        TensorMeta(shape, dtype)
