"""A line of public_api.txt may be added or widened, but what it allows must work for ever."""

import pytest

from tests import public_api


def test_names_signatures_flags_and_ops_are_as_recorded(missing):
    try:
        present = public_api.without_torch()
    except ModuleNotFoundError as error:
        missing("dask", error)
    assert present == public_api.recorded(torch=False)


@pytest.mark.peers
def test_the_torch_layer_is_as_recorded(torch):
    assert list(public_api.names([public_api.TORCH])) == public_api.recorded(torch=True)
