"""A Program's int64 values on a device that has only int32: the same numbers, or an error."""

import functools

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError, capture, run_op, to_numpy
from placeops.registry import SAME
from tests.limited_device import register_device

pytestmark = pytest.mark.filterwarnings("ignore::placeops.FallbackWarning")
TABLE = np.arange(40, dtype="f").reshape(10, 4)
LOW, HIGH = -(2**31), 2**31 - 1


@pytest.fixture(autouse=True)
def device(scratch_registry):
    return register_device()


def lookup(ids):
    rows = run_op("embedding", (ids + ids.arange(ids.shape[0])) % 10, TABLE)
    return rows, rows.argmax(0) * 2, ids


def test_every_call_and_shape_gives_the_hosts_values():
    on_device, on_host = capture(lookup, place="box"), capture(lookup)
    for length in (3, 3, 3, 5, 7, *[6] * 18):
        ids = np.random.default_rng(length).integers(-(2**30), 2**30, length)
        for found, expected in zip(on_device(ids), on_host(ids), strict=True):
            assert placeops.place_of(found) == "box"
            np.testing.assert_array_equal(to_numpy(found), expected)


def test_an_input_that_does_not_fit_is_refused_at_every_call():
    function = capture(lookup, place="box")
    for _ in range(3):
        function(np.array([1, 2]))
        with pytest.raises(InvalidArgumentError, match=f"holds {2**32}, .* box stores no int64"):
            function(np.array([1, 2**32]))


_ATTRS = {
    "bitwise_right_shift": {"is_arithmetic": False},
    "cast": {"dtype": "int64"},
    "clip": {"min": 0},
    "expand": {"shape": [2, 2]},
    "flip": {"axis": [0]},
    "full_like": {"value": 3},
    "pad": {"paddings": [1, 1, 0, 0]},
    "put_along_axis": {"axis": 0, "reduce": "add"},
    "reshape": {"shape": [4]},
    "scale": {"scale": 3, "bias": 1},
    "slice": {"axes": [0], "starts": [1], "ends": [2]},
    "split": {"num_or_sections": 2},
    "tile": {"repeat_times": [2]},
    "transpose": {"perm": [1, 0]},
    "unsqueeze": {"axis": [0]},
    "take_along_axis": {"axis": 0},
    "reduce_sum": {"axes": [1]},
    "reduce_max": {"axes": [1]},
}
_OPS = [
    op for op in map(placeops.get_op, placeops.list_ops()) if "int64" in op.dtypes and op.inputs
]


@pytest.mark.parametrize("op", _OPS, ids=lambda op: op.name)
def test_no_op_wraps_around_unnoticed(op):
    def function(x, y):
        values = iter([x, y])
        others = {"condition": np.eye(2, dtype=bool), "indices": np.array([1, 0])}
        others["indices"] = (
            np.eye(2, dtype=int) if op.name.endswith("along_axis") else others["indices"]
        )
        inputs = [
            [x, y] if slot.variadic else next(values) if slot.dtype is SAME else others[slot.name]
            for slot in op.inputs
        ]
        result = run_op(op, *inputs, **_ATTRS.get(op.name, {}))
        return result[0] if isinstance(result, list | tuple) else result

    on_device, on_host = capture(function, place="box"), capture(function)
    pairs = [(3, 2), (-7, 3), (HIGH, 1), (HIGH, -1), (HIGH, 0), (LOW, -1), (LOW, 1), (2**16, 2)]
    for pair in pairs:
        x, y = (np.full((2, 2), each) for each in pair)
        exact = on_host(x, y)
        is_beyond_int64 = op.name == "prod" and abs(pair[0]) ** 4 >= 2**63
        if (exact == exact.astype(np.int32)).all() and not is_beyond_int64:
            np.testing.assert_array_equal(to_numpy(on_device(x, y)), exact)
        else:
            with pytest.raises(InvalidArgumentError, match="out of range for int32"):
                on_device(x, y)


@pytest.mark.parametrize("value", [2.0**31, -3e9, np.inf])
def test_a_float_that_does_not_fit_is_refused(value):
    function = capture(lambda x: x.astype("int64"), place="box")
    assert to_numpy(function(np.array([2.0**31 - 128, np.nan], "f"))).tolist() == [HIGH - 127, 0]
    with pytest.raises(InvalidArgumentError, match="out of range for int32"):
        function(np.array([0, value], "f"))


@pytest.mark.parametrize(
    "large", [lambda x: x + 2**40, lambda x: x + x.full(2**40)], ids=["constant", "fill"]
)
def test_a_constant_that_does_not_fit_is_refused(large):
    function = capture(large, place="box")
    for length in (2, 3, 4):
        with pytest.raises(InvalidArgumentError, match="int32"):
            function(np.arange(length))


def test_a_dtype_with_no_stand_in_stays_on_the_host():
    def function(image):
        return (image.astype("float64") * np.array([0.5, 2])).astype("float32") + 1

    image = np.array([10, 200], np.uint8)
    with pytest.raises(NotFoundError, match="box stores no"):
        capture(function, place="box")(image)
    fallen = capture(function, place="box", fallback="cpu")
    for _ in range(3):
        assert to_numpy(fallen(image)).tolist() == [6, 401]


def test_a_call_on_the_host_gets_int64():
    def function(ids):
        square = run_op("multiply", ids, ids, place="cpu")
        return square, run_op("gather", TABLE, square % 7, place="box")

    square, rows = capture(function, place="box")(np.array([2**20]))
    assert square.tolist() == [2**40]
    assert (to_numpy(rows) == TABLE[2**40 % 7]).all()


def test_a_composite_narrows_its_own_tables():
    x = np.random.default_rng(0).normal(size=(1, 2, 5, 5)).astype("f")
    for op, attrs in [("pool2d", {"kernel_size": [3, 3]}), ("bilinear_interp", {"scale": [2, 2]})]:
        placeops.testing.assert_parity(op, x, **attrs, places=["box"])


def test_a_result_that_comes_back_is_still_int64():
    step = capture(lambda x: x * x + np.int64([0]), place="box")
    state = step(step(np.int64([17])))
    assert to_numpy(state).tolist() == [17**4]
    for function in (step, capture(lambda x: x * x)):
        with pytest.raises(InvalidArgumentError, match="out of range"):
            function(state)
    square, wrapped = capture(lambda x: x * x), np.int32([17**4]) ** 2
    assert to_numpy(square(placeops.to_place(to_numpy(state), "box"))) == wrapped
    with pytest.raises(InvalidArgumentError, match="out of range"):
        square(state)
    assert capture(lambda x: x + 1, place="cpu")(state).tolist() == [17**4 + 1]


def test_terms_that_cancel_hide_no_wrap():
    terms = np.repeat([2**30, 10**6, -(2**30)], [20_000, 5000, 20_000])
    function = capture(functools.partial(run_op, "scatter_add"), place="box")
    with pytest.raises(InvalidArgumentError, match="out of range"):
        function(np.int64([0]), np.zeros_like(terms), terms)


def test_a_weight_that_only_a_fallback_reads_stays_on_the_host():
    function = capture(lambda x: (x @ TABLE).tanh() + TABLE[0], place="box", fallback="cpu")
    for rows in (3, 3, 3, 5, 6, 6):
        x = np.linspace(0, 0.01, rows * 10, dtype="f").reshape(rows, 10)
        np.testing.assert_allclose(to_numpy(function(x)), np.tanh(x @ TABLE) + TABLE[0], rtol=1e-5)
    with placeops.trace() as trace:
        function(x)
    copied = [event.inputs[0].shape for _, event in trace.walk() if not event.kernel]
    assert x.shape in copied
    assert TABLE.shape not in copied


@pytest.mark.parametrize("name", ["max", "min"])
def test_an_extremum_of_no_elements_does_not_fit(name):
    function = capture(lambda x: getattr(x, name)(0), place="box")
    for rows in (2, 3, 4):
        assert to_numpy(function(np.ones((rows, 2), np.int64))).tolist() == [1, 1]
    assert function(np.ones((2, 0), np.int64)).shape == (0,)
    with pytest.raises(InvalidArgumentError, match="out of range"):
        function(np.ones((0, 2), np.int64))
