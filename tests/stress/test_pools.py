import pytest

from tests.support import run_python


@pytest.mark.thorough
@pytest.mark.places("cpu", "npu", "emulated_cuda")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_started_after_the_parent_ran_kernels(place_name, method):
    code = f"""
        from tests.stress.pools import outcomes_in_a_pool
        print(*outcomes_in_a_pool({place_name!r}, {method!r}))
    """
    printed = run_python(code, timeout=900)
    if (place_name, method) == ("npu-opencl", "fork"):
        assert "forked after it was loaded" in printed
        assert "right" not in printed
    else:
        assert printed == "right"
