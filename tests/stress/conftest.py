import pytest


@pytest.fixture
def place_name(request, place):
    """The place with its engine, for `places.enter` in another process."""
    return request.node.callspec.params["place"]
