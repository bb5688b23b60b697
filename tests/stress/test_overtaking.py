"""A second thread makes a whole call just as the first reaches a line, for each line in turn.

Threads that run freely meet a window of one line too seldom for a test.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from placeops import capture, load
from placeops.registry.internal import lock
from tests.support import randn

from . import model_files

WIDTH = 4
WEIGHTS = model_files.weights_of(1, WIDTH)
SHARED_STATE = (
    *(f"program/{x}.py" for x in ("capture", "symbolic", "symbolic_replay", "trace_cache")),
    *("program/traced.py", "program/shapes.py", "models/model.py", "models/traces.py"),
)


def captured(folder):
    return lambda: capture(lambda x: x + (x @ WEIGHTS[0]).maximum(0))


def loaded(folder):
    def new():
        model = load(path)
        return lambda x: model.run([x])[model.outputs[0]]

    path = model_files.write_paddle(folder, WEIGHTS)
    return new


def check(function, rows):
    x = randn(rows, WIDTH)
    np.testing.assert_allclose(function(x), model_files.expected(WEIGHTS, x), rtol=1e-5, atol=1e-6)


def overtaken_at_a_new_line(function, rows, other_rows, pool, seen):
    """Call it, and let the pool call it at the first line that is not `seen`. Was there one?"""
    count = len(seen)

    def on_line(frame, event, _):
        line = frame.f_code, frame.f_lineno, event
        if len(seen) == count and line not in seen and not lock._is_owned():
            seen.add(line)
            pool.submit(check, function, other_rows).result(timeout=60)
        return on_line

    before = sys.gettrace()
    sys.settrace(
        lambda frame, *_: on_line if frame.f_code.co_filename.endswith(SHARED_STATE) else None
    )
    try:
        check(function, rows)
    finally:
        sys.settrace(before)
    return len(seen) > count


def race(make, earlier, rows, other_rows, mark=pytest.mark.thorough):
    name = f"{make.__name__}: {rows} and {other_rows} after {earlier}"
    return pytest.param(make, earlier, rows, other_rows, marks=mark, id=name)


@pytest.mark.parametrize(
    ("make", "earlier", "rows", "other_rows"),
    [
        race(make, *rows)
        for make in (captured, loaded)
        for rows in [
            ((), 2, 2),
            ((), 2, 3, pytest.mark.slow),
            ((2,), 3, 3),
            ((2,), 3, 1, pytest.mark.slow),
            ((2, 3), 4, 4),
            ((2, 3), 4, 5, pytest.mark.slow),
            ((2, 3, 4), 5, 6),
            ((2, 3, 4), 4, 4),
        ]
    ],
)
def test_both_calls_are_right_and_so_are_later_ones(make, earlier, rows, other_rows, tmp_path):
    new, seen, has_more = make(tmp_path), set(), True
    with ThreadPoolExecutor(1) as pool:
        while has_more:
            function = new()
            for each in earlier:
                check(function, each)
            has_more = overtaken_at_a_new_line(function, rows, other_rows, pool, seen)
            for each in (rows, other_rows):
                check(function, each)
    assert len(seen) > 10
