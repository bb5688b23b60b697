import pytest

import placeops


@pytest.fixture
def threads():
    """`threads(n)` sets the thread count until the test ends."""
    before = placeops.get_num_threads()
    yield placeops.set_num_threads
    placeops.set_num_threads(before)
