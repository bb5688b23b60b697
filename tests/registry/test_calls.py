"""Binding, attributes, options and the signature cache."""

import pickle

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError, explain, run_op
from placeops.registry.state import plan_cache
from tests.support import randn

X, SCALE = randn(2, 4, 3), randn(4)


def test_paddle_spellings_and_numpy_scalars():
    x = randn(2, 3, 4)
    expected = run_op("group_norm", x, SCALE, groups=2, data_layout="NHWC", epsilon=0.5)
    actual = run_op(
        "group_norm",
        X=x,
        Scale=SCALE,
        groups=np.int8(2),
        data_format="nlc",
        epsilon=np.float32(0.5),
    )
    assert actual._fields == ("y", "mean", "variance")
    np.testing.assert_equal(actual, expected)
    a = randn(2, 2)
    gradients = run_op("matmul_with_flatten_grad", X=a, Y=a, outputs=["Y@GRAD"], **{"Out@GRAD": a})
    assert gradients.x_grad is None
    np.testing.assert_array_equal(gradients.y_grad, run_op("mul_grad", a, a, a).y_grad)


def test_outputs_not_asked_for_are_none():
    y, mean, variance = run_op("group_norm", X, groups=2, outputs=["mean"])
    assert (y, variance) == (None, None)
    np.testing.assert_array_equal(mean, run_op("group_norm", X, groups=2).mean)
    assert run_op("group_norm", X, groups=2, outputs=[]) == (None, None, None)


def test_results_pickle():
    result = run_op("group_norm", X, groups=2)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).variance, result.variance)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "words"),
    [
        (["group_nrom", X], {}, NotFoundError, "Did you mean 'group_norm'"),
        ([["mul"], X], {}, NotFoundError, "unknown op"),
        (["group_norm", X], {"group": 2}, InvalidArgumentError, "Did you mean 'groups'"),
        (["group_norm", X, None, None, 2], {}, InvalidArgumentError, "Attributes go by keyword"),
        (["group_norm", X], {"X": X}, InvalidArgumentError, "x twice"),
        (["group_norm"], {"scale": SCALE}, InvalidArgumentError, "x is required"),
        (["group_norm", X], {"groups": 2**70}, InvalidArgumentError, "64 bits"),
        (["group_norm", X], {"groups": X}, InvalidArgumentError, "groups must be an integer"),
        (["group_norm", X], {"epsilon": None}, InvalidArgumentError, "epsilon must be"),
        (["group_norm", X], {"epsilon": 10**400}, InvalidArgumentError, "epsilon must be"),
        (["group_norm", X], {"place": "cpy"}, NotFoundError, "Did you mean 'cpu'"),
        (["group_norm", X], {"place": "cpu:1"}, NotFoundError, "no place 'cpu:1'"),
        (["group_norm", X], {"place": "cpu:-1"}, InvalidArgumentError, "optional index"),
        (["group_norm", X], {"place": ["cpu"]}, InvalidArgumentError, "optional index"),
        (["group_norm", X], {"variant": "referense"}, NotFoundError, "Did you mean 'reference'"),
        (["group_norm", X], {"variant": 1}, InvalidArgumentError, "variant must be"),
        (["group_norm", X], {"fallback": True}, InvalidArgumentError, "fallback must be 'cpu'"),
        (["group_norm", X], {"outputs": ["means"]}, InvalidArgumentError, "Did you mean 'mean'"),
        (["group_norm", X], {"outputs": [["y"]]}, InvalidArgumentError, "unknown output"),
        (["group_norm", X], {"outputs": 1}, InvalidArgumentError, "outputs must be a list"),
    ],
)
def test_bad_calls_name_their_cause(args, kwargs, error, words):
    with pytest.raises(error, match=words) as caught:
        run_op(*args, **{"groups": 2} | kwargs)
    assert len(str(caught.value).splitlines()) <= 5


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: run_op("reduce", X), r"`placeops ops`.*\n.*'reduce_sum' or 'reduce_max'"),
        (lambda: run_op("zzzz", X), r"All \d{3} are listed by `placeops ops`"),
        (lambda: placeops.NpuOpRunner("Add", [], []), r"docs/npu.md.\nDid you mean 'Adds' or"),
        (lambda: run_op("concat", [X] * 300, axis=0, axes=1), "unknown keyword 'axes'"),
    ],
)
def test_an_error_does_not_print_a_long_list(call, words):
    with pytest.raises(placeops.PlaceopsError, match=words) as caught:
        call()
    assert max(map(len, str(caught.value).splitlines())) <= 100


def test_the_rest_of_a_long_list_is_counted():
    listed = placeops.registry.listed
    assert listed(range(1020)).endswith(" 18, 19, and 1,000 more")
    assert [listed("abc"[:count], most=2) for count in (0, 2, 3)] == [
        "none",
        "a, b",
        "a, b, and 1 more",
    ]


def test_errors_are_also_the_builtin_ones():
    for ours, builtin in [
        (InvalidArgumentError, ValueError),
        (NotFoundError, LookupError),
        (placeops.BackendUnavailableError, RuntimeError),
        (placeops.OutOfMemoryError, MemoryError),
    ]:
        assert issubclass(ours, builtin)
        assert issubclass(ours, placeops.PlaceopsError)


@pytest.mark.parametrize(
    ("good", "bad"), [(1, True), (2, 2.0), (np.int64(1), np.True_), (np.int64(2), np.float64(2))]
)
def test_a_cached_signature_lets_no_equal_value_through(good, bad):
    for _ in range(2):
        run_op("group_norm", X, groups=good)
    with pytest.raises(InvalidArgumentError, match="groups must be an integer"):
        run_op("group_norm", X, groups=bad)


@pytest.fixture
def counted(scratch_registry):
    """The op `fill`, and the list of values that its InferShape has seen."""
    seen = []
    placeops.register_op(
        "fill",
        inputs=[placeops.Input("x")],
        attrs=[placeops.FloatAttr("value")],
        outputs=[placeops.Output("out")],
        dtypes=["float32"],
        infer_shape=lambda x, value: seen.append(value) or x,
    )
    register = placeops.register_kernel("fill", device="cpu", dtypes=["float32"])
    register(lambda ctx, x, value: np.full_like(x, value))
    return seen


def test_each_form_of_call_is_inferred_once(counted):
    for _ in range(3):
        run_op("fill", X, value=1.0)
        run_op("fill", x=X, value=np.float32(2))
    assert counted == [1.0, 2.0]


def test_the_sign_of_zero_is_part_of_the_signature(counted):
    signs = [np.signbit(run_op("fill", X, value=zero)).all() for zero in (0.0, -0.0)]
    assert signs == [False, True]


def test_the_cache_is_bounded(counted, monkeypatch):
    monkeypatch.setattr(plan_cache, "capacity", 10)
    for size in range(50):
        run_op("fill", randn(size), value=1.0)
    assert len(plan_cache.plans) == 10


def test_an_output_too_large_is_a_clear_error():
    with pytest.raises(placeops.OutOfMemoryError, match="mul: out of memory on cpu"):
        run_op("mul", randn(2**25, 0), randn(0, 2**25))
    with pytest.raises(InvalidArgumentError, match="too large to address"):
        run_op("mul", randn(2**40, 0), randn(0, 2**40))


def test_outputs_that_numpy_cannot_describe_are_refused():
    with pytest.raises(InvalidArgumentError, match="too large"):
        run_op("group_norm", randn(0, 0), groups=2**62)
    with pytest.raises(InvalidArgumentError, match="too large"):
        run_op("mul", np.ones((1,) * 40), np.ones((1,) * 40), x_num_col_dims=39)


def test_an_op_is_named_by_a_string_whatever_is_cached():
    a = randn(2, 2)
    run_op("mul", x=a, y=a)
    with pytest.raises(NotFoundError):
        run_op(["mul"], a, a, place=placeops.Place("cpu"), outputs=["out"])


def test_explain_names_the_choice_and_the_rest():
    text = explain("group_norm", placeops.TensorMeta((-1, 4), "float32"), groups=2)
    assert "runs: kernel 'default' for float32 on cpu" in text
    assert "not 'reference': it ranks below 'default'" in text
    assert "runs: kernel 'reference'" in explain("group_norm", X, groups=2, variant="reference")


def test_a_place_equals_its_name():
    place = placeops.place_of(np.ones(1))
    assert (place == "cpu", place != "npu", place in {"cpu"}) == (True, True, True)
    assert placeops.Place("gpu", 1) == "gpu:1" != placeops.Place("gpu")
