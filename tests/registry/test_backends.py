"""Places, back ends and the kernel table, on a pretend device."""

import warnings

import numpy as np
import pytest

import placeops
from placeops import (
    BackendUnavailableError,
    FallbackWarning,
    InvalidArgumentError,
    KernelError,
    NotFoundError,
    explain,
    list_kernels,
    place_of,
    register_backend,
    register_kernel,
    run_op,
    to_numpy,
    to_place,
)
from tests.support import BoxBackend, Boxed, randn

A, B = randn(2, 3), randn(3, 2)


def register_constant(value, **options):
    register = register_kernel("mul", device="box", dtypes=["float32"], **options)
    register(lambda ctx, x, y, **attrs: Boxed(np.full(ctx.outputs.shape, value, np.float32)))


def constant_that_runs(x=A, **options):
    return to_numpy(run_op("mul", x, B, place="box", **options))[0, 0]


def test_inputs_are_copied_to_the_place_and_results_stay(box):
    out = run_op("mul", A, B, place="crate:1")
    assert str(place_of(out)) == "box:1"
    np.testing.assert_array_equal(to_numpy(out), A @ B)


def test_an_op_runs_where_its_inputs_live(box):
    a = to_place(A, "box:1")
    assert to_place(a, "box:1") is a
    assert str(place_of(run_op("mul", a, B.tolist()))) == "box:1"
    assert isinstance(run_op("mul", a, B, place="cpu"), np.ndarray)
    for other, name in [(B, "cpu"), (to_place(B, "box"), "box")]:
        with pytest.raises(InvalidArgumentError, match=f"different places: box:1, {name}"):
            run_op("mul", a, other)


def test_a_missing_kernel_lists_what_is_registered(box):
    with pytest.raises(
        NotFoundError, match=r"(?s)no kernel for float64 on box.*box \(float32\).*fallback='cpu'"
    ):
        run_op("mul", np.float64(A), np.float64(B), place="box")
    assert box.uploads == 0
    assert "no kernel for float32 on box" in explain("cos_sim", A, A, place="box")


def test_fallback_warns_once_and_moves_the_result_back(box):
    assert "falls back to" in explain("cos_sim", A, A, place="box", fallback="cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [run_op("cos_sim", x, x, place="box:1", fallback="cpu") for x in (A, A, B)]
    assert [(each.category, each.filename) for each in caught] == [(FallbackWarning, __file__)]
    assert str(place_of(results[2])) == "box:1"
    np.testing.assert_array_equal(to_numpy(results[2]), run_op("cos_sim", B, B))


def test_priority_ties_and_supports(box):
    def wide(x, y, **attrs):
        """x needs more than 4 rows."""
        return x.shape[0] > 4

    register_constant(1, name="first", priority=1)
    assert constant_that_runs() == 1
    register_constant(2, name="second", priority=1)
    register_constant(3, name="low", priority=-1)
    register_constant(4, name="wide", priority=9, supports=wide)
    assert [constant_that_runs(), constant_that_runs(randn(5, 3))] == [2, 4]
    assert constant_that_runs(variant="low") == 3
    assert "x needs more than 4 rows" in explain("mul", A, B, place="box")
    with pytest.raises(NotFoundError, match="x needs more than 4 rows"):
        constant_that_runs(variant="wide")


def test_a_name_is_taken_unless_replaced(box):
    register = register_kernel("mul", device="box", dtypes=["float16", "float32"])
    with pytest.raises(InvalidArgumentError, match="replace=True"):
        register(lambda: None)
    assert [kernel.dtype for kernel in list_kernels("mul", "box")] == ["float32"]
    register_constant(7, replace=True)
    assert constant_that_runs() == 7


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtypes": ["int32"]}, "could never run"),
        ({"dtypes": "float32"}, "must be a list"),
        ({"dtypes": ["flaot32"]}, "not a dtype"),
        ({"priority": "high"}, "priority"),
        ({"device": "bxo"}, "Did you mean 'box'"),
    ],
)
def test_bad_registrations(box, options, words):
    with pytest.raises(placeops.PlaceopsError, match=words):
        register_kernel("mul", **{"device": "box", "dtypes": ["float32"]} | options)


def test_bad_backends(box):
    with pytest.raises(InvalidArgumentError, match="already registered"):
        register_backend(BoxBackend())
    with pytest.raises(InvalidArgumentError, match="instance"):
        register_backend(BoxBackend)


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (Boxed(randn(2, 3)), r"InferShape says TensorMeta\(\(2, 2\), float32\)"),
        (Boxed(np.zeros((2, 2))), "float64"),
        (randn(2, 2), "an array on box"),
        (Boxed(randn(2, 2), index=1), "an array on box"),
        (None, "an array on box"),
    ],
)
def test_a_kernel_that_breaks_its_contract_fails_every_time(box, result, words):
    register_kernel("mul", device="box", dtypes=["float32"], replace=True)(lambda *_, **__: result)
    for _ in range(2):
        with pytest.raises(KernelError, match=words):
            run_op("mul", A, B, place="box")


def test_what_a_kernel_is_given(box):
    seen = {}

    @register_kernel("spectral_norm", device="box", dtypes=["float32"])
    def kernel(ctx, weight, u, v, **attrs):
        seen.update(attrs, outputs=ctx.outputs, inner=ctx.run_op("mul", A, B))
        return weight, None, None

    run_op("spectral_norm", A, randn(3), randn(2), dim=-1, place="box:1", outputs=["out"])
    assert str(place_of(seen.pop("inner"))) == "box:1"
    outputs = (placeops.TensorMeta((2, 3), "float32"), None, None)
    assert seen == {"dim": 1, "power_iters": 1, "eps": 1e-12, "outputs": outputs}


@pytest.mark.parametrize("strided", [False, True])
def test_only_a_strided_kernel_sees_strides(scratch_registry, strided):
    @register_kernel("mul", device="cpu", dtypes=["float32"], name="spy", strided=strided)
    def kernel(ctx, x, y, **attrs):
        return np.full((2, 2), x.flags.c_contiguous, np.float32)

    assert run_op("mul", B.T, B, variant="spy").all() != strided


def test_an_unusable_device_lists_its_kernels_and_says_why(scratch_registry):
    class Absent(BoxBackend):
        setups = 0

        def probe(self):
            raise OSError("the driver is too old")

        def register_kernels(self):
            self.setups += 1
            register_kernel("mul", device="box", dtypes=["float32"])("no_such_module:mul")

    register_backend(backend := Absent())
    assert backend.setups == 0
    assert [(k.op, k.device, k.dtype, k.name) for k in list_kernels(device="crate")] == [
        ("mul", "box", "float32", "default")
    ]
    for options in ({}, {"fallback": "cpu"}):
        with pytest.raises(BackendUnavailableError, match="the driver is too old"):
            run_op("mul", A, B, place="box", **options)
    assert "the driver is too old" in explain("mul", A, B, place="box")
    assert backend.setups == 1


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("no_such:f", "No module named"),
        ("bad name:f", "invalid format"),
        ("os:sep", "not a function"),
    ],
)
def test_a_kernel_that_cannot_be_imported_says_so(box, path, words):
    register_kernel("cos_sim", device="box", dtypes=["float32"])(path)
    with pytest.raises(BackendUnavailableError, match=words):
        run_op("cos_sim", A, A, place="box")


def test_a_failed_setup_breaks_only_its_own_device(scratch_registry):
    class Broken(BoxBackend):
        def register_kernels(self):
            register_constant(1)
            raise KeyError("typo")

    register_backend(Broken())
    assert "box" not in {kernel.device for kernel in list_kernels()}
    with pytest.raises(BackendUnavailableError, match="typo"):
        constant_that_runs()
