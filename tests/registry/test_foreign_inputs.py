"""Other libraries' containers are read, or refused for the true reason."""

import numpy as np
import pytest

from placeops import InvalidArgumentError, capture, to_numpy, to_place, value_and_grad


class Labelled:
    """What xarray's DataArray and pandas' Series have: Dask's protocol, and a method `mask`."""

    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.data, dtype)

    def __dask_graph__(self):
        return getattr(self.data, "dask", None)

    def mask(self, condition):
        raise NotImplementedError


def test_labelled_arrays_in_memory_are_not_taken_for_lazy_or_masked_ones():
    row = Labelled(np.array([1.0, 2.0]))
    assert to_numpy([row, row]).tolist() == [[1, 2], [1, 2]]
    with pytest.raises(InvalidArgumentError, match=r"is a Labelled, .*\nPass numpy.asarray"):
        to_numpy(row)


@pytest.mark.parametrize("transform", [capture, value_and_grad])
def test_a_transform_gives_the_same_advice(transform):
    class Series:
        def __array__(self, dtype=None, copy=None):
            return np.ones(2, dtype)

    with pytest.raises(InvalidArgumentError, match=r"Pass numpy.asarray\(array\)"):
        transform(lambda x: x.sum())(Series())


def test_labelled_arrays_on_dask_are_not_loaded(peer):
    peer("dask")
    import dask.array as da

    lazy = Labelled(da.ones(2))
    for value in (lazy, [[lazy]]):
        with pytest.raises(InvalidArgumentError, match="would be loaded whole"):
            to_numpy(value)
    assert to_numpy([Labelled(np.ones(1))]).tolist() == [[1]]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([np.ma.ones(2)], "holds a masked array"),
        ([[1.0, np.ma.masked]], "holds a masked array"),
        ([np.ones(2), np.ones(3)], "rows of equal length"),
    ],
)
def test_a_list_is_refused_for_its_own_fault(value, words):
    with pytest.raises(InvalidArgumentError, match=words):
        to_numpy(value)


@pytest.mark.places("npu")
def test_a_list_of_device_arrays_is_not_copied_to_the_host(place):
    with pytest.raises(InvalidArgumentError, match="to_numpy"):
        to_numpy([to_place(np.ones(2, np.float32), place)] * 2)


@pytest.mark.peers
@pytest.mark.thorough
@pytest.mark.parametrize("library", ["torch", "paddle"])
def test_the_advice_for_a_parameter_suits_its_library(peer, library):
    weight = peer(library).nn.Linear(2, 2).weight
    for value in (weight, [weight]):
        with pytest.raises(InvalidArgumentError, match=r"requires grad.*\n.*detach") as caught:
            to_numpy(value)
        assert ("torch" in str(caught.value)) == (library == "torch" and value is weight)
    assert to_numpy(weight.detach()).tolist() == weight.tolist()
