"""The edge profile's limits, and what a change of profile does to all that came before it."""

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError, npu, run_op, to_numpy, to_place
from placeops.registry import DTYPES, Place, as_dtype, get_backend
from placeops.registry.backends import open_place
from placeops.testing import check_backend
from tests.support import randn, run_python

pytestmark = [pytest.mark.places("npu"), pytest.mark.usefixtures("edge")]

X = np.linspace(-3, 3, 101, dtype=np.float32)


def dtypes_of(op):
    return {each.dtype for each in placeops.list_kernels(op, "npu")}


def is_from_the_table(exp_of_x):
    return np.abs(to_numpy(exp_of_x) / np.exp(X) - 1).max() > 1e-5


@pytest.mark.parametrize("profile", ["default", "edge"])
def test_it_holds_the_dtypes_that_it_declares_and_no_other(place, profile):
    npu.configure(profile=profile)
    backend, lacking = get_backend("npu"), {"bfloat16", "float64", "complex64", "complex128"}
    lacking |= {"uint16", "uint32", "uint64", *(["int64"] if profile == "edge" else [])}
    assert backend.dtypes == DTYPES.keys() - lacking
    for name in backend.dtypes:
        x = np.arange(3).astype(as_dtype(name))
        assert to_numpy(backend.from_numpy(x, 0)).tobytes() == x.tobytes()
    for name in lacking:  # past the registry, as a leak would come
        with pytest.raises(NotFoundError, match=f"no {name} in its {profile} profile"):
            backend.from_numpy(np.zeros(3, as_dtype(name)), 0)
        with pytest.raises(NotFoundError, match=f"no {name} in its {profile} profile"):
            npu.empty((3,), name)


def test_an_instruction_refuses_what_the_profile_lacks(place):
    npu.configure(profile="default")
    x, out = to_place(randn(2, 2), place), npu.empty((2, 2), "float32")
    ids = to_place(np.int64([1, 0]), place)
    earlier = [
        npu.NpuOpRunner("MatMul", [x, x], [out]),
        npu.NpuOpRunner("GatherV2D", [x, ids], [out]),
    ]
    npu.configure(profile="edge")
    for attempt in (earlier[0].run, lambda: npu.NpuOpRunner("MatMul", [x, x], [out])):
        with pytest.raises(InvalidArgumentError, match=r"MatMul: .* only float16 in the edge"):
            attempt()
    for attempt in (earlier[1].run, lambda: npu.NpuOpRunner("GatherV2D", [x, ids], [out])):
        with pytest.raises(NotFoundError, match="GatherV2D: The NPU has no int64"):
            attempt()
    assert to_numpy(ids).tolist() == [1, 0]


def test_the_kernels_and_the_description_follow_the_profile(place):
    for profile, products, rtol in [
        ("default", {"float16", "float32"}, None),
        ("edge", {"float16"}, 1e-4),
    ]:
        npu.configure(profile=profile)
        assert dtypes_of("matmul") == products
        assert {each.tolerance.rtol for each in placeops.list_kernels("exp", "npu")} == {rtol}
        assert open_place(Place("npu")).endswith(f"{profile} profile")
    with pytest.raises(NotFoundError, match="float32"):
        run_op("matmul", randn(2, 2), randn(2, 2), place=place)


def test_nothing_planned_earlier_goes_stale(place):
    x, out, zeros = to_place(X, place), npu.empty(X.shape, "float32"), np.zeros_like(X)
    captured = placeops.capture(lambda x: run_op("exp", run_op("add", x, zeros)))
    runner = npu.NpuOpRunner("Exp", [x], [out])
    for profile in ("default", "edge", "default"):
        npu.configure(profile=profile)
        for _ in range(3):
            runner.run()
            for result in (run_op("exp", x), captured(x), out):
                assert is_from_the_table(result) == (profile == "edge")


def test_a_narrowed_result_is_plain_int32_once_the_device_has_int64(place):
    double = placeops.capture(lambda x: x + x, place=place)
    narrowed = double(np.int64([1, 2]))
    npu.configure(profile="default")
    np.testing.assert_array_equal(to_numpy(double(narrowed)), np.int32([4, 8]), strict=True)


def test_a_user_s_kernels_survive(place, scratch_registry):
    def twice(ctx, x):
        return run_op("add", x, x)

    for op, options in {"exp": {"replace": True}, "tanh": {"name": "mine"}}.items():
        placeops.register_kernel(op, device="npu", dtypes=["float32"], **options)(twice)
    for profile in ("default", "edge"):
        npu.configure(profile=profile)
        for op in ("exp", "tanh"):
            np.testing.assert_array_equal(to_numpy(run_op(op, X, place=place)), 2 * X)
        assert [x.name for x in placeops.list_kernels("exp", "npu")] == ["default"] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"profile": "tiny"},
        {"profile": ["edge"]},
        {"profile": "default", "engine": "cuda"},
        {"profile": "default", "capacity": 0},
        {"profile": "", "engine": "numpy"},
    ],
)
def test_a_bad_setting_changes_nothing(place, settings):
    before = get_backend("npu").child_environment()
    with pytest.raises(InvalidArgumentError, match="must be"):
        npu.configure(**settings)
    assert get_backend("npu").child_environment() == before
    assert dtypes_of("matmul") == {"float16"}


def test_the_variable_chooses_it_and_a_bad_one_can_be_mended():
    code = """
        import numpy as np, placeops
        def products():
            try:
                return [each.dtype for each in placeops.list_kernels("matmul", "npu")]
            except placeops.PlaceopsError as error:
                return str(error)
        print(products())
        placeops.npu.configure(profile="edge")
        print(products())
    """
    assert run_python(code, PLACEOPS_NPU_PROFILE="edge") == "['float16']\n['float16']"
    assert run_python(code, PLACEOPS_NPU_PROFILE="egde").endswith("got 'egde'.\n['float16']")


WITNESS = """
import placeops
from placeops.registry import get_backend

@placeops.register_kernel("abs", device="npu", dtypes=["float32"], name="witness")
def witness(ctx, x):
    raise RuntimeError(" ".join(get_backend("npu").child_environment().values()))
"""


@pytest.mark.thorough
def test_a_check_s_children_have_the_same_engine_and_profile(
    place, scratch_registry, tmp_path, monkeypatch
):
    engine = get_backend("npu").child_environment()["PLACEOPS_NPU_ENGINE"]
    monkeypatch.setenv("PLACEOPS_NPU_ENGINE", "numpy" if engine == "opencl" else "opencl")
    monkeypatch.setenv("PLACEOPS_NPU_PROFILE", "default")
    (module := tmp_path / f"witness_{engine}.py").write_text(WITNESS)
    options = {"imports": [module], "isolate": True, "jobs": 2, "quick": True}
    report = check_backend(place, ["abs"], ["float32"], **options)
    assert report.description.endswith("edge profile")
    assert report.failures
    assert all(f"{engine} edge" in each.message for each in report.failures)


@pytest.mark.thorough
def test_a_child_whose_imports_change_the_profile_is_refused(tmp_path):
    module = tmp_path / "chooses_default.py"
    module.write_text("import placeops\nplaceops.npu.configure(profile='default')")
    options = {"imports": [module], "isolate": True, "quick": True}
    assert check_backend("npu", ["abs"], ["float32"], **options).ok
    npu.configure(profile="edge")
    with pytest.raises(placeops.BackendUnavailableError, match="The imports left it with"):
        check_backend("npu", ["abs"], ["float32"], **options)
