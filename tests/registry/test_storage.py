"""A device is handed only the dtypes that it says it stores."""

import functools

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError, explain, run_op, to_numpy, to_place
from placeops.registry import Input, Output, fixed_dtype
from placeops.testing import assert_parity, check_backend, check_grad, record, shadow
from tests.limited_device import LimitedBackend, register_device
from tests.support import Boxed

pytestmark = pytest.mark.filterwarnings("ignore::placeops.FallbackWarning")
TABLE = np.arange(12, dtype="f").reshape(4, 3)


@pytest.fixture
def device(scratch_registry):
    return register_device()


@pytest.mark.parametrize("indices", [[3, 0], np.array([3, 0]), np.array([3, 9, 0], ">i8")[::2]])
def test_indices_are_narrowed(device, indices):
    for _ in range(2):
        assert (to_numpy(run_op("gather", TABLE, indices, place="box")) == TABLE[[3, 0]]).all()
        assert (to_numpy(run_op("embedding", indices, TABLE, place="box")) == TABLE[[3, 0]]).all()


@pytest.mark.parametrize("index", [2**32 + 1, 2**31, -(2**32) + 1])
def test_an_index_that_does_not_fit_is_refused_at_every_call(device, index):
    run_op("gather", TABLE, np.array([1]), place="box")
    with pytest.raises(InvalidArgumentError, match=f"gather: indices holds {index}, .* no int64"):
        run_op("gather", TABLE, np.array([index]), place="box")


@pytest.mark.parametrize("op", ["argmax", "argmin"])
def test_positions_come_as_int32(device, op):
    found = run_op(op, TABLE, axis=0, place="box")
    assert found.dtype == "int32"
    assert (to_numpy(found) == getattr(TABLE, op)(0)).all()


def test_an_axis_too_long_for_int32_positions_is_refused(device):
    with pytest.raises(InvalidArgumentError, match="int32 cannot index"):
        run_op("argmax", np.broadcast_to(np.float32(0), 2**31 + 1), place="box")


@pytest.mark.parametrize("dtype", ["int64", "float64", "uint8"])
def test_other_values_are_refused_or_stay_on_the_host(device, dtype):
    x = np.array([1, 200]).astype(dtype)
    with pytest.raises(NotFoundError, match=f"box stores no {dtype}, only float16, float32"):
        to_place(x, "box")
    for op, inputs, attrs in [("reshape", x, {"shape": [2, 1]}), ("cast", TABLE, {"dtype": dtype})]:
        with pytest.raises(NotFoundError, match=f"box stores no {dtype}"):
            run_op(op, inputs, **attrs, place="box")
        assert f"box stores no {dtype}" in explain(op, inputs, **attrs, place="box")
        kept = run_op(op, inputs, **attrs, place="box", fallback="cpu")
        assert (type(kept), kept.dtype) == (np.ndarray, dtype)
    back = run_op("cast", x, dtype="float32", place="box", fallback="cpu")
    assert to_numpy(back).tolist() == [1, 200]
    assert isinstance(back, Boxed)
    assert dtype not in {x.dtype for x in placeops.list_kernels("reshape", "box")}


def test_a_fallback_gets_its_indices_as_they_were_given(device):
    found = run_op("gather", TABLE.astype("d"), np.array([2]), place="box", fallback="cpu")
    assert found.tolist() == [[6, 7, 8]]
    found = run_op("argmax", np.array([1, 2**40, 3]), place="box", fallback="cpu")
    assert (found.dtype, to_numpy(found)) == ("int32", 1)


def test_a_users_op_has_its_indices_narrowed(device):
    placeops.register_op(
        "pick",
        inputs=[Input("x"), Input("at", dtype=fixed_dtype("int64", "int32"))],
        outputs=[Output("out")],
        dtypes=["float32"],
        infer_shape=lambda x, at: at.shape,
    )
    kernel = placeops.register_kernel("pick", device="box", dtypes=["float32"])
    kernel(lambda ctx, x, at: Boxed(x.data[at.data]))
    arguments = TABLE[1], np.array([2, 0])
    captured = placeops.capture(lambda x, at: run_op("pick", x, at), place="box")
    for found in (run_op("pick", *arguments, place="box"), captured(*arguments)):
        assert to_numpy(found).tolist() == [5, 3]


def test_a_gradient_goes_through_narrowed_indices(device):
    _, pullback = placeops.vjp("embedding", np.array([3, 3, 0]), TABLE, place="box")
    assert to_numpy(pullback(np.ones((3, 3), "f")).weight_grad)[:, 0].tolist() == [1, 0, 0, 2]


def test_explain_says_what_is_narrowed_and_what_is_lacking(device):
    assert "narrows to int32, since box stores no int64: x" in explain(
        "embedding", [1], TABLE, place="box"
    )
    text = explain("conv2d", np.ones((1, 1, 4, 4), "f"), np.ones((1, 1, 3, 3), "f"), place="box")
    assert "lacks matmul for float32. box has products only in 16 bits" in text


def test_a_device_with_no_integers_is_not_said_to_have_what_needs_them(scratch_registry):
    register_device(["float32"], matmul=["float32"])
    assert not placeops.list_kernels("pool2d", "box")
    assert not placeops.list_kernels("embedding", "box")
    with pytest.raises(NotFoundError, match=r"box stores no .*int64"):
        run_op("pool2d", np.ones((1, 1, 4, 4), "f"), kernel_size=[3, 3], place="box")


@pytest.mark.parametrize("dtypes", ["float32", [], {"float"}, [np.float32], 5])
def test_the_declaration_is_checked(scratch_registry, dtypes):
    backend = LimitedBackend([])
    backend.dtypes = dtypes
    with pytest.raises(InvalidArgumentError, match="dtype"):
        placeops.register_backend(backend)


def test_live_checks_judge_a_call_as_the_device_gets_it(device, tmp_path):
    labels = np.array([[0], [1], [2], [0]])
    exp = functools.partial(device.run, "exp")  # so that a composite's limit is found by unfolding
    placeops.register_kernel("exp", device="box", dtypes=["float32"], rtol=1e-4, replace=True)(exp)
    assert_parity("cross_entropy_with_softmax", TABLE, labels, places=["cpu", "box"])
    assert_parity("argmax", TABLE, places=["box", "cpu"])
    check_grad("cross_entropy_with_softmax", TABLE, labels, place="box")
    with record(tmp_path / "calls.npz"), shadow():
        run_op("cross_entropy_with_softmax", TABLE, labels, place="box")
        run_op("argmax", TABLE, place="box")
    assert (
        check_backend("box", calls=tmp_path / "calls.npz").summary().endswith("2 passed, 0 failed")
    )


@pytest.mark.parametrize(
    "dtypes", [("float16", "float32"), ("float16", "float32", "int32", "bool")]
)
def test_complete_asks_for_what_the_device_can_have(scratch_registry, dtypes):
    register_device(dtypes)
    ops = ["mul", "matmul", "equal", "gather", "cast", "softmax", "eigvalsh"]
    report = check_backend("box", ops[:-1], complete=True, quick=True)
    assert report.ok, report
    assert any("matmul" in x and "in float32" in x for x in report.unchecked)
    assert check_backend("box", ops[-2:], complete=True, quick=True).missing == [
        ("eigvalsh", x) for x in placeops.get_op("eigvalsh").dtypes if x in dtypes
    ]
