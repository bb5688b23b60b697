import pytest


@pytest.fixture(scope="session")
def dask(missing):
    try:
        import dask.array
        import distributed  # noqa: F401
        import threadpoolctl  # noqa: F401
    except ImportError as error:
        missing("dask", error)
    return dask


@pytest.fixture(scope="session")
def da(dask):
    return dask.array


@pytest.fixture(scope="session")
def lazy(dask):
    """The module under test."""
    import placeops.interop.dask

    return placeops.interop.dask
