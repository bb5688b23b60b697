"""Which products a 16-bit op's composite runs, on devices with different matrix units."""

import numpy as np
import pytest

from placeops import run_op, to_numpy
from placeops.testing import assert_parity
from tests.limited_device import register_device


def half(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16)


CALLS = {
    "conv2d": ([half(2, 3, 6, 6), half(4, 3, 3, 3)], {"paddings": [1, 1]}),
    "fused_conv2d_add_act": ([half(2, 3, 6, 6), half(4, 3, 3, 3), half(4)], {}),
    "conv2d_transpose": ([half(2, 3, 4, 4), half(3, 2, 3, 3)], {}),
    "fused_gemm_epilogue": ([half(5, 8), half(8, 3), half(3)], {}),
    "mul": ([half(5, 8), half(8, 3)], {}),
    "scaled_dot_product_attention": ([half(1, 5, 2, 8), half(1, 6, 2, 8), half(1, 6, 2, 8)], {}),
}
NARROW, WIDENING, WIDE = (
    ("matmul", "float16"),
    ("widening_matmul", "float16"),
    ("matmul", "float32"),
)


def products(device, op):
    inputs, attrs = CALLS[op]
    assert_parity(op, *inputs, **attrs, places=["box"])
    device.calls.clear()
    run_op(op, *inputs, **attrs, place="box")
    return set(device.products())


@pytest.mark.parametrize("op", CALLS)
def test_a_float16_matmul_is_enough(scratch_registry, op):
    assert products(register_device(matmul=["float16"]), op) == {NARROW}


@pytest.mark.parametrize("op", CALLS)
def test_a_widening_matmul_is_enough(scratch_registry, op):
    assert products(register_device(matmul=[], widening=["float16"]), op) == {WIDENING}


@pytest.mark.parametrize("widening", [[], ["float16"]])
@pytest.mark.parametrize("op", CALLS)
def test_nothing_is_rounded_where_float32_would_serve(scratch_registry, op, widening):
    device = register_device(matmul=["float16", "float32"], widening=widening)
    is_summed_on = op not in ("conv2d", "mul")
    expected = NARROW if not is_summed_on else WIDENING if widening else WIDE
    assert products(device, op) == {WIDE if "attention" in op else expected}


def test_a_convolution_needs_no_float32(scratch_registry):
    device = register_device(["float16", "int32"])
    assert products(device, "conv2d") == {NARROW}


def test_a_sum_beyond_float16_survives_until_its_bias(scratch_registry):
    register_device(matmul=["float16"], widening=["float16"])
    x, y, bias = (np.array(each, "e") for each in ([[300]], [[300]], [-60000]))
    assert to_numpy(run_op("fused_gemm_epilogue", x, y, bias, place="box")) == 30000
