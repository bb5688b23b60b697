"""However an array lies in memory, it gives the result of a clean copy and is not written."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, run_op, to_numpy, to_place
from placeops.npu import NpuTensor
from placeops.testing.samples import build_sample
from tests.support import OPS, randn


def misaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


class Subclass(np.ndarray):
    pass


class Producer:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


FORMS = {
    "fortran": np.asfortranarray,
    "stepped": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "big_endian": lambda array: array.astype(array.dtype.newbyteorder()),
    "misaligned": misaligned,
    "read_only": read_only,
    "subclass": lambda array: array.view(Subclass),
    "dlpack": Producer,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", OPS)
def test_same_result_as_a_clean_copy(place, name, form):
    op = placeops.get_op(name)
    clean = build_sample(op, op.cases[0], "float32")
    odd = replace(clean, inputs={key: FORMS[form](array) for key, array in clean.inputs.items()})
    np.testing.assert_equal(odd.run(place=place), clean.run(place=place))


def share_memory(a, b):
    """On their own device. Copies on the host never do."""
    if isinstance(a, NpuTensor):
        return a.block is b.block
    return (np if isinstance(a, np.ndarray) else sys.modules["cupy"]).may_share_memory(a, b)


def test_a_view_is_seen_to_share_memory(place):
    x = to_place(randn(2, 3), place)
    assert share_memory(run_op("reshape", x, shape=[6]), x)


@pytest.mark.parametrize("name", OPS)
def test_inputs_are_neither_written_nor_returned(place, name):
    op = placeops.get_op(name)
    sample = build_sample(op, op.cases[0], "float32")
    inputs = {key: to_place(array.copy(), place) for key, array in sample.inputs.items()}
    outputs = op.unpack(run_op(op, **inputs, **sample.attrs))
    np.testing.assert_equal({key: to_numpy(x) for key, x in inputs.items()}, sample.inputs)
    for output in (each for each in outputs.values() if each is not None):
        assert not any(share_memory(output, each) for each in inputs.values())


def test_broadcast_input(place):
    x = np.broadcast_to(randn(4, 1), (3, 4, 5))
    results = [
        to_numpy(run_op("group_norm", each, groups=2, place=place).y) for each in (x, x.copy())
    ]
    np.testing.assert_array_equal(*results)


def test_lists_take_the_dtype_of_the_arrays(place):
    assert run_op("mul", [[1, 2]], np.float16([[3], [4]]), place=place).dtype == np.float16
    x = randn(1, 2, dtype="float16")
    result = run_op(
        "group_norm_grad", x, [1, 1], None, [[0]], [[1]], [[1, 0]], groups=1, place=place
    )
    assert result.scale_grad.dtype == np.float16


def test_lists_alone_are_double_precision():
    out = run_op("mul", [[1, 2]], [[3], [4]])
    assert (out.dtype, out.tolist()) == (np.float64, [[11]])
    assert run_op("eigvalsh", [[1, 0], [1j, 1]]).eigenvectors.dtype == np.complex128
    assert run_op("eigvalsh_grad", [[1j, 0], [0, 1]], np.ones(2, np.float32)).dtype == np.complex64
    assert run_op("mul", [[10**20]], [[1]]) == 1e20


@pytest.mark.parametrize("dtype", [np.int32, [("field", np.float32)]])
def test_a_list_is_not_blamed_for_an_array_s_dtype(dtype):
    with pytest.raises(InvalidArgumentError, match="x has dtype"):
        run_op("mul", np.zeros((1, 1), dtype), [[0.5]])


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (np.ma.masked_array(np.ones((2, 1), np.float16)), "masked"),
        (np.ones((2, 1), object), "dtype object"),
        ([[1], [2, 3]], "equal length"),
        ([["1"], ["2"]], "numbers"),
        ([[None], [1]], "numbers"),
        ([[1j], [1]], "complex"),
        ([[1e9], [1]], "cannot represent"),
        ([[1e-20], [1]], "cannot represent"),
        ([np.ma.masked_array([1.0]), [1]], "masked"),
        ("12", "must be an array"),
        ({1: 2}, "must be an array"),
    ],
)
def test_what_is_no_array_is_refused(y, cause):
    with pytest.raises(InvalidArgumentError, match=f"mul: y .*{cause}"):
        run_op("mul", np.ones((1, 2), np.float16), y)
