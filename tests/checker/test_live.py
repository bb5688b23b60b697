"""`assert_parity`, `check_grad` and `shadow`, on data of the caller's."""

import numpy as np
import pytest

import placeops
from placeops import register_kernel, run_op
from placeops.testing import DivergenceError, assert_parity, check_grad, shadow
from tests.support import Boxed, randn

A, B = randn(3, 5), randn(5, 4)


def test_parity(place):
    assert_parity("group_norm", randn(2, 6, 9) + 500, places=["cpu", place], groups=3)


def test_parity_names_the_place_that_is_wrong(box):
    register = register_kernel("mul", device="box", dtypes=["float32"], replace=True)
    register(lambda ctx, x, y, **attrs: Boxed(x.data @ np.float32(np.float16(y.data))))
    with pytest.raises(AssertionError, match=r"^mul on box: out\[\d, \d\]"):
        assert_parity("mul", A, B, places=["cpu", "box"])
    with pytest.raises(placeops.InvalidArgumentError, match="at least one place"):
        assert_parity("mul", A, B, places=[])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("group_norm", [randn(2, 4, 5) + 1000, randn(4)], {"groups": 2}),
        ("spectral_norm", [A, randn(3), randn(5)], {"power_iters": 2}),
        ("eigvalsh", [randn(2, 4, 4)], {"uplo": "U"}),
        ("eigvalsh", [np.eye(3, dtype=np.float32)], {}),
        ("group_norm", [randn(2, 4, 8) + np.float32([0, 1e5])[:, None, None]], {"groups": 2}),
        *(
            ("cos_sim", [A * np.float32([[1], [k], [1]]), A[::-1]], {})
            for k in (0, 1e-5, 1e6, np.nan)
        ),
        ("cos_sim", [A * 1e20, A[:1]], {}),
    ],
)
def test_check_grad(place, op, inputs, attrs):
    check_grad(op, *inputs, place=place, **attrs)


def test_check_grad_runs_where_the_inputs_live(box):
    @register_kernel("mul_grad", device="box", dtypes=["float32"])
    def kernel(ctx, x, y, out_grad, **attrs):
        return Boxed(out_grad.data @ y.data.T), Boxed(x.data.T @ np.ones_like(out_grad.data))

    with pytest.raises(AssertionError, match="mul_grad on box: y_grad"):
        check_grad("mul", Boxed(A), Boxed(B))


def test_shadow_passes_sound_calls(place):
    with shadow() as watcher:
        out, pullback = placeops.vjp("cos_sim", A, A[::-1], place=place)
        pullback(out)
    assert watcher.checked >= 2
    assert watcher.skipped == set()


def test_shadow_names_the_first_op_that_diverges(scratch_registry):
    @register_kernel("sqrt", device="cpu", dtypes=["float32"], name="rough")
    def sqrt(ctx, x):
        return np.sqrt(x) * np.float32(1.0001)

    def model():
        with shadow():
            run_op("cos_sim", run_op("mul", A, B), B[:3], variant="composite")

    with pytest.raises(
        DivergenceError, match=r"(?s)^sqrt diverges .* inside cos_sim.*'rough'"
    ) as caught:
        model()
    assert caught.value.sample.inputs["x"].shape == (3, 1)
