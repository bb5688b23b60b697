import contextlib
import contextvars
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from placeops import capture
from placeops.registry import ScopedValue


def test_the_innermost_block_counts_until_it_ends_in_any_way():
    value = ScopedValue()
    with value.bind(1):
        with contextlib.suppress(KeyError), value.bind(None), value.bind(0):
            assert (value.get(), value.all()) == (0, [0, None, 1])
            raise KeyError
        with value.bind(None):
            assert value.get() is None
        assert (value.get(), value.all()) == (1, [1])
    assert (value.get(), value.all(), value.by_block) == (None, [], {})


def test_a_block_counts_only_while_it_is_entered():
    value = ScopedValue()
    block = value.bind(1)
    assert value.get() is None
    with block:
        assert value.get() == 1
    assert value.get() is None


def test_blocks_may_end_out_of_order():
    def block(x):
        with value.bind(x):
            yield

    value, first, second = ScopedValue(), block(1), block(2)
    next(first), next(second)
    contextvars.Context().run(first.close)  # as the collector may
    assert value.all() == [2]
    second.close()
    assert value.all() == []


def test_only_work_that_inherits_the_context_gets_the_value_and_only_for_the_block():
    value = ScopedValue()
    with ThreadPoolExecutor(1) as pool, value.bind(1):
        inherited = contextvars.copy_context()
        assert pool.submit(value.get).result() is None
        assert pool.submit(inherited.run, value.get).result() == 1
    assert inherited.run(value.get) is None


def test_nothing_keeps_the_value_after_the_block():
    value, array = ScopedValue(), np.ones(1)
    with value.bind(array):
        array = weakref.ref(array)
        assert array() is not None
    assert array() is None


def test_a_captured_function_follows_it():
    value = ScopedValue()
    scaled = capture(lambda x: x * (value.get() or 1))
    for scale in (2, 3, None, 2):
        with value.bind(scale):
            assert scaled(np.ones(1)) == (scale or 1)
