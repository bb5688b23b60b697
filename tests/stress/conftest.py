import pytest


@pytest.fixture
def place_name(request, place):
    """The place with its engine, for `places.enter` in another process."""
    return request.node.callspec.params["place"]


@pytest.hookimpl(tryfirst=True)  # before -m reads the marks
def pytest_collection_modifyitems(items):
    """The stand-in devices take minutes here, and share all but their kernels with cpu."""
    for item in items:
        place = getattr(item, "callspec", None) and item.callspec.params.get("place")
        if "place_name" in item.fixturenames and place not in (None, "cpu", "gpu"):
            item.add_marker(pytest.mark.slow)
