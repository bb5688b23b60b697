"""One trace serves every size, and gives what a fresh trace at that size gives."""

import gc
import math
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, PlaceopsError, capture, run_op, to_numpy, value_and_grad
from placeops.program.replay import CheckedCall
from placeops.program.symbolic import NOT_READY
from placeops.program.symbolic_replay import CALLS_BEFORE_COMPILING
from tests.stress.networks import NETWORKS, WIDTH, loss_of
from tests.support import BoxBackend, Boxed, randn

from .random_programs import random_arguments, random_function


def outcome(function, *arguments):
    try:
        return list(map(to_numpy, function(*arguments)))
    except PlaceopsError as error:
        return type(error), str(error)


def assert_as_a_fresh_trace(function, seed, count, place):
    captured = capture(function, place=place)
    for arguments in random_arguments(seed, count):
        expected = outcome(capture(function, place=place, optimize=False), *arguments)
        found, label = outcome(captured, *arguments), f"{seed}: {[x.shape for x in arguments]}"
        if isinstance(expected, tuple) or isinstance(found, tuple):
            assert found == expected, label
            continue
        for x, y in zip(found, expected, strict=True):
            scale = np.abs(np.nan_to_num(y)).max(initial=1)
            np.testing.assert_allclose(x, y, rtol=0, atol=2e-5 * scale, err_msg=label, strict=True)
    assert not any("failure" in each for each in captured.why_traced()), seed


def with_gradient(function):
    def both(x, y):
        def loss(x, y):
            return sum(each.tanh().sum() for each in function(x, y))

        value, gradients = value_and_grad(loss, wrt=(0, 1))(x, y)
        return value, *gradients

    return both


def seeds(quick, thorough, slow):
    marks = [()] * quick + [pytest.mark.thorough] * thorough + [pytest.mark.slow] * slow
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


@pytest.mark.places("cpu")
@pytest.mark.parametrize("first", seeds(1, 3, 40))
def test_random_programs(first, place):
    for seed in range(20 * first, 20 * first + 20):
        assert_as_a_fresh_trace(random_function(seed), seed, 16, place)


@pytest.mark.places("cpu")
@pytest.mark.parametrize("first", seeds(1, 3, 40))
def test_random_gradients(first, place):
    for seed in range(1000 + 5 * first, 1005 + 5 * first):
        assert_as_a_fresh_trace(with_gradient(random_function(seed)), seed, 12, place)


@pytest.mark.thorough
@pytest.mark.slow_on("npu-opencl", "emulated_cuda")
@pytest.mark.places("npu", "gpu", "emulated_cuda")
def test_random_programs_on_devices(place):
    for seed in range(2000, 2012):
        assert_as_a_fresh_trace(random_function(seed), seed, 10, place)


def shape_of(name, n):
    return {"resnet": (n % 3 + 2, WIDTH, n, n + 1), "transformer": (1, n, WIDTH)}.get(
        name, (n, WIDTH)
    )


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("is_training", [False, True])
def test_a_network_is_traced_twice_for_all_its_sizes(name, is_training):
    network = NETWORKS[name]
    weights = network.arguments(2)[0]
    if is_training:
        step = value_and_grad(loss_of(network.forward))
        function = lambda x: step(weights, x)[1][0][0]  # noqa: E731
    else:
        function = lambda x: network.forward(weights, x)  # noqa: E731
    captured = capture(function)
    for n in (5, 7, 3, 4, WIDTH, 2, 11):
        x = randn(*shape_of(name, n))
        np.testing.assert_allclose(captured(x), capture(function)(x), rtol=1e-4, atol=1e-6)
    assert len(captured.why_traced()) == 2, captured.why_traced()


def test_a_program_prints_its_symbols_and_guards():
    captured = capture(lambda x, y: run_op("concat", [x, y[:4]]).reshape(-1))
    captured(randn(3, 2), randn(5, 2))
    program = captured.program(randn(6, 2), randn(7, 2))
    assert str(program).splitlines()[:2] == [
        "program(%0: float32[s0, 2], %1: float32[s1, 2]):",
        "  guard s1 >= 4",
    ]
    assert "float32[2*s0 + 8] = reshape" in str(program)
    program = captured.program(randn(9, 2), randn(4, 2))
    assert program.metas_of(program.outputs) == (placeops.TensorMeta((26,), "float32"),)
    assert "float32[14] = reshape" in str(program.at({"s0": 3, "s1": 5}))
    for sizes, message in [
        ({"s0": 3}, "each of the symbols s0, s1"),
        ({"s0": 3, "s1": 3}, "s1 >= 4"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            program.at(sizes)


@pytest.mark.places("npu")
@pytest.mark.slow_on("npu-opencl")
def test_a_composites_guard_names_its_op(place):
    captured = capture(lambda x: run_op("group_norm", x, groups=2).y, place=place)
    for n in (2, 3, 4, 40):
        captured(randn(2, 4, n, 2))
    assert captured.why_traced()[-1].endswith("from the composite of group_norm")


def test_it_says_why_it_traced_again():
    def function(x, y, name="a"):
        return (x * scale if x.shape[0] > 6 else x) + y.sum()

    captured, scale = capture(function), 2
    for shape in [(3, 3), (4, 4), (5, 5), (5, 2), (6, 3), (7, 3), (9, 5), (1, 5)]:
        captured(*map(randn, shape))
    captured(randn(3), randn(3), name="b")
    scale = 3
    assert captured(np.ones(8, "f"), np.zeros(2, "f"))[0] == 3
    line = function.__code__.co_firstlineno + 1
    assert captured.why_traced() == [
        "the first call",
        "axis 0 of array 0 has size 4, and was traced with 3",
        "axis 0 of array 1 has size 2, and shared the symbol s0 with one of 5",
        f"s0 = 7 fails the guard s0 <= 6, from test_symbolic.py:{line}",
        "axis 0 of array 0 has size 1, which is never symbolic",
        "a dtype, a rank, or an argument that is not an array is new",
        "what it can read from outside has changed: 'scale'",
    ]


def test_a_trace_after_a_failed_one_does_not_blame_the_arguments():
    problems = [KeyError("not yet")]

    @capture
    def function(x):
        if problems:
            raise problems.pop()
        return x + 1

    with pytest.raises(KeyError):
        function(randn(2))
    function(randn(2))
    assert function.why_traced() == ["the first call", NOT_READY]


def scaled_in_place(x):
    weights = run_op("full", shape=x.shape, fill_value=1)
    head = weights[:1]
    head *= 3
    return x * weights


READS = {
    "len": lambda x: x * len(x),
    "a loop": lambda x: sum(x[k] for k in range(x.shape[0])),
    "iteration": lambda x: sum(row for row in x),
    "a root": lambda x: x / math.sqrt(x.shape[0]),
    "NumPy": lambda x: x * (np.arange(x.shape[0], dtype="f") / x.shape[0]),
    "a key": lambda x: x * {3: 10, 5: 20}.get(x.shape[0], 30),
    "a shape as a key": lambda x: x * {(4,): 10}.get(x.shape, 30),
    "text": lambda x: x * {"(5,)": 10}.get(str(x.shape), 30),
    "a list": lambda x: x * x.constant([x.shape[0]]),
    "a literal input": lambda x: run_op("add", x, x.shape[0]),
    "a real int": lambda x: x * int.from_bytes(int.to_bytes(x.shape[0])),
    "an array from sizes": lambda x: (
        x * run_op("arange", end=x.shape[0], dtype="float32").tolist()[-1]
    ),
    "such an array, changed in place": scaled_in_place,
    "its dtype": lambda x: x * (run_op("arange", end=x.shape[0], dtype="int32").sum().itemsize),
    "an integer of NumPy's": lambda x: x * (x.shape[0] * np.int16(2)).itemsize,
    "an inner capture": lambda x: capture(lambda y: y * x.shape[0])(np.ones(1, "f")) * x,
    "an inner argument": lambda x: capture(lambda y, n: y * n)(x, x.shape[0]),
    "an inner gradient": lambda x: (
        value_and_grad(lambda y: y.sum() * x.shape[0])(np.ones(1, "f"))[1] * x
    ),
    "a pullback": lambda x: placeops.vjp("softsign", x)[1](x)[0],
}


@pytest.mark.parametrize("name", READS)
def test_code_that_reads_a_size_gets_the_right_one(name):
    captured = capture(READS[name])
    for x in map(randn, [2, 7, 3, 4, 5, 7, 3]):
        np.testing.assert_allclose(captured(x), capture(READS[name])(x), rtol=1e-6)


GENERAL = {
    "a gradient": value_and_grad(lambda x: (x * x).sum()),
    "with more": value_and_grad(lambda x: ((x * x).mean(), x), has_aux=True),
    "a pullback": lambda x: placeops.vjp("softsign", x)[1](x),
    "an inner capture": lambda x: capture(lambda y: y[1:] / y.shape[0])(x),
    "printing a tensor": lambda x: x * len(str(x).partition("[")[0]),
}


@pytest.mark.parametrize("name", GENERAL)
def test_placeops_itself_reads_no_size(name):
    captured = capture(GENERAL[name])
    for x in map(randn, [3, 7, 4, 5]):
        np.testing.assert_equal(captured(x), capture(GENERAL[name])(x))
    assert len(captured.why_traced()) == 2, captured.why_traced()


def test_a_size_that_is_returned_or_kept_is_a_number():
    kept = []

    def function(x):
        kept.append(x.shape[0])
        return x * kept[min(1, len(kept) - 1)], x.shape, {x.shape[0]: 0}

    captured = capture(function)
    for n in (2, 3, 4, 5):
        y, shape, (key,) = captured(np.ones(n, "f"))
        assert type(key) is int
        assert (y[0], shape, type(shape[0])) == (min(n, 3), (n,), int)
    assert pickle.loads(pickle.dumps(kept[:2])) == [2, 3]


def test_a_users_kind_of_attribute_gets_an_integer(scratch_registry):
    class Bounds(placeops.registry.Attr):
        allowed = "a length"

        def convert(self, value):
            return slice(value)

    placeops.register_op(
        "stop_of",
        inputs=[placeops.Input("x")],
        outputs=[placeops.Output("out")],
        attrs=[Bounds("bounds")],
        dtypes=["float32"],
        infer_shape=lambda x, bounds: (),
    )
    register = placeops.register_kernel("stop_of", device="cpu", dtypes=["float32"])
    register(lambda ctx, x, bounds: np.array(bounds.stop, "f"))
    captured = capture(lambda x: run_op("stop_of", x, bounds=x.shape[0]))
    assert [captured(randn(n)) for n in (2, 3, 4)] == [2, 3, 4]


def test_a_wrong_shape_gets_the_error_of_a_first_call():
    def function(x, y):
        return x @ y

    captured = capture(function)
    for n in (2, 3):
        captured(randn(n, n + 1), randn(n + 1, 2))
    wrong = randn(5, 4), randn(7, 2)
    assert outcome(captured, *wrong) == outcome(capture(function), *wrong)
    with pytest.raises(InvalidArgumentError, match=r"x \(5, 4\) has 4 terms") as caught:
        captured(*wrong)
    assert caught.value.__context__ is None


def test_an_error_in_a_replay_names_its_call_at_any_shape():
    def function(x, indices):
        ahead = (x.sum(0).exp() + 1).sqrt().tanh().take(indices[0], 0)
        return x.take(indices, 0) + ahead

    captured = capture(function)
    for n in (3, 4, 5):
        captured(randn(n, 9), np.zeros(n, int))
    for wrong, axis in [(7, 6), (20, 9)]:
        with pytest.raises(
            InvalidArgumentError, match=rf"^%\d+ = gather\(.*\): gather: [^%]* {axis}"
        ):
            captured(randn(6, 9), np.full(6, wrong))


def test_a_shape_gives_the_same_bits_before_and_after_it_is_compiled():
    weights = NETWORKS["transformer"].arguments(2)[0]

    def function(x):
        at = x.arange(x.shape[1])
        return NETWORKS["transformer"].forward(weights, x + (at / 7).cos()[:, None]), at

    captured, x = capture(function), randn(1, 9, WIDTH)
    for n in (3, 4):
        captured(x[:, :n].copy())
    first = [each.copy() for each in captured(x)]
    for _ in range(CALLS_BEFORE_COMPILING + 4):
        np.testing.assert_equal(results := captured(x), first)
        for each in results:
            each[...] = 0  # they are ours


def test_a_new_shape_plans_only_the_calls_that_have_a_symbol(scratch_registry):
    staged, compiled = [], []

    class Counting(BoxBackend):
        name = "counting"

        def compile_program(self, program, steps):
            compiled.append([each.op.name for each in program.instructions])
            assert not placeops.registry.is_symbolic([x.shape for x in program.metas])
            return steps

    def stage(function, ctx, x, **attrs):
        staged.append(x.shape)
        return lambda x: Boxed(function(x.data, *attrs.values()))

    placeops.register_backend(Counting())
    for name, function in {"tanh": np.tanh, "reduce_sum": lambda x, axes, _: x.sum(axes)}.items():
        kernel = placeops.Staged(lambda *inputs, f=function, **attrs: stage(f, *inputs, **attrs))
        placeops.register_kernel(name, device="counting", dtypes=["float32"])(kernel)
    captured = capture(
        lambda x: x.tanh().tanh().sum(0).tanh().tanh().tanh().tanh(), place="counting"
    )
    for n in (2, 3, 4, 5):
        captured(randn(n, 3))
    assert compiled == [["tanh"] * 4]
    staged.clear()
    x = randn(6, 3)
    expected = np.tanh(np.tanh(np.tanh(np.tanh(np.tanh(np.tanh(x)).sum(0)))))
    np.testing.assert_array_equal(to_numpy(captured(x)), expected)
    assert (staged, len(compiled)) == ([(6, 3)] * 2, 1)
    for _ in range(CALLS_BEFORE_COMPILING + 1):
        captured(x)
    assert len(compiled[1]) == 7


def test_a_call_whose_sizes_stay_is_not_checked_at_each_shape(monkeypatch):
    captured = capture(lambda x, y: (x.tanh(), y.exp()))
    for n in (2, 3, 4, 5):
        captured(randn(n, 3), randn(7))
    monkeypatch.setattr(CheckedCall, "__call__", None)
    np.testing.assert_allclose(captured(randn(6, 3), randn(7))[1], np.exp(randn(7)), rtol=1e-6)


def test_a_table_that_grows_large_is_not_held_for_each_shape():
    def function(x):
        at = x.arange(x.shape[0])
        return (at[:, None] + at) @ x

    captured = capture(function)
    for n in (2, 3, 4, 2000):
        captured(np.ones(n, "f"))
    tracemalloc.start()
    for n in range(2001, 2005):
        assert captured(np.ones(n, "f"))[0] == n * (n - 1) // 2
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 4 * 2000**2


def test_every_size_gets_one_version_of_a_constant():
    w = np.float32([1])
    captured = capture(lambda x: x * w)
    for n in (2, 3):
        captured(np.ones(n, "f"))
    w *= 2
    assert {captured(np.ones(n, "f"))[0] for n in (4, 2, 3, 5)} == {1}
    w = np.float32([5])
    assert {captured(np.ones(n, "f"))[0] for n in (6, 2, 3, 4)} == {5}


def test_a_dropped_function_is_freed_without_a_collection():
    weight = randn(64, 64)
    captured = capture(lambda x: x @ weight + x.arange(x.shape[0])[:, None])
    gc.collect()
    gc.disable()
    try:
        for n in (2, 3, 4, 5):
            captured(x := randn(n, 64))
        constants = captured.program(x).constants.values()
        (held,) = (weakref.ref(each) for each in constants if each.shape == weight.shape)
        del captured, constants
        assert held() is None
    finally:
        gc.enable()
