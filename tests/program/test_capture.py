"""`capture`: what is traced, what is replayed, and whose the results are."""

import collections
import enum
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, capture, run_op, to_numpy, to_place, value_and_grad
from placeops.program import Step
from placeops.program.cache import MAX_SIGNATURES
from placeops.testing import DivergenceError, shadow
from tests.support import Boxed, randn


def block(x, scale, bias):
    return run_op("silu", run_op("group_norm", x, scale, bias, groups=2).y)


BLOCK_INPUTS = randn(2, 4, 5), randn(4), randn(4, seed=1)


def counted(function):
    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return function(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def test_a_replay_has_the_bits_of_the_eager_calls(place):
    traced = counted(block)
    captured = capture(traced)
    for seed in range(4):
        inputs = [to_place(x + seed, place) for x in BLOCK_INPUTS]
        result = captured(*inputs)
        assert placeops.place_of(result) == place
        np.testing.assert_array_equal(to_numpy(result), to_numpy(block(*inputs)))
    assert traced.calls == 1
    assert placeops.place_of(capture(block, place=place)(*BLOCK_INPUTS)) == place


def test_a_program_prints_a_line_for_each_op():
    assert str(capture(block).program(*BLOCK_INPUTS)).splitlines() == [
        "program(%0: float32[2, 4, 5], %1: float32[4], %2: float32[4]):",
        "  %3: float32[2, 4, 5], _, _ = group_norm(%0, %1, %2, groups=2, epsilon=1e-05, "
        "data_layout='NCHW')",
        "  %6: float32[2, 4, 5] = silu(%3)",
        "  return %6",
    ]


def test_arguments_and_results_may_be_nested():
    pair = collections.namedtuple("pair", "low high")

    @capture
    def function(tree, factor, *, name):
        low, (high,) = tree["items"]
        return {name: pair(low * factor, [high + 1, None]), "count": 2}

    for factor in (2, 3.0, 2):
        found = function({"items": (np.float32([1]), [np.float32(5)])}, factor, name="out")
        assert found == {"out": pair([factor], [6, None]), "count": 2}


def test_other_arguments_are_told_apart_by_type_and_sign():
    divide = capture(lambda x, y: x / y)
    assert [divide(np.ones(1), y)[0] for y in (0.0, -0.0, 0.0)] == [np.inf, -np.inf, np.inf]
    with pytest.raises(InvalidArgumentError, match="hashable"):
        divide(np.ones(1), {1})


EQUAL_VALUES = [
    (1, True, 1.0, 1 + 0j, Fraction(1)),
    (0.0, -0.0, Decimal("0"), Decimal("-0")),
    ((1, (0.0,)), (True, (0.0,)), (1, (-0.0,))),
    (frozenset({1}), frozenset({True})),
    ("a", enum.StrEnum("Letter", "a").a),
]


@pytest.mark.parametrize("values", [*EQUAL_VALUES, (1, np.int8(1), np.True_)], ids=repr)
def test_equal_keys_of_other_types_are_told_apart(values):
    captured = capture(lambda tree: {key: x + 1 for key, x in tree.items()})
    for key in values * 2:
        assert repr(list(captured({key: np.ones(1)}))) == repr([key])


@pytest.mark.parametrize("values", EQUAL_VALUES, ids=repr)
def test_equal_arguments_of_other_types_are_told_apart(values):
    captured = capture(repr)
    assert list(map(captured, values * 2)) == list(map(repr, values * 2))


class Named(dict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.name = name


class Slotted(dict):
    __slots__ = ("name",)

    def __init__(self, name, **items):
        super().__init__(items)
        self.name = name


class OwnAttributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    """Each item is an attribute too, as in the results of Hugging Face's models."""

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


def reordered(**items):
    tree = collections.OrderedDict(reversed(items.items()))
    tree.move_to_end("b")
    return tree


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (reordered, lambda tree: tree.popitem(last=False)[1]),
        (lambda **items: collections.defaultdict(int, items), lambda tree: tree["a"] + tree["z"]),
        (collections.Counter, lambda tree: tree["a"] + tree["z"]),
        (lambda **items: Named("a", **items), lambda tree: tree[tree.name]),
        (lambda **items: Slotted("a", **items), lambda tree: tree[tree.name]),
        (OwnAttributes, lambda tree: tree.a),
        (Mirrored, lambda tree: tree.a),
    ],
)
def test_a_dict_keeps_its_class(make, read):
    def loss(tree):
        return (read(tree) ** 2).sum()

    a, b = np.float32([3]), np.float32([5])
    kind, identity = type(make(a=a, b=b)), capture(lambda tree: tree)
    identity({"a": a, "b": b})
    same, (value, gradient) = identity(make(a=a, b=b)), value_and_grad(loss)(make(a=a, b=b))
    assert (type(same), list(same), read(same)) == (kind, ["a", "b"], 3)
    assert (type(gradient), value, gradient["b"], read(gradient)) == (kind, 9, 0, 6)


def test_the_attributes_of_a_dict_are_arguments_too():
    captured = capture(lambda tree: tree["x"] * tree.name)
    for factor in (2, 3, np.float32(4), np.float32(5)):
        assert captured(Named(factor, x=np.float32(1))) == factor


def test_a_method_can_be_captured():
    class Layer:
        weight = np.float32([2, 3])

        @capture
        def forward(self, x):
            return self.weight * x

    np.testing.assert_array_equal(Layer().forward(np.float32([1, 2])), [2, 6])


def test_strided_and_swapped_inputs_are_read_rightly():
    captured, x = capture(lambda x: run_op("softmax", x.reshape(2, -1))), randn(4, 6)
    for view in (x.T.copy(), x.T, x.T[::-1], x.T.astype(">f4")) * 2:
        np.testing.assert_array_equal(captured(view), run_op("softmax", view.reshape(2, -1)))


def test_results_share_memory_with_nothing(place):
    constant = randn(2, 2)
    captured = capture(
        lambda x: (x + 1, x + 1, constant, x.constant(constant).reshape(4), x[:]), place=place
    )
    earlier = captured(randn(3))
    for _ in range(3):
        later = captured(randn(3, seed=1))
    np.testing.assert_array_equal(to_numpy(earlier[1]), randn(3) + 1)
    arrays = [constant, *earlier[:4], *later[:4]]
    assert len(set(map(id, arrays))) == len(arrays)
    if place == "cpu":
        assert sum(np.shares_memory(a, b) for a in arrays for b in arrays) == len(arrays)


def test_an_op_that_would_copy_still_does_when_it_is_inlined():
    x = randn(4)
    captured = capture(lambda x: run_op("split", x, num_or_sections=1)[0])
    assert not any(np.shares_memory(captured(x), x) for _ in range(3))


def test_a_constant_moves_once(box):
    weight = randn(2, 2)
    captured, x = capture(lambda x: run_op("mul", x, weight)), to_place(randn(3, 2), "box")
    for _ in range(3):
        np.testing.assert_array_equal(captured(x).data, x.data @ weight)
    assert box.uploads == 2


def test_a_value_is_freed_after_its_last_use(box):
    alive, most = weakref.WeakSet(), []

    @placeops.register_kernel("exp", device="box", dtypes=["float32"])
    def kernel(ctx, x):
        alive.add(out := Boxed(x.data))
        most.append(len(alive))
        return out

    def chain(x):
        for _ in range(20):
            x = x.exp()
        return x

    captured = capture(chain, place="box")
    for _ in range(3):
        captured(randn(2))
    assert (len(most), max(most)) == (60, 2)


def test_a_kernel_may_return_a_strided_array_at_any_call(scratch_registry):
    @placeops.register_kernel("abs", device="cpu", dtypes=["float32"], name="odd", priority=1)
    def kernel(ctx, x):
        return np.asfortranarray(np.abs(x)) if x[0, 0] < 0 else np.abs(x)

    captured, x = capture(lambda x: run_op("softmax", abs(x))), np.abs(randn(3, 5))
    for sign in (1, 1, 1, -1):
        np.testing.assert_array_equal(captured(sign * x), run_op("softmax", x))


def test_a_new_kernel_is_used_by_the_next_call(scratch_registry):
    captured = capture(lambda x: x.exp())
    assert [captured(np.zeros(1)) for _ in range(3)] == [1] * 3
    placeops.register_kernel("exp", device="cpu", dtypes=["float64"], priority=1)(
        lambda _, x: x + 7
    )
    assert captured(np.zeros(1)) == 7


def test_a_back_end_may_take_the_whole_program(box, monkeypatch):
    def compile_program(program, steps):
        assert [each.op.name for each in program.instructions] == ["mul", "mul"]
        assert [step.kernel.name for step in steps] == ["default"] * 2
        return [Step(lambda x: Boxed(np.full((2, 2), 5, "f")), program.inputs, program.outputs)]

    monkeypatch.setattr(box, "compile_program", compile_program)
    captured = capture(lambda x: run_op("mul", run_op("mul", x, x), x), place="box")
    assert [captured(np.ones((2, 2), "f")).data[0, 0] for _ in range(3)] == [4, 5, 5]


def test_trace_and_shadow_see_each_op(scratch_registry):
    captured = capture(block, place="npu")
    for _ in range(3):
        captured(*BLOCK_INPUTS)
    with placeops.trace() as trace:
        captured(*BLOCK_INPUTS)
    assert [each.name for each in trace.events] == ["copy"] * 3 + ["group_norm", "silu"]
    assert "reduce_mean" in [each.name for each in trace.events[3].children]
    placeops.register_kernel("silu", device="npu", dtypes=["float32"])(
        lambda ctx, x: ctx.run_op("abs", x)
    )
    with pytest.raises(DivergenceError, match="silu diverges"), shadow():
        captured(*BLOCK_INPUTS)


def test_fallback_and_place_hold_inside_a_replay(box):
    x = to_place(randn(2, 2), "box")
    expected = np.exp(x.data @ x.data) @ x.data

    def function(x, **options):
        return run_op("mul", run_op("exp", run_op("mul", x, x), **options), x, place="box")

    with pytest.raises(placeops.NotFoundError, match="exp: no kernel"):
        capture(function)(x)
    with pytest.warns(placeops.FallbackWarning):
        capture(function)(x, fallback="cpu")
    for captured, options in [
        (capture(function), {"fallback": "cpu"}),
        (capture(function, fallback="cpu"), {}),
        (capture(function), {"place": "cpu"}),
    ]:
        for _ in range(3):
            np.testing.assert_array_equal(captured(x, **options).data, expected)


def test_an_eager_composite_may_read_values(scratch_registry):
    schema = {"inputs": [placeops.Input("x")], "outputs": [placeops.Output("out")]}
    placeops.register_op("upright", **schema, dtypes=["float32"], infer_shape=lambda x: x)

    @placeops.register_composite("upright", dtypes=["float32"], needs=[("abs", "float32")])
    def upright(ctx, x):
        return ctx.run_op("abs" if to_numpy(x)[0] < 0 else "exp", x)

    captured = capture(lambda x: run_op("upright", x))
    assert [captured(np.float32([x]))[0] for x in (-2, 0, -3)] == [2, 1, 3]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x if x.sum() > 0 else -x,
        to_numpy,
        np.asarray,
        np.exp,
        np.sum,
        float,
        lambda x: x[x > 0],
    ],
)
def test_reading_a_symbolic_value_says_so(read):
    with pytest.raises(InvalidArgumentError, match="values of a symbolic tensor"):
        capture(read)(randn(3))


def test_a_tensor_that_was_kept_is_refused():
    kept = []
    capture(lambda x: kept.append(x))(randn(3))
    uses = [lambda: kept[0] + 1, lambda: capture(lambda x: x * kept[0])(randn(3))]
    for use in (*uses, lambda: capture(lambda x: x)(kept[0])):
        with pytest.raises(InvalidArgumentError, match="kept after"):
            use()


def test_inputs_on_two_places_need_a_place():
    with pytest.raises(InvalidArgumentError, match="different places"):
        capture(lambda x, y: x + y)(randn(2), to_place(randn(2), "npu"))


def test_the_cache_is_bounded_and_keeps_what_is_used():
    traced = counted(lambda x, rate: x * rate)
    captured, x = capture(traced), randn(2)
    for step in range(3 * MAX_SIGNATURES):
        captured(x, 0.5), captured(x, float(step))
    assert traced.calls == 1 + 3 * MAX_SIGNATURES
    captured(x, 0.0)
    assert traced.calls == 2 + 3 * MAX_SIGNATURES


def test_threads_share_a_captured_function(place):
    captured, start = capture(lambda x: (x * x + x).sum(0), place=place), threading.Barrier(4)

    def work(seed):
        start.wait()
        for step in range(15):
            x = np.full((2, 1 + step % 3), seed + step, np.float32)
            np.testing.assert_array_equal(to_numpy(captured(x)), (x * x + x).sum(0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_constant_has_the_values_that_it_had_when_it_was_read():
    mask = np.zeros(3, "f")

    def function(x):
        total = 0
        for position in range(3):
            mask[:] = np.arange(3) == position
            total = total + (x * mask).sum()
        return total

    captured, x = capture(function), np.float32([10, 20, 30])
    assert captured(x) == 60
    mask[:] = 9
    assert captured(x) == 60


def test_a_copy_for_a_result_is_not_merged_with_the_users_own():
    results = capture(lambda x: (y := x.exp(), y, y.copy(), y * 1))(randn(3))
    assert sum(np.shares_memory(a, b) for a in results for b in results) == 4


def test_a_number_goes_where_the_arrays_are():
    on_npu = to_place(np.float32([2]), "npu")
    result = capture(lambda w, rate: w - rate * w)(on_npu, np.float32(0.25))
    assert (placeops.place_of(result), to_numpy(result)) == ("npu", 1.5)
    with pytest.raises(InvalidArgumentError, match="different places"):
        capture(lambda x: x * on_npu)(randn(1))


def test_a_result_in_an_unknown_container_is_refused():
    with pytest.raises(InvalidArgumentError, match="returned a deque"):
        capture(lambda x: collections.deque([x]))(randn(1))


def product(x, y):
    return (x * y).sum(), x


@capture
@value_and_grad
def decorated(x):
    return (x * x).sum()


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @capture
    def scale(self, x):
        return x * self.factor


def test_a_wrapper_pickles_with_its_options_and_without_its_traces():
    x, y = np.float32([2, 3]), np.float32([5, 7])
    step = capture(value_and_grad(product, (1,), has_aux=True), place="npu", optimize=False)
    unused = pickle.dumps(step)
    step(x, y)
    assert pickle.dumps(step) == unused
    (value, _), (gradient,) = pickle.loads(unused)(x, y)
    assert (placeops.place_of(value), to_numpy(value)) == ("npu", 31)
    np.testing.assert_array_equal(to_numpy(gradient), x)


def test_a_decorated_function_or_method_pickles_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert pickle.loads(pickle.dumps(Scaler(3).scale))(np.float32(2)) == 6


@pytest.mark.parametrize("count", [64, 65, 129, 1500])
def test_each_of_many_inputs_is_part_of_the_signature(count):
    """Python compares nested tuples by recursion, and its limit is 1,000."""
    traced = counted(lambda arrays: run_op("concat", [arrays[0], arrays[-2], arrays[-1]]))
    captured, arrays = capture(traced), [np.float32([k]) for k in range(count)]
    for position in (0, -2, -1):
        arrays[position] = np.float32([7, 8])
        for _ in range(2):
            expected = np.concatenate([arrays[0], *arrays[-2:]])
            np.testing.assert_array_equal(captured(arrays), expected)
    assert traced.calls == 3
    for _ in range(2):
        np.testing.assert_array_equal(run_op("concat", arrays), np.concatenate(arrays))
