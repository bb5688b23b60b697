"""All signatures serve one version of what a function reads from outside."""

import argparse
import asyncio
import collections
import concurrent.futures
import contextvars
import ctypes
import dataclasses
import functools
import gc
import importlib
import multiprocessing.pool
import operator
import queue
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, capture, run_op, to_numpy, to_place, value_and_grad
from tests.stress.depth import lines_run
from tests.support import Boxed, randn

from .test_constants import W, held_by

# Another object in the same place


class Net:
    default = np.float32([1])

    def __init__(self):
        self.w, self.scale, self.training = np.float32([1]), 1.0, False
        self.layers = [types.SimpleNamespace(w=np.float32([1]))]
        self.table = {"w": np.float32([1])}

    def forward(self, x):
        return x * self.hidden

    @property
    def hidden(self):
        return self.w

    def __call__(self, x):
        for layer in self.layers:
            x = x * layer.w
        return x


@dataclasses.dataclass(slots=True, eq=False)
class Slots:
    w: np.ndarray


TWO = np.float32([2])
CHANGES = {
    "attribute": (lambda net, x: x * net.w, lambda net: setattr(net, "w", TWO)),
    "temporary": (lambda net, x: x * (net.w + 0), lambda net: setattr(net, "w", TWO)),
    "method": (lambda net, x: net.forward(x), lambda net: setattr(net, "w", TWO)),
    "nested": (lambda net, x: net(x), lambda net: setattr(net.layers[0], "w", TWO)),
    "appended": (lambda net, x: net(x), lambda net: net.layers.append(Slots(TWO))),
    "item": (lambda net, x: x * net.table["w"], lambda net: net.table.update(w=TWO)),
    "number": (lambda net, x: x * net.scale, lambda net: setattr(net, "scale", 2.0)),
    "flag": (lambda net, x: x + net.training, lambda net: setattr(net, "training", True)),
    "class": (lambda net, x: x * net.default, lambda net: setattr(net, "default", TWO)),
    "by name": (lambda net, x: x * vars(net)["w"], lambda net: setattr(net, "w", TWO)),
    "gradient": (
        lambda net, x: value_and_grad(lambda y: (y * net.w).sum())(x)[1],
        lambda net: setattr(net, "w", TWO),
    ),
}
ROUTES = {
    "argument": lambda function, net: functools.partial(capture(function), net),
    "closure": lambda function, net: capture(lambda x: function(net, x)),
    "default": lambda function, net: capture(lambda x, net=net: function(net, x)),
    "method": lambda function, net: capture(types.MethodType(function, net)),
    "partial": lambda function, net: capture(functools.partial(function, net)),
    "inner capture": lambda function, net: capture(functools.partial(capture(function), net)),
}


def results(captured, sizes):
    return {float(value) for size in sizes for value in to_numpy(captured(np.ones(size, "f")))}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CHANGES)
def test_every_signature_gets_what_is_assigned_later(name, route):
    (function, change), net = CHANGES[name], Net()
    captured = ROUTES[route](function, net)
    assert results(captured, [1, 1, 1, 2]) == {1}
    change(net)
    assert results(captured, [1, 3, 2, 1]) == {2}


def test_a_variable_or_a_slot_may_be_assigned_later(monkeypatch):
    w, slots = np.float32([1]), Slots(np.float32([1]))
    captured = capture(lambda x: x * w * slots.w * TWO)
    assert results(captured, [1, 1]) == {2}
    w = w * 3
    assert results(captured, [1, 2]) == {6}
    slots.w = slots.w * 5
    assert results(captured, [3, 1]) == {30}
    monkeypatch.setitem(globals(), "TWO", TWO * 7)
    assert results(captured, [1, 3]) == {210}


@dataclasses.dataclass
class Scale:
    w: np.ndarray

    def __rmul__(self, x):
        return x * self.w


def assign(holder):
    holder["w"] = TWO


def set_w(holder):
    holder.w = TWO


def weakly(make):
    weakly.held = Scale(ONE)
    return make(weakly.held)


class Called:
    w = np.float32([1])

    @capture
    def __call__(self, x):
        return self.w * x


def clamped(holder):
    holder.k = -1 if holder.k == 0 else holder.k
    return abs(holder.k)


def cached():
    return functools.cache(functools.partial(next, iter([ONE, TWO])))


def dispatched():
    function, holder = functools.singledispatch(abs), Scale(ONE)
    function.register(int, lambda _: holder.w)
    function.change = lambda: set_w(holder)
    return function


def first(holder):
    return next(iter(holder.values()))


def set_value(holder):
    holder.value = 2


def done(future):
    future.set_result(Scale(ONE))
    return future


def awaited():
    async def make():
        return done(asyncio.Future())

    return asyncio.run(make())


def pooled():
    with multiprocessing.pool.ThreadPool(1) as pool:
        (result := pool.apply_async(Scale, [ONE])).wait()
    return result


ONE = np.float32([1])
HOLDERS = {
    "future": (
        lambda: done(concurrent.futures.Future()),
        lambda h: h.result().w,
        lambda h: set_w(h.result()),
    ),
    "asyncio's future": (awaited, lambda h: h.result().w, lambda h: set_w(h.result())),
    "event": (threading.Event, lambda h: 1 + h.is_set(), lambda h: h.set()),
    "shared value": (lambda: multiprocessing.Value("f", 1), lambda h: h.value, set_value),
    "ctypes": (lambda: ctypes.c_float(1), lambda h: h.value, set_value),
    "a pool's result": (pooled, lambda h: h.get().w, lambda h: set_w(h.get())),
    "UserDict": (lambda: collections.UserDict(w=ONE), lambda h: h["w"], assign),
    "ChainMap": (lambda: collections.ChainMap({"w": ONE}), lambda h: h["w"], assign),
    "deque": (lambda: collections.deque([ONE]), lambda h: h[-1], lambda h: h.append(TWO)),
    "Namespace": (lambda: argparse.Namespace(w=ONE), lambda h: max(vars(h).values()), set_w),
    "astuple": (lambda: Scale(ONE), lambda h: dataclasses.astuple(h)[0], set_w),
    "operator": (lambda: Scale(ONE), lambda h: 1 * h, set_w),
    "absent": (types.SimpleNamespace, lambda h: getattr(h, "w", 1), set_w),
    "thread's own": (threading.local, lambda h: getattr(h, "w", 1), set_w),
    "context": (lambda: contextvars.ContextVar("w"), lambda h: h.get(1), lambda h: h.set(TWO)),
    "weak": (lambda: weakly(weakref.ref), lambda h: h().w, lambda h: set_w(h())),
    "proxy": (lambda: weakly(weakref.proxy), lambda h: h.w, set_w),
    "cache": (cached, lambda h: h(), lambda h: h.cache_clear()),
    "singledispatch": (dispatched, lambda h: h(0), lambda h: h.change()),
    "subclass": (
        lambda: type("Table", (collections.UserDict,), {})(w=ONE),
        lambda h: h["w"],
        assign,
    ),
    "attrgetter": (lambda: Scale(ONE), operator.attrgetter("w"), set_w),
    "its own attrgetter": (lambda: Scale(ONE), lambda h: operator.attrgetter("w")(h), set_w),
    "captured __call__": (Called, lambda h: h(1), set_w),
    "clamped": (lambda: types.SimpleNamespace(k=0), clamped, lambda h: setattr(h, "k", 2)),
    "bound": (lambda: {"w": ONE}.get, lambda h: h("w"), lambda h: assign(h.__self__)),
    "class": (lambda: type("Config", (), {"w": ONE}), lambda h: getattr(h(), "w", 0), set_w),
    "set": (lambda: {1}, max, lambda h: h.symmetric_difference_update({1, 2})),
    "order": (lambda: {"a": 1, "b": 2}, first, lambda h: h.update(a=h.pop("a"))),
    "moved": (lambda: collections.OrderedDict(a=1, b=2), first, lambda h: h.move_to_end("a")),
    "its own default": (dict, lambda h: h.setdefault("w", 1), assign),
    "beside a write": (lambda: {"w": 1}, lambda h: h["w"] + h.setdefault("bias", 0), assign),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_other_holders_are_watched(name):
    make, read, change = HOLDERS[name]
    holder = make()
    captured = capture(lambda x: x * read(holder))
    assert results(captured, [1, 1]) == {1}
    change(holder)
    assert results(captured, [1, 2]) == {2}


def test_each_thread_gets_its_own_value():
    local = threading.local()
    captured = capture(lambda x: x * local.w)

    def work(value):
        local.w = np.float32([value])
        return results(captured, [1, 2] * 10)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(6))) == [{value} for value in range(6)]


def by_a_computed_name(folder):
    class Layer:
        def in_training(self, x):
            return x * scales["in training"]

    scales, layer, mode = {"in training": 1}, Layer(), "training"
    return lambda x: getattr(layer, f"in_{mode}")(x), lambda: scales.update({"in training": 2})


def saved(folder):
    np.save(path := folder / "w.npy", np.ones(2, "f"))
    return lambda x: x * x.constant(np.load(path)).max(), lambda: np.save(path, np.full(2, 2, "f"))


def one_of(items):
    return lambda x: x * items[1], lambda: items.__setitem__(1, 2)


UNWATCHED = {
    "a computed name": by_a_computed_name,
    "an array of objects": lambda _: one_of(np.array([None, 1])),
    "a file": saved,
    "many numbers": lambda _: one_of([1] * 100),
    "many arrays": lambda _: one_of(dict.fromkeys(range(5000), ONE)),
    "a data set": lambda _: one_of(np.ones(2**22 + 1, "f")),
}


@pytest.mark.usefixtures("a_trace_for_each_shape")
@pytest.mark.parametrize("name", UNWATCHED)
def test_what_a_call_cannot_check_is_checked_for_a_new_signature(name, tmp_path):
    function, change = UNWATCHED[name](tmp_path)
    captured = capture(function)
    assert results(captured, [1, 2, 1]) == {1}
    change()
    assert results(captured, [3, 1, 2]) == {2}


def test_so_is_one_that_goes_back_to_the_values_of_a_dropped_trace():
    net, scales = Scale(ONE), [1] * 100
    captured = capture(lambda x: x * (net.w * scales[1]))
    results(captured, [1])
    net.w, scales[1] = ONE.copy(), 2
    results(captured, [2])
    scales[1] = 1
    assert results(captured, [1, 2]) == {1}


def test_a_branch_with_fewer_constants_is_checked_too():
    numbers, wide = [1] * 100, np.ones(8, "f")
    captured = capture(lambda x: x * numbers[1] if len(x) > 1 else x * x.constant(wide).max())
    assert results(captured, [1, 2]) == {1}
    numbers[1] = 2
    assert results(captured, [3, 2]) == {2}


def test_neighbours_that_change_at_every_step_stop_causing_traces():
    state, traces = {"w": np.float32([2]), "step": 0, "losses": [], "tokens": np.zeros(64)}, []
    function = capture(lambda x: traces.append(len(x)) or x * state["w"])

    def run(steps, size_of):
        for step in steps:
            state["step"] += 1
            state["losses"].append(step)
            state["tokens"][step % 64] += 1
            assert function(np.ones(size_of(step), "f")).max() == state["w"]
        return len(traces)

    settled = run(range(12), lambda step: 1 + step % 2)
    assert run(range(12), lambda step: 1 + step % 2) == settled
    assert run(range(20), lambda step: 3 + step) <= settled + 3 * 20
    state["w"] = np.float32([5])
    run(range(4), lambda step: 1 + step)


def traces_in(loop, function):
    traces = []
    loop(capture(lambda *args: traces.append(0) or function(*args)))
    return len(traces)


def test_a_new_signature_does_not_trace_all_the_others():
    rates = [1.0] * 100
    count = traces_in(lambda f: [f(ONE, t) for t in range(20)], lambda x, t: x * rates[t])
    assert count == 20


def test_parameters_that_are_passed_in_stop_causing_traces_if_one_is_frozen():
    state = {"rate": 0.5, "parameters": (ONE, TWO)}

    def train(step):
        for _ in range(12):
            state["parameters"] = ONE, step(state["parameters"])

    assert traces_in(train, lambda parameters: parameters[1] * state["rate"]) <= 4


def test_a_trainer_whose_other_methods_name_its_parameters_is_traced_once():
    class Trainer:
        def __init__(self):
            self.parameters, self.step, self.schedule = [ONE], 0, types.SimpleNamespace(step=abs)
            self.velocity, self.update = [0 * x for x in self.parameters], capture(self.updated)

        def updated(self, parameters):
            traces.append(0)
            return [x * self.schedule.step(-2) for x in parameters]

    traces, trainer = [], Trainer()
    for trainer.step in range(12):
        trainer.parameters = trainer.update(trainer.parameters)
    assert trainer.parameters == [2**12]
    assert len(traces) <= 4  # `step` is also the name of a method


def test_an_unread_ring_buffer_stops_causing_traces():
    state = {"w": TWO, "ring": [ONE] * 100}

    def fill(function):
        for slot in range(100):
            state["ring"][slot] = function(TWO)

    assert traces_in(fill, lambda x: x * state["w"]) <= 10


def test_many_signatures_settle_and_keep_no_old_parameters():
    state, versions, traces = {"frozen": TWO, "parameters": np.float32([1])}, [], []
    step = capture(lambda w, x: traces.append(0) or w + (x * state["frozen"]).sum())

    def train(sizes):
        for size in sizes:
            state["parameters"] = step(state["parameters"], np.ones(size, "f"))
            versions.append(weakref.ref(state["parameters"]))
        assert sum(each() is not None for each in versions) <= 3
        return len(traces)

    train(range(1, 9))
    assert train([*range(1, 9)] * 4) == train(range(1, 9))


def test_each_signature_is_checked_for_itself():
    rates = [1] * 100
    captured = capture(lambda x, t: x * rates[t])
    assert [captured(ONE, t) for t in range(4)] == [1] * 4
    rates[2:] = [5] * 98
    assert [captured(ONE, t) for t in (4, 0, 1, 2, 3)] == [5, 1, 1, 5, 5]


def test_a_table_that_grows_is_not_blamed_on_a_cache():
    state = {"table": np.ones(2, "f"), "cache": np.zeros(8, "f")}

    @capture
    def function(x, position):
        if len(state["table"]) < len(x):
            state["table"] = np.ones(len(x), "f")
        return x * x.constant(state["table"]).take(position, 0)

    for size in (3, 5, 8):
        state["cache"][:size] += 1
        assert function(state["cache"][:size], np.int64([0]))[0] == state["cache"][0]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "layers.py").write_text(
        "gain = 1\n"
        "def scaled(layer, x): return x * layer.w * gain\n"
        "class Layer:\n"
        "    def __call__(self, x): return scaled(self, x)\n"
    )
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("layers")
    del sys.modules["layers"]


@pytest.mark.parametrize("is_root", [False, True])
def test_an_installed_package_is_followed_whole_only_if_it_is_captured(installed, is_root):
    layer = installed.Layer()
    captured = capture(layer if is_root else lambda x: layer(x))
    for layer.w in (ONE, TWO):
        assert results(captured, [1, 1]) == {layer.w[0]}
    installed.gain = 3
    assert results(captured, [1]) == {6 if is_root else 2}
    assert results(captured, [2, 1]) == {6}


def test_two_functions_that_assign_one_attribute_settle():
    net, traces = Net(), []

    def masked(x):
        traces.append(0)
        net.mask = np.ones(len(x), "f")
        return x * net.mask

    functions = capture(masked), capture(masked)
    counts = [[each(ONE) for each in functions] and len(traces) for _ in range(12)]
    assert counts[6] == counts[-1]


def test_a_table_that_it_builds_on_demand_may_be_assigned_later():
    net = types.SimpleNamespace(table=np.ones(0, "f"))

    @capture
    def function(x):
        if len(net.table) < len(x):
            net.table = np.ones(len(x), "f")
        return x * net.table[: len(x)]

    assert results(function, range(1, 8)) == {1}
    net.table = np.full(9, 2, "f")
    assert results(function, range(1, 9)) == {2}


@pytest.mark.parametrize("earlier", [[], [1]])
def test_another_thread_may_assign_during_a_trace(earlier):
    net, has_read, has_assigned = Net(), threading.Event(), threading.Event()

    @capture
    def function(x):
        y = x * net.w
        if len(x) == 2:
            has_read.set()
            has_assigned.wait(60)
        return y

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        first = pool.submit(results, function, [*earlier, 2])
        has_read.wait(60)
        net.w = TWO
        has_assigned.set()
        assert first.result() == {1}
    assert results(function, [2, 1]) == {2}


def polled(future):
    return future.result() if future.done() else 1


LOADS = {
    "from None": (lambda: Scale(None), lambda h: 1 if h.w is None else h.w, set_w),
    "a number from None": (lambda: Scale(None), lambda h: h.w or 1, lambda h: setattr(h, "w", 2)),
    "a new attribute": (types.SimpleNamespace, lambda h: h.w if hasattr(h, "w") else 1, set_w),
    "a list's item": (lambda: [ONE], max, lambda h: h.__setitem__(0, TWO)),
    "appended": (lambda: [ONE], max, lambda h: h.append(TWO)),
    "an item that it does not name": (lambda: {"w": ONE}, first, assign),
    "a number that it does not name": (lambda: {"w": 1.0}, first, lambda h: h.update(w=2.0)),
    "a future": (concurrent.futures.Future, polled, lambda h: h.set_result(2)),
}


@pytest.mark.parametrize("name", LOADS)
def test_a_load_may_end_after_a_trace_has_read_the_old_value(name):
    make, read, load = LOADS[name]
    holder, steps = make(), queue.Queue()

    def work():
        steps.get()
        load(holder)
        steps.task_done()

    def function(x):
        y = x * read(holder)
        next(once, None)
        return y

    once = (steps.put(0) or steps.join() for _ in range(1))
    threading.Thread(target=work).start()
    captured = capture(function)
    assert results(captured, [1]) == {1}
    assert results(captured, [1, 2, 1]) == {2}


def test_loads_may_overtake_many_traces_in_a_row():
    weights, versions = {"w": ONE}, iter(np.arange(2, 8, dtype="f")[:, None])
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        loads = (pool.submit(weights.update, w=each).result() for each in versions)
        captured = capture(lambda x: (x * first(weights), next(loads, None))[0])
        assert [captured(ONE).item() for _ in range(9)] == [1, 2, 3, 4, 5, 6, 7, 7, 7]


class Rope:
    """Its frequencies follow the longest sequence since the last reset."""

    def __init__(self, make):
        self.make = make
        self.reset()

    def reset(self):
        self.longest, self.frequency = 4, self.make(1)

    def __call__(self, x):
        if len(x) > self.longest:
            self.longest, self.frequency = len(x), self.make(4 / len(x))
        return x * self.frequency


@pytest.mark.parametrize("make", [float, lambda x: np.float32([x])])
@pytest.mark.parametrize(
    "sessions",
    [[[8], [3, 3]], [[8], [8], [2, 8, 2]], [*([2, n] for n in range(8, 14)), [2, 16, 2]]],
)
def test_what_one_signature_writes_reaches_another_as_in_eager_calls(make, sessions):
    rope, eager = Rope(make), Rope(make)
    captured = capture(rope)
    for sizes in sessions:
        assert [results(captured, [n]) for n in sizes] == [results(eager, [n]) for n in sizes]
        rope.reset()
        eager.reset()


def test_a_weight_that_it_swaps_in_itself_reaches_every_signature():
    net, updates = Net(), queue.SimpleQueue()

    @capture
    def function(x):
        if not updates.empty():
            net.w = updates.get()
        return x * net.w

    for size in (2, 3):
        updates.put(np.float32([size]))
        results(function, [size])
    assert results(function, [2, 3]) == {3}


def test_a_weight_that_it_loads_itself_is_held_once():
    net = Scale(None)

    @capture
    def function(x):
        net.w = W.copy() if net.w is None else net.w
        return x @ net.w

    def work():
        for rows in range(1, 12):
            net.w = None
            function.program(randn(rows, 256))

    assert held_by(work)[0] < 3 * W.nbytes


def test_signatures_in_doubt_keep_no_old_version():
    net, scales = Scale(W), [1] * 100
    captured = capture(lambda x: x @ net.w * scales[1])

    def work():
        for rows in range(1, 24):
            net.w = W + rows if rows % 2 else net.w
            captured.program(randn(rows, 256))

    assert held_by(work)[0] < 3 * W.nbytes


def test_a_call_does_not_wait_for_a_shared_values_lock():
    shared = multiprocessing.Value("f", 2)
    captured = capture(lambda x, reads: x * shared.value if reads else x)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, shared.get_lock():
        assert pool.submit(captured, ONE, False).result(60) == 1


@pytest.mark.parametrize("restore", [lambda x: x, np.copy])
def test_a_weight_that_is_put_back_stays_watched(restore):
    weights = [ONE]
    captured = capture(lambda x: x * max(weights))
    for _ in range(6):
        assert results(captured, [1]) == {1}
        weights[0] = TWO
        assert results(captured, [2]) == {2}
        weights[0] = restore(ONE)
    weights[0] = np.float32([100])
    assert results(captured, [1, 2]) == {100}


def test_a_write_that_restores_the_values_of_a_dropped_trace_is_seen():
    net = Scale(np.float32([2]))
    captured = capture(lambda x: x * net.w)
    results(captured, [1])
    net.w = net.w * 5
    results(captured, [2])
    net.w[:] = 2
    with pytest.raises(InvalidArgumentError, match="changed in place"):
        results(captured, [1])


def test_a_nan_in_the_result_is_no_change():
    state = {"w": ONE, "step": 0}

    def loop(captured):
        for state["step"] in range(40):
            captured(ONE)

    assert traces_in(loop, lambda x: (x * state["w"], float("nan"))) < 8


def test_a_dropped_trace_lets_go_of_its_arguments():
    settings, nets = types.SimpleNamespace(scale=0), weakref.WeakSet()
    captured = capture(lambda net, x: x * net.w * settings.scale)
    for settings.scale in range(5):
        nets.add(net := Net())
        captured(net, ONE)
    assert len(nets) == 1


def test_a_job_may_end_after_a_trace():
    go = threading.Event()
    with multiprocessing.pool.ThreadPool(1) as pool:
        job = pool.apply_async(lambda: go.wait() and TWO)
        captured = capture(lambda x: x * (job.get() if job.ready() else 1))
        before = results(captured, [1])
        go.set()
        job.wait()
    assert (before, results(captured, [1, 2])) == ({1}, {2})


@pytest.mark.parametrize("in_place", [False, True])
def test_an_old_signature_that_no_longer_fits_fails_alone(in_place):
    table = {"a": np.float32([1]), "b": np.float32([3])}

    def function(x, name):
        return x * table[name] * {1: 1, 3: 1}[int(table[name][0])]

    captured = capture(function)
    assert captured(ONE, "a") == 1
    if in_place:
        table["a"] += 1
    else:
        del table["a"]
    assert captured(ONE, "b") == 3
    with pytest.raises(KeyError):
        captured(ONE, "a")


def test_a_dead_proxy_that_it_does_not_use_is_no_error():
    dead = weakref.proxy(Net())
    assert capture(lambda x: x if len(x) else dead.w)(ONE) == 1


def test_a_call_runs_no_python_for_each_weight():
    def lines_for(count):
        weights = [np.float32([k]) for k in range(count)]
        captured = capture(lambda x: x * weights[1])
        results(captured, [1, 1, 1])
        return lines_run(lambda: captured(TWO))

    assert lines_for(1000) == lines_for(2)


@pytest.mark.parametrize("name", ["item", "index", "length"])
def test_a_step_count_that_it_names_is_always_checked(name):
    state, counts, history = {"step": 0}, [0], []
    read = {
        "item": lambda: state["step"],
        "index": lambda: counts[0],
        "length": lambda: len(history),
    }[name]
    captured = capture(lambda x: x * (read() >= 10))
    for step in range(12):
        state["step"], counts[0], history[:] = step, step, [None] * step
        assert results(captured, [1]) == {step >= 10}


def test_copies_with_the_same_values_do_not_end_the_watch():
    weights = [np.float32([1])]
    captured = capture(lambda x: x * weights[0])
    for _ in range(6):
        weights[0] = weights[0].copy()
        assert results(captured, [1]) == {1}
    weights[0] = TWO
    assert results(captured, [1]) == {2}


def test_nor_do_equal_settings():
    groups = [{"rate": 1.0}]
    captured = capture(lambda x: x * groups[0]["rate"])
    for rate in [1.0] * 6 + [0.5]:
        groups[0] = {"rate": rate}
        assert results(captured, [1]) == {rate}


def test_nor_do_the_changes_of_its_neighbours():
    heads = dict.fromkeys("abcde", ONE)
    captured = capture(lambda x, task: x * heads[task] * heads.get("gain", 1))
    for step, name in enumerate("bcde" * 4 + "fghij"):
        heads[name] = np.float32([step + 2])
        assert captured(ONE, "a") == 1
    heads["gain"] = 3
    assert captured(ONE, "a") == 3
    for step, name in enumerate("bcde" * 4):
        heads[name] = np.float32([step + 2])
        assert captured(ONE, "a") == 3
    heads["a"] = TWO
    assert captured(ONE, "a") == 6


def test_a_new_signature_brings_the_others_up_to_date():
    counts = {0: 0}
    captured = capture(lambda x: x * (counts[0] >= 10))
    for counts[0] in range(12):
        results(captured, [1])
    assert results(captured, [2, 1]) == {1}


def test_an_old_version_is_freed():
    net, x = Net(), randn(2, 256)

    def work():
        captured = capture(lambda x: x @ net.w)
        for step in range(12):
            net.w = W + step
            for _ in range(3):
                captured(x[: 1 + step % 2])
        return captured

    assert held_by(work)[0] < 4 * W.nbytes


def test_what_it_does_not_read_or_only_writes_causes_no_trace():
    net, log = Net(), []
    net.traces = 0

    @capture
    def function(x):
        net.traces += 1
        log.append(x.shape)
        net.mask = np.arange(len(x), dtype="f")
        return x * net.w * net.scale + net.mask

    for _ in range(2):
        results(function, [1, 2, 3])
    traces = net.traces
    for step in range(3):
        net.table, net.scale, net.loss = {}, float("1"), np.float32([step])
        log.clear()
        assert results(function, [1, 2, 3]) == {1, 2, 3}
    assert net.traces == traces


# The same object with other values


def in_a_file(folder):
    array = np.memmap(folder / "w", np.float32, "w+", shape=(2, 2))
    array[:] = 1
    return array, array


def read_only(folder):
    owner = np.ones((2, 2), np.float32)
    view, owner.flags.writeable = owner[:], False
    return owner, view


def on_the_box(folder):
    boxed = Boxed(np.ones((2, 2), np.float32))
    return boxed, boxed.data


def assert_one_version(w, memory):
    @capture
    def function(x):
        return run_op("mul", x, w), run_op("mul", x, run_op("mul", w, w)), x.constant(w)

    x = to_place(np.ones((1, 2), "f"), placeops.place_of(w))
    for _ in range(4):
        assert [to_numpy(each).max() for each in function(x)] == [2, 4, 1]
        memory[:] = 9
    with pytest.raises(InvalidArgumentError, match="changed in place"):
        function(to_place(np.ones((3, 2), "f"), placeops.place_of(w)))


@pytest.mark.parametrize("make", [lambda _: [np.ones((2, 2), "f")] * 2, in_a_file, read_only])
def test_every_op_keeps_the_values_of_the_trace(make, tmp_path):
    assert_one_version(*make(tmp_path))


def test_so_does_every_op_on_a_device(box):
    @placeops.register_kernel("multiply", device="box", dtypes=["float32"])
    def multiply(ctx, x, y):
        return Boxed(x.data * y.data)

    copy = placeops.register_kernel("cast", device="box", dtypes=["float32"])
    copy(lambda ctx, x, dtype: Boxed(x.data.astype(dtype)))
    assert_one_version(*on_the_box(None))


@pytest.mark.peers
def test_a_torch_tensor_is_a_constant_like_any_other(torch):
    w = torch.ones(2, 2)
    assert_one_version(w, w)
    assert capture(lambda x: x * w + x @ w)(np.ones((2, 2), "f")).max() == 27


@pytest.mark.peers
@pytest.mark.usefixtures("a_trace_for_each_shape")
def test_a_torch_modules_weight_is_watched(torch):
    layer = torch.nn.Linear(1, 1)
    captured = capture(lambda x: x * layer.weight.detach()[0])
    for value in (2, 3):
        layer.weight = torch.nn.Parameter(torch.full((1, 1), float(value)))
        assert results(captured, [1, 2]) == {value}
    torch.nn.init.zeros_(layer.weight)
    with pytest.raises(InvalidArgumentError, match="changed in place"):
        results(captured, [3])


@pytest.mark.peers
def test_a_torch_modules_forward_is_followed(torch):
    class Warmed(torch.nn.Module):
        def forward(self, x):
            return x * (self.epoch >= 5) * gain

    net, gain = Warmed(), 1
    captured = capture(net)
    for net.epoch in range(8):
        assert results(captured, [1]) == {net.epoch >= 5}
    gain = 2
    assert results(captured, [1, 2]) == {2}


def test_each_object_of_a_captured_method_is_checked_in_an_enclosing_trace():
    forward, nets = capture(Net.forward), [Net(), Net()]
    outer = value_and_grad(lambda x: forward(nets[1], forward(nets[0], x)).sum())
    assert outer(ONE) == (1, 1)
    nets[1].w *= 2
    with pytest.raises(InvalidArgumentError, match="changed in place"):
        outer(ONE)


@pytest.mark.parametrize("seed", range(10))
def test_a_coin_is_not_taken_for_a_change_in_place(seed):
    weights, rng = {"w": np.float32([1])}, np.random.default_rng(seed)
    captured = capture(lambda w, x: x * w * len(weights) * (1 + (rng.random() < 0.5)))
    for size in range(1, 5):
        weights["w"] += 1
        assert captured(weights["w"], np.ones(size, "f"))[0] / weights["w"][0] in (1, 2)


@pytest.mark.parametrize("outer", [capture, value_and_grad])
def test_an_enclosing_trace_gets_no_old_values(outer):
    w, traces = np.float32([2]), []
    inner = capture(lambda x: traces.append(0) or x * w)

    def difference(x):
        return (inner(x) + inner(x) - 2 * x * w).sum()

    assert inner(ONE) == 2
    assert outer(difference)(ONE) in (0, (0, 0))
    assert len(traces) == 1
    w *= 3
    with pytest.raises(InvalidArgumentError, match="changed in place"):
        outer(difference)(ONE)
    w = w.copy()
    assert outer(difference)(ONE) in (0, (0, 0))
    assert inner(ONE) == 6


def test_the_error_does_not_depend_on_which_signature_read_the_array():
    weights = {"a": np.ones(4, "f"), "b": np.full(2, 2, "f"), "c": np.full(4, 3, "f")}
    captured = capture(lambda x, names: sum(x * x.constant(weights[k]).max() for k in names))
    assert [captured(ONE, name) for name in "abc"] == [1, 2, 3]
    weights["b"] *= 10
    with pytest.raises(InvalidArgumentError, match=r"float32\[2\].* changed in place"):
        captured(ONE, "ab")


def test_an_array_that_is_not_read_or_is_overwritten_may_change():
    state = {"w": np.float32([2]), "batch": np.zeros(4), "scratch": np.zeros(4, "f")}

    @capture
    def function(x):
        state["scratch"][:] = len(x)
        return x * state["w"] * state["scratch"][: len(x)]

    for size in (1, 2, 3, 1):
        state["batch"] += 1
        assert results(function, [size]) == {2 * size}


def test_the_guards_do_not_keep_a_function_alive():
    net = Net()
    gc.disable()
    try:
        captured = capture(lambda x: net(x) @ W)
        assert held_by(lambda: [captured(randn(2, 256)).shape for _ in range(3)])[0] >= W.nbytes
        held, _ = held_by(lambda: [capture(lambda x: net(x) @ (W + 1))(randn(2, 256)).shape])
    finally:
        gc.enable()
    assert held < W.nbytes / 16
