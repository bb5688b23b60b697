import pytest

from placeops.program.shapes import SizeHistory


@pytest.fixture
def a_trace_for_each_shape(monkeypatch):
    """No size becomes a symbol, so that a test can get a new trace from a new size."""
    monkeypatch.setattr(SizeHistory, "pattern", lambda self, shapes: tuple(shapes))
