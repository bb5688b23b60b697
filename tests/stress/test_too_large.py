"""What does not fit fails at once, with OutOfMemoryError, and leaves the place usable.

No test here can exhaust the machine: sizes are far beyond any, or memory only seems scarce, or the
process has a limit on its address space.
"""

import sys

import numpy as np
import pytest

import placeops
from placeops import OutOfMemoryError, run_op, to_numpy, to_place
from placeops.registry import cgroups, host_memory
from tests.support import randn, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux overcommits this way")

MIB = 2**20
LIMIT = """
import resource, numpy as np, placeops, pytest
from tests.stress import places, workload
place = places.enter({name!r})
workload.check_all(place, 0)
def leave_room(size):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, resource.RLIM_INFINITY))
"""


def outer_product(rows, dtype="float32"):
    return np.ones((rows, 1), dtype), np.ones((1, 1024), dtype)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes the system seem to have this much free, with these files beside that."""
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)

    def pretend(free, files=None):
        meminfo = f"MemTotal: {2**24} kB\nMemAvailable: {free // 1024} kB\nSwapFree: 0 kB\n"
        for name, text in {"meminfo": meminfo, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return pretend


@pytest.mark.slow
def test_under_a_limit_on_address_space(place_name):
    code = f"""{LIMIT.format(name=place_name)}
from tests.stress.inflate import check_inflated_calls
leave_room(2**29)
with pytest.raises(placeops.OutOfMemoryError, match="mul: out of memory"):
    x = np.ones((2**14, 1), np.float32)
    placeops.to_numpy(placeops.run_op("mul", x, x.T, place=place))
print(check_inflated_calls(place) > 0 and workload.check_all(place, 1) > 0)
"""
    assert run_python(code) == "True"


def test_what_linux_would_lend_but_not_deliver_is_refused():
    code = f"""{LIMIT.format(name="cpu")}
from placeops.registry.host_memory import available_bytes
leave_room(2**29)
with pytest.raises(placeops.OutOfMemoryError, match="GiB is free"):
    size = 2 * available_bytes() // 4
    placeops.run_op("full_like", np.float32([]), value=1, shape=(size,))
"""
    run_python(code)


@pytest.mark.places("cpu", "npu")
def test_memory_is_checked_at_every_call(place, machine):
    x, y = outer_product(20_000)
    machine(free=200 * MIB)
    kept = run_op("mul", x, y, place=place)
    machine(free=70 * MIB)
    with pytest.raises(OutOfMemoryError, match=r"(?s)mul: out of memory.*0\.07 GiB is free"):
        run_op("mul", x, y, place=place)
    machine(free=200 * MIB)
    assert to_numpy(kept)[-1, -1] == to_numpy(run_op("mul", x, y, place=place))[-1, -1] == 1


def test_copies_and_outputs_count_together(machine):
    machine(free=70 * MIB)
    with pytest.raises(OutOfMemoryError, match="group_norm: out of memory"):
        run_op("group_norm", np.broadcast_to(randn(4), (1, 3 * MIB, 4)), groups=1)


def test_a_view_needs_no_memory(machine):
    machine(free=0)
    assert run_op("reshape", np.zeros(20 * MIB, np.float32), shape=(2, -1)).shape == (2, 10 * MIB)


@pytest.mark.parametrize(
    ("op", "variant"), [("mul", "default"), ("mul", "reference"), ("add", "reference")]
)
def test_the_float32_form_of_a_16_bit_result_counts(machine, op, variant):
    machine(free=70 * MIB)
    with pytest.raises(OutOfMemoryError, match=f"{op}: out of memory"):
        run_op(op, *outer_product(20_000, "float16"), variant=variant)


def test_a_strided_kernel_s_own_copy_counts(machine):
    machine(free=70 * MIB)
    with pytest.raises(OutOfMemoryError, match="mul: out of memory"):
        run_op("mul", np.broadcast_to(randn(1024), (20_000, 1024)), randn(1024, 1))


@pytest.mark.places("npu")
def test_copies_between_places_count(place, machine):
    on_device = placeops.npu.empty((20 * MIB,), "float32")
    machine(free=70 * MIB)
    with pytest.raises(OutOfMemoryError, match="cannot copy to cpu"):
        to_numpy(on_device)
    with pytest.raises(OutOfMemoryError, match="cannot copy to npu"):
        to_place(np.broadcast_to(np.float32(1), 20 * MIB), place)


@pytest.mark.parametrize(
    "files",
    [
        {
            "self/cgroup": "0::/pod/job\n",
            "pod/job/memory.max": "max\n",
            "pod/memory.max": 500 * MIB,
            "pod/memory.current": 450 * MIB,
            "pod/memory.stat": f"active_file {MIB}\ninactive_file {20 * MIB}\n"
            f"slab_reclaimable {9 * MIB}\n",
        },
        {
            "self/cgroup": "5:cpu:/\n4:memory:/hidden/by/the/container\n",
            "memory/memory.limit_in_bytes": 500 * MIB,
            "memory/memory.usage_in_bytes": 450 * MIB,
            "memory/memory.stat": f"total_active_file 0\ntotal_inactive_file {30 * MIB}\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_container_s_limit_counts_but_not_its_file_cache(machine, files):
    machine(free=8000 * MIB, files=files)
    assert host_memory.available_bytes() == 80 * MIB


def test_a_system_that_gives_no_figures_is_not_refused(machine):
    assert run_op("mul", *outer_product(20_000))[-1, -1] == 1
