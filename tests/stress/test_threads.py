"""Threads that call and register at once, and the CPU pool's workers."""

import os

import pytest

from tests.support import run_python


def test_eight_threads_call_and_register_at_once(place_name):
    code = f"""
        from tests.stress import crowd, places
        print(crowd.run_crowd(places.enter({place_name!r}), rounds=2) > 0)
    """
    assert run_python(code, timeout=900) == "True"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it sets x86's MXCSR")
def test_workers_follow_the_caller_s_flush_to_zero_mode():
    code = """
        import ctypes, numpy as np, placeops
        def flush(on):
            libm, modes = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
            libm.fegetenv(modes)
            modes[7] = modes[7] | 0x8040 if on else modes[7] & ~0x8040
            libm.fesetenv(modes)
        placeops.set_num_threads(3)
        x = np.random.default_rng(0).standard_normal((64, 2, 20_000), np.float32)
        subnormal = np.full(2, 1e-40, np.float32)
        for on in (False, True, False):
            flush(on)
            scaled = (placeops.run_op("group_norm", x, subnormal, groups=1).y for _ in range(30))
            kept = {bool(row.any()) for y in scaled for row in y.view(np.uint32) << 1}
            print(kept, end="")
    """
    assert run_python(code) == "{True}{False}{True}"
