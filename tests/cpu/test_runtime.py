"""Threads, fork, and the compile cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import placeops
from placeops import run_op
from tests.support import ROOT, checked, randn, run_python

CALL = """
import numpy as np, placeops
x = np.random.default_rng(0).standard_normal((2, 8, 150, 150)).astype(np.float32)
def call(): return placeops.run_op("group_norm", x, groups=2).y
"""
COUNT_COMPILES = f"""{CALL}
from numba.core.event import install_recorder
with install_recorder("numba:compile") as compiles:
    assert abs(call().std() - 1) < 1e-4
print(bool(compiles.buffer))
"""


def test_concurrent_callers_get_the_same_bits(threads):
    threads(3)
    inputs = [randn(1, 8, 150, 150, seed=seed) for seed in range(8)]
    expected = [checked("group_norm", x, groups=2).y for x in inputs]

    def repeat(k):
        return all(
            (run_op("group_norm", inputs[k], groups=2).y == expected[k]).all() for _ in range(100)
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(repeat, range(8)))


def test_children_forked_in_the_middle_of_calls_work():
    code = f"""{CALL}
import os, signal, threading
placeops.set_num_threads(3)
expected = call()
def keep_busy():
    while True: call()
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(20):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if (call() == expected).all() and threading.active_count() == 3 else 1)
    print(os.waitpid(child, 0)[1], end="")
"""
    assert run_python(code) == "0" * 20


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("call", "module"),
    [
        ("call()", "numba.core"),
        ("placeops.capture(lambda x: (x * 2 + 1).tanh())(x)", "numba.core"),
        ("placeops.capture(lambda x: x.astype('bfloat16'))(x)", "ml_dtypes._finfo"),
    ],
)
def test_a_fork_during_another_thread_s_first_call_works(call, module):
    """The thread stops in an import until the fork has begun, and then logs, as Numba does."""
    code = f"""
import sys
from tests.cpu.forking import fork_during_import
assert "logging" not in sys.modules
{CALL}
print(fork_during_import({module!r}, lambda: {call}))
"""
    assert run_python(code) == "0"


def test_a_call_at_interpreter_exit_works():
    assert run_python(f"{CALL}\nimport atexit; atexit.register(lambda: print(call().ndim))") == "4"


@pytest.mark.thorough
def test_kernels_compile_once_and_survive_a_damaged_cache(tmp_path):
    def compiles():
        return run_python(COUNT_COMPILES, NUMBA_CACHE_DIR=tmp_path) == "True"

    assert [compiles(), compiles()] == [True, False]
    for entry in tmp_path.rglob("*.nbc"):
        data = entry.read_bytes()
        entry.write_bytes(data[:500] + bytes(64) + data[564:])
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.slow
def test_an_edit_recompiles_only_the_kernels_that_are_built_from_that_file(tmp_path):
    package = shutil.copytree(
        ROOT / "placeops", tmp_path / "placeops", ignore=shutil.ignore_patterns("__pycache__")
    )
    code = """
        import placeops
        from numba.core.event import install_recorder
        for op in ("silu", "rms_norm"):
            with install_recorder("numba:compile") as compiles:
                placeops.run_op(op, [[1]])
            print(op if compiles.buffer else "", end=" ")
    """

    def compiled_after_editing(name):
        with (package / "kernels" / "cpu" / "tuned" / name).open("a") as file:
            file.write("# edited\n")
        return run_python(code, cwd=tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache").split()

    assert compiled_after_editing("linalg/cos_sim.py") == ["silu", "rms_norm"]
    assert compiled_after_editing("linalg/cos_sim.py") == []
    assert compiled_after_editing("norms/rms_norm.py") == ["rms_norm"]
    assert compiled_after_editing("activations/elementwise.py") == ["silu"]
    assert compiled_after_editing("../../../opdefs/common/rows.py") == ["rms_norm"]


@pytest.mark.slow
def test_processes_fill_a_cold_cache_together_with_only_what_they_need(tmp_path):
    def call(dtype):
        code = f"""
            import numpy as np, placeops
            x, y = np.array([[[3, 4]], [[4, 3]]], "{dtype}")
            print(round(placeops.run_op("cos_sim", x, y).item(), 2))
        """
        return run_python(code, NUMBA_CACHE_DIR=tmp_path)

    dtypes = ["float16", "float32", "float64"]
    with ThreadPoolExecutor(3) as pool:
        for _ in ("cold", "warm"):
            assert list(pool.map(call, dtypes)) == ["0.96"] * 3
    assert len(list(tmp_path.rglob("cos_sim*.nbc"))) == 3
    assert len(list(tmp_path.rglob("*.nbc"))) == 4  # with the probe


@pytest.mark.thorough
def test_an_install_with_nowhere_to_write_works(tmp_path):
    """A file in the place of each cache folder stops even root."""
    package = shutil.copytree(
        ROOT / "placeops", tmp_path / "placeops", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in list((package / "kernels" / "cpu" / "tuned").glob("*/")):
        (blocked := folder / "__pycache__").touch()
    code = "import placeops as p; print(p.run_op('cos_sim', [[1]], [[2]], variant='default'))"
    places = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "NUMBA_CACHE_DIR": ""}
    assert run_python(code, cwd=tmp_path, **places) == "[[1.]]"
    assert list(tmp_path.rglob("*.nbc")) == []


@pytest.mark.slow
def test_warmup_leaves_nothing_to_compile():
    code = """
        from placeops.cli import main
        assert main(["warmup"]) == 0
        from placeops.kernels.cpu.tuned.runtime import thread_pool as pool
        from placeops.testing import check_backend
        pool.compile_entry = None
        print(check_backend("cpu", cases=["*/default/*", "*/tuned/*"], quick=True).ok)
    """
    assert run_python(code, timeout=1800).endswith("True")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="other CPUs always convert float16")
def test_a_cpu_without_float16_conversions_uses_the_reference():
    code = f"{CALL}\nprint(placeops.explain('group_norm', np.float16(x), groups=2))"
    assert "runs: kernel 'reference'" in run_python(code, NUMBA_CPU_NAME="generic")


@pytest.mark.thorough
def test_import_and_listing_load_nothing_heavy():
    code = """
        import sys, placeops
        assert "ml_dtypes" not in sys.modules  # which listing needs, to trace bfloat16 composites
        assert placeops.list_kernels()
        heavy = {"numba", "cupy", "pyopencl", "torch", "dask", "rich"}
        print(sorted(heavy & set(sys.modules)))
    """
    assert run_python(code) == "[]"


def test_the_default_thread_count_respects_limits():
    show = "import placeops; print(placeops.get_num_threads())"
    assert run_python(show, OMP_NUM_THREADS="1,4") == "1"
    assert run_python(show, OMP_NUM_THREADS="many") == str(len(os.sched_getaffinity(0)))
    assert (
        run_python(f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); {show}")
        == "1"
    )


@pytest.mark.parametrize("count", [0, 1.5, True, "2", 10**6])
def test_bad_thread_counts(count):
    with pytest.raises(placeops.InvalidArgumentError, match="number of threads"):
        placeops.set_num_threads(count)
