import pytest

import placeops


@pytest.fixture
def threads():
    """`threads(n)` sets the thread count until the test ends."""
    before = placeops.get_num_threads()
    yield placeops.set_num_threads
    placeops.set_num_threads(before)


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    """Each dtype is a compile, and float16 differs from bfloat16 only in its loads and stores."""
    tiers = {"bfloat16": "thorough", "float64": "thorough", "float16": "slow"}
    for item in items:
        dtype = getattr(item, "callspec", None) and item.callspec.params.get("dtype")
        if item.path.parent.name == "cpu" and isinstance(dtype, str) and dtype in tiers:
            item.add_marker(tiers[dtype])
