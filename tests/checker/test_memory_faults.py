"""Kernels that misuse memory in one way each, and their sound twins."""

import contextlib
import ctypes
import functools
import itertools
import threading

import numpy as np
import pytest

import placeops
from placeops import npu, register_kernel
from placeops.opdefs.casekit import normal
from placeops.registry import Case, get_op
from placeops.testing.oracle.oracle import Oracle
from placeops.testing.runners.jobs import Job
from placeops.testing.samples import build_sample
from placeops.testing.trials import numpy_allocator
from placeops.testing.trials.kernel import KernelTrial
from placeops.testing.trials.memory import unavailable_checks
from placeops.testing.trials.verdict import judge
from tests.cuda import emulator
from tests.support import BoxBackend, Boxed, run_python

pytestmark = pytest.mark.usefixtures("scratch_registry")


class HookedBox(BoxBackend):
    """Its kernels allocate with `empty`."""

    name, aliases, allows_threads = "hooked", (), True
    allocator = threading.local()

    def strided_view(self, base, shape, offset, strides):
        return Boxed(np.ndarray(shape, base.dtype, base.data, offset, strides))

    @contextlib.contextmanager
    def using_allocator(self, allocator):
        self.allocator.empty = allocator.empty
        try:
            yield
        finally:
            del self.allocator.empty

    @classmethod
    def empty(cls, shape, dtype):
        if hasattr(cls.allocator, "empty"):
            return cls.allocator.empty(shape, dtype)
        return Boxed(np.empty(shape, dtype))


DEVICES = {  # how a kernel allocates there, and how it reaches an array's memory
    "cpu": (np.empty, np.asarray),
    "hooked": (HookedBox.empty, lambda array: array.data),
    emulator.PLACE: (emulator.cupy.empty, np.asarray),
}


def check(place, kernel, kind="ordinary", shape=(6, 8), dtype="float32", **declarations):
    """The result of `kernel` as add."""
    register_kernel("add", device=place, dtypes=[dtype], name="mine", replace=True, **declarations)(
        kernel
    )
    case = Case("case", "ordinary", {"x": normal(*shape), "y": normal(*shape)})
    oracle = Oracle(build_sample(get_op("add"), case, dtype), kind)
    return judge(Job("add", dtype, "mine", "case"), KernelTrial(place, "mine"), oracle).result


@pytest.fixture(params=DEVICES)
def check_body(request):
    """Checks `body(x, y, out)`, which gets the device's memory as NumPy arrays."""
    if request.param == "hooked":
        placeops.register_backend(HookedBox())
    empty, memory = DEVICES[request.param]

    def run(body, **options):
        def kernel(ctx, x, y):
            out = empty(x.shape, x.dtype)
            body(memory(x), memory(y), memory(out))
            return out

        return check(request.param, kernel, **options)

    return run


def pointer(array, offset=0, count=None):
    """The float32 elements from an address on, with no regard for bounds or strides."""
    floats = ctypes.c_float * (array.size if count is None else count)
    return np.ctypeslib.as_array(floats.from_address(array.ctypes.data + 4 * offset))


def sound(x, y, out):
    out[...] = x + y


def scales_its_output_by_zero(x, y, out):
    out[...] = x + y + 0 * out


def skips_the_last_element(x, y, out):
    out.flat[:-1] = (x + y).flat[:-1]


def takes_a_maximum_with_its_output(x, y, out):
    np.fmax(out, x + y, out=out)


def runs_one_too_far(x, y, out):
    with np.errstate(all="ignore"):
        np.add(*(pointer(each, count=x.size + 1) for each in (x, y, out)))


def writes(position, past_the_end):
    def body(*arrays):
        sound(*arrays)
        pointer(arrays[position], arrays[0].size if past_the_end else -1)[0] = 0

    return body


def masks_a_load_by_multiplying(x, y, out):
    out[...] = x + y + 0 * pointer(y, y.size)[0]


def takes_a_maximum_past_the_end(x, y, out):
    out[...] = np.fmax(x + y, pointer(x, x.size)[0])


def aligns_down(array):
    """As a 16-byte load does on a device that drops an address's low bits."""
    return pointer(array, -(array.ctypes.data % 16) // 4).reshape(array.shape)


def checks_only_the_first_address(x, y, out):
    out[...] = x + (y if x.ctypes.data % 16 else aligns_down(y))


def traps_when_misaligned(x, y, out):
    if x.ctypes.data % 16:
        raise RuntimeError("misaligned address")
    sound(x, y, out)


def shares_scratch(lock=None):
    held = {}

    def body(x, y, out):
        with lock or contextlib.nullcontext():
            scratch = held.setdefault(x.shape, np.zeros_like(x))
            scratch[...] = x
            out[...] = scratch + y

    return body


def locks_each_use_of_its_scratch(x, y, out, lock=threading.Lock(), held={}):  # noqa: B006, B008
    with lock:
        scratch = held.setdefault(x.shape, np.zeros_like(x))
        scratch[...] = x
    with lock:
        out[...] = scratch + y


@pytest.mark.parametrize(
    ("body", "name", "words"),
    [
        (scales_its_output_by_zero, "poison", "out is not all written, or depends on uninit"),
        (skips_the_last_element, "poison", "out[5, 7] is nan"),
        (takes_a_maximum_with_its_output, "poison", "uninitialized"),
        (runs_one_too_far, "guard", "past the end of an allocation of 192 bytes, the size of out"),
        (writes(2, False), "guard", "before the start of an allocation"),
        (writes(0, True), "guard", "past the end of its input x"),
        (writes(1, False), "guard", "before the start of its input y"),
        (masks_a_load_by_multiplying, "guard", "out depends on memory outside an input"),
        (takes_a_maximum_past_the_end, "guard", "out depends on memory outside an input"),
        (lambda x, y, out: sound(aligns_down(x), y, out), "misaligned", "one element off"),
        (checks_only_the_first_address, "misaligned", "with y one element off"),
        (traps_when_misaligned, "misaligned", "misaligned address"),
        (shares_scratch(), "threads", "two threads at once"),
        (locks_each_use_of_its_scratch, "threads", "two threads at once"),
    ],
)
def test_a_fault_is_named(check_body, body, name, words):
    result = check_body(body)
    assert (result.check, words in result.message) == (name, True), result


@pytest.mark.parametrize("kind", ["ordinary", "long"])
@pytest.mark.parametrize("body", [sound, shares_scratch(threading.Lock())])
def test_a_sound_kernel_passes(check_body, body, kind):
    assert check_body(body, kind=kind, strided=True).status == "passed"


@pytest.mark.parametrize(
    ("layout", "assumed"),
    [
        ("stepped", lambda x: (x.strides[0], 4) if x.strides[0] > 4 else x.strides),
        ("transposed", lambda x: sorted(x.strides, reverse=True)),
        ("padded", lambda x: (32, 4) if x.strides[1] == 4 else x.strides),
    ],
)
def test_each_pattern_of_strides_finds_its_own_fault(check_body, layout, assumed):
    def body(x, y, out):
        read = np.lib.stride_tricks.as_strided(x, x.shape, assumed(x))
        sound(read, y, out)

    result = check_body(body, shape=(8, 8), strided=True)
    assert result.check == "strides"
    assert result.message.startswith(f"with x {layout}")
    assert check_body(body, shape=(8, 8)).status == "passed"


@pytest.mark.parametrize(
    ("kind", "shape", "found"),
    [
        ("derived", (6, 8), ["poison", "guard", "", ""]),
        ("long", (2, 65_539), ["poison", "guard", "misaligned", "threads"]),
        ("long", (4, 65_539), ["poison", "guard", "", ""]),
    ],
)
@pytest.mark.parametrize("check_body", ["cpu"], indirect=True)
def test_what_a_derived_case_gets(check_body, kind, shape, found):
    bodies = skips_the_last_element, runs_one_too_far, traps_when_misaligned, shares_scratch()
    assert [check_body(body, kind=kind, shape=shape).check for body in bodies] == found


def test_scratch_that_is_freed_within_the_call_is_guarded():
    def kernel(ctx, x, y):
        pointer(scratch := np.zeros(5, np.float32), 5)[0] = 1
        del scratch
        return x + y

    assert check("cpu", kernel).message.endswith("past the end of an allocation of 20 bytes")


def test_a_large_output_of_a_tuned_kernel_is_guarded():
    from placeops.kernels.cpu.tuned.runtime.memory import allocator

    def kernel(ctx, x, y):
        runs_one_too_far(x, y, out := allocator(ctx.outputs, x.dtype)())
        return out

    assert check("cpu", kernel, "long", (2, 65_539)).check == "guard"


def run_instruction(name, inputs, out, **attrs):
    npu.NpuOpRunner(name, inputs, [out], attrs).run()
    return out


@pytest.mark.places("npu")
def test_faults_on_the_npu(place):
    def add(ctx, x, y):
        return run_instruction("AddV2", [x, y], npu.empty(x.shape, x.dtype))

    def zeroes_by_subtracting(ctx, x, y):
        out = npu.empty(x.shape, x.dtype)
        return add(ctx, add(ctx, x, y), run_instruction("Sub", [out, out], out))

    def shares(ctx, x, y, scratch=npu.empty((6, 8), "float32")):  # noqa: B008
        run_instruction("Adds", [x], scratch, value=0)
        return add(ctx, scratch, y)

    def overruns(ctx, x, y):
        out = add(ctx, x, y)
        whole = out.block.parent.buffer  # no instruction can reach the band
        out.device.engine.upload(whole, np.zeros(1, np.float32))
        return out

    kernels = add, zeroes_by_subtracting, shares, overruns
    assert [check(place, each).check for each in kernels] == ["", "poison", "threads", "guard"]


def test_a_device_without_hooks_is_called_as_before_and_told_what_it_lacks():
    placeops.register_backend(box := BoxBackend())
    callers = []

    def kernel(ctx, x, y):
        callers.append((threading.get_ident(), x.data.base))
        return Boxed(x.data + y.data)

    assert check("box", kernel, strided=True).status == "passed"
    assert (callers, box.uploads) == ([(threading.get_ident(), None)] * 3, 6)
    lines = unavailable_checks("box")
    assert [(line.split()[0], line.rpartition(".")[2]) for line in lines] == [
        ("poison", "using_allocator"),
        ("guard", "strided_view"),
        ("misaligned", "strided_view"),
        ("strides", "strided_view"),
        ("threads", "allows_threads"),
    ]


def test_the_built_in_places_lack_only_what_they_cannot_have(place):
    lacking = [line.split()[0] for line in unavailable_checks(place)]
    assert lacking == (["misaligned", "strides"] if place == "npu" else [])


def test_losing_numpys_private_table_costs_a_warning_and_two_checks(monkeypatch):
    fresh = functools.cache(numpy_allocator._library.__wrapped__)
    monkeypatch.setattr(numpy_allocator, "_library", fresh)
    with monkeypatch.context() as patch:
        patch.delattr(np._core._multiarray_umath, "_ARRAY_API")
        with pytest.warns(placeops.FallbackWarning, match="_ARRAY_API") as caught:
            lacking = unavailable_checks("cpu")
    assert len(caught) == 1
    assert [line.split()[0] for line in lacking if "_ARRAY_API" in line] == ["poison", "guard"]
    assert check("cpu", lambda ctx, x, y: x + y).status == "passed"
    assert check("cpu", lambda ctx, x, y: x - y).check == "values"


def test_arrays_from_a_check_can_grow_move_to_a_thread_and_outlive_the_interpreter():
    code = """
        import threading, numpy as np
        from placeops.testing.trials.numpy_allocator import debug_handler
        with debug_handler(0xFF, print):
            kept, grown, moved = np.empty(2), np.arange(3), [np.zeros(9) for _ in range(9)]
            text = np.fromstring(" ".join(["1"] * 9000), sep=" ")
        grown.resize(5, refcheck=False)
        (thread := threading.Thread(target=moved.clear)).start()
        thread.join()
        np.kept = kept
        print(kept, grown, text.sum(), np._core.multiarray.get_handler_name())
    """
    assert run_python(code) == "[nan nan] [0 1 2 0 0] 9000.0 default_allocator"


def off_by(errors):
    """A kernel with these relative errors in turn."""
    errors = itertools.cycle(errors)
    return lambda ctx, x, y: (x + y) * np.float32(1 + next(errors))


def test_a_kernel_that_is_not_deterministic_is_held_to_the_limits_alone():
    result = check("cpu", off_by([0, 2**-23]))
    assert result.check == "repeat"
    assert result.message.endswith("It would pass with deterministic=False.")
    assert check("cpu", off_by([0, 2**-23]), deterministic=False).status == "passed"
    for deterministic in (True, False):
        result = check("cpu", off_by([0, 0.01]), deterministic=deterministic)
        assert (result.check, "deterministic=False" in result.message) == ("repeat", False)
        assert ("with rtol=0.02." in result.message) != deterministic


def test_a_failure_says_if_rounding_intermediates_would_excuse_it():
    def rounds_twice(ctx, x, y):
        return (x + y / 2) + y / 2

    result = check("cpu", rounds_twice, dtype="float16")
    assert result.lines[-1] == "It would pass with rounds_intermediates=True, or with rtol=0.002."
    assert check("cpu", rounds_twice, dtype="float16", rounds_intermediates=True).status == "passed"
    assert "would pass" not in check("cpu", lambda ctx, x, y: x - y, dtype="float16").message
