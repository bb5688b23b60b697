"""The back end from a compiler, through its two examples."""

import locale
import tomllib
import weakref
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import pytest

import placeops
from examples.c_device.c_device import CBackend
from placeops import capture, loops, register_kernel, run_op, to_numpy
from placeops.opdefs import PRIMITIVES
from placeops.testing import check_backend
from tests.support import ROOT, checked, randn, run_python

THOROUGH, SLOW = pytest.mark.thorough, pytest.mark.slow
C = pytest.mark.parametrize("device", ["c"], indirect=True)
BOTH = pytest.mark.parametrize("device", ["c", "cl_unoptimized"], indirect=True)
# fmt: off
LONG_FORMULAS = (
    "acos", "acosh", "argsort", "asin", "asinh", "atan", "atan2", "atanh", "gaussian",
    "grid_sample", "put_along_axis", "recurrence", "recurrent_steps", "topk", "uniform",
)
"""Each is many kernels of the same primitives, so only the slow test checks them."""
# fmt: on


@pytest.mark.parametrize(("name", "word"), [("c_device", "c"), ("opencl_device", "cl")])
def test_an_example_is_one_short_file_that_can_be_installed(name, word):
    (file,) = (folder := ROOT / "examples" / name).glob("*.py")
    assert len(file.read_text().splitlines()) <= 100
    points = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"]
    module, backend = points["placeops.backends"][word].split(":")
    assert module == file.stem
    assert f"class {backend}(CompilerBackend)" in file.read_text()


@THOROUGH
@BOTH
@pytest.mark.parametrize("part", [0, 1, 2, pytest.param(None, marks=SLOW)])
def test_the_complete_check(device, part):
    """CI has every primitive and a third of the other ops on each device, in float32."""
    ops = [x for x in placeops.list_ops() if x.removesuffix("_grad") not in LONG_FORMULAS]
    ops = [x for x in ops if x not in PRIMITIVES][device != "c" :: 3]
    ops = [[*PRIMITIVES, "eigvalsh"], ops[::2], ops[1::2]][part] if part is not None else None
    report = check_backend(device, ops, ops and ["float32"], complete=True, opset=2, quick=True)
    assert report.ok, report
    assert len(report.results) > 100


@THOROUGH
@C
def test_it_has_every_op_in_every_dtype(device):
    def ops(place):
        return {(x.op, x.dtype) for x in placeops.list_kernels(device=place)}

    assert ops("cpu") == ops(device)


@THOROUGH
@BOTH
@pytest.mark.parametrize(
    ("dtype", "ops"),
    [
        ("bfloat16", ["matmul", "reduce_mean", "scatter_add"]),
        ("complex64", ["multiply", "matmul", "reduce_sum", "conj", "eigvalsh"]),
        ("int64", ["pow", "floor_divide", "argmax"]),
        ("float8_e4m3fn", ["maximum", "gather"]),
        ("float64", ["eigvalsh"]),
    ],
)
def test_other_dtypes(device, dtype, ops):
    report = check_backend(device, ops, [dtype], quick=True)
    assert report.ok, report
    assert report.results


class Vendor(CBackend):
    """It has an exp of its own, and can spoil what it compiles."""

    def __init__(self, name, fault=("", "")):
        self.name, self.fault, self.exps = name, fault, 0

    def probe(self):
        return f"{super().probe()} {self.fault}"

    def compile(self, source):
        return super().compile(source.replace(*self.fault))

    def register_kernels(self):
        super().register_kernels()

        @register_kernel("exp", device=self.name, dtypes=["float32"])
        def exp(ctx, x):
            self.exps += 1
            out = self.empty(ctx.outputs)
            with np.errstate(all="ignore"):
                self.view(out)[...] = np.exp(self.view(x))
            return out

    @staticmethod
    def view(x):
        return np.ndarray(x.shape, x.dtype, x.buffer, x.offset)


@C
def test_a_vendor_s_kernel_replaces_the_generated_one_everywhere(device):
    placeops.register_backend(vendor := Vendor("vendor"))
    checked("softmax", randn(3, 40), place="vendor")
    assert vendor.exps == 1
    replay = capture(lambda x: (x * 2).exp() + 1, place="vendor")
    for _ in range(3):
        np.testing.assert_allclose(to_numpy(replay(randn(9))), np.exp(randn(9) * 2) + 1, 1e-6)
    assert vendor.exps == 4
    assert check_backend("vendor", ["exp"], ["float32"], quick=True).ok


@C
def test_a_compiler_s_error_shows_the_ops_and_the_source(device):
    placeops.register_backend(Vendor("typo", ("const float", "const flaot")))
    with pytest.raises(placeops.KernelError, match="tanh, multiply: typo cannot compile") as caught:
        capture(lambda x: x.tanh() * x, place="typo")(randn(9))
    notes = "\n".join(caught.value.__notes__)
    assert "error:" in notes
    assert "   2 // %1: float32 = tanh(%0)" in notes


@C
def test_a_failed_launch_names_its_ops(device):
    class Lost(CBackend):
        name = "lost"

        def launch(self, binary, buffers, groups):
            raise OSError("device lost")

    placeops.register_backend(Lost())
    with pytest.raises(OSError, match=r"device lost\nlost was launching .* for add, tanh\."):
        # Its first launch is a copy that repeats the bias.
        capture(lambda x, bias: (x + bias).tanh(), place="lost")(randn(2048, 3), randn(3))


@C
def test_the_checker_s_guard_bands_see_an_overrun(device):
    placeops.register_backend(Vendor("overrun", ("k < count; ++k) (at)", "k < LANES; ++k) (at)")))
    report = check_backend("overrun", ["abs"], ["float32"], cases=["*/odd"], quick=True)
    assert not report.ok
    assert "past" in str(report) or "outside" in str(report), report


@C
def test_a_binary_is_compiled_once_for_all_processes(device, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    placeops.register_backend(Vendor("cached"))
    run_op("abs", randn(3), place="cached")
    assert len(list((tmp_path / "placeops" / "cached").iterdir())) == 1
    placeops.kernels.loops.backend._binary.cache_clear()
    monkeypatch.setattr(Vendor, "compile", None)
    assert (to_numpy(run_op("abs", randn(99), place="cached")) == abs(randn(99))).all()


@C
def test_an_array_does_not_slip_to_the_host(device):
    with pytest.raises(placeops.InvalidArgumentError, match="to_numpy"):
        np.asarray(placeops.to_place(randn(3), device))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vector_bytes": 48}, "power of two"),
        ({"threads": 4}, "BARRIER"),
        ({"spellings": {"exp.f32": "expf({0})"}}, "dtype"),
        ({"spellings": {"exp": "({ expf({0}); })"}}, "brace"),
    ],
)
def test_a_dialect_that_would_give_wrong_code_is_refused(changes, message):
    with pytest.raises(placeops.InvalidArgumentError, match=message):
        replace(loops.C, **changes)


@C
def test_a_spelling_of_one_s_own_and_its_declared_error(device):
    class Rough(CBackend):
        name, dtypes = "rough", ("float32", "int32", "bool")
        dialect = replace(loops.C, spellings={"exp.float32": "expf({0}) * 1.00005f"})

    class Declared(Rough):
        name, declared_errors = "declared", MappingProxyType({"exp": {"rtol": 1e-4, "atol": 0}})

    for backend, is_ok in [(Rough(), False), (Declared(), True)]:
        placeops.register_backend(backend)
        assert check_backend(backend.name, ["exp"], cases=["*/matrix"], quick=True).ok == is_ok
    (source,) = loops.kernel_sources(capture(lambda x: x.exp().sum()).program(randn(9)), "rough")
    assert "1.00005f" in source
    assert "double" not in source


@C
def test_a_vendor_s_slips_are_named(device):
    class Two(CBackend):
        name = "two"

        def device_count(self):
            return 2

    class Mute(CBackend):
        name, dialect = "mute", "C"

    placeops.register_backend(Two())
    placeops.register_backend(Mute())
    with pytest.raises(placeops.InvalidArgumentError, match="one device"):
        placeops.to_place(randn(3), "two:1")
    with pytest.raises(placeops.BackendUnavailableError, match="needs a dialect"):
        run_op("abs", randn(3), place="mute")


@THOROUGH
@C
def test_a_binary_goes_by_the_files_as_they_were_imported(device, tmp_path):
    text = (ROOT / "examples/c_device/c_device.py").read_text()
    (tmp_path / "child.py").write_text("import base\nclass Child(base.CBackend): pass")
    code = f"""
        import pathlib, sys, numpy as np, placeops
        sys.dont_write_bytecode = True
        import child
        pathlib.Path("base.py").write_text({text!r})
        placeops.register_backend(child.Child())
        print(placeops.to_numpy(placeops.run_op("sqrt", np.float32(4), place="c")))
    """
    wrong = text.replace(
        "text=source", "text=source.replace('sqrt(x', 'fabs(x').replace('= sqrt(v', '= fabs(v')"
    )
    (tmp_path / "base.py").write_text(wrong)
    settings = {"cwd": tmp_path, "XDG_CACHE_HOME": tmp_path, "PYTHONPATH": ROOT}
    assert [run_python(code, **settings) for _ in range(2)] == ["4.0", "2.0"]


@THOROUGH
@C
def test_ctrl_c_and_exit_during_a_launch_on_c(device):
    code = """
        import atexit, signal, numpy as np, placeops
        from placeops.testing.runners.imports import import_modules
        import_modules(["examples/c_device/c_device.py"])
        def call():
            return placeops.run_op("erf", np.ones(2**24, np.float32), place="c")
        call()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in (0.03, 0.05, 0.08):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    call()
            except KeyboardInterrupt:
                pass
        atexit.register(lambda: print(f"{placeops.to_numpy(call())[-1]:.4f}"))
    """
    assert run_python(code) == "0.8427"


@C
def test_kept_tables_give_way_when_memory_runs_out(device):
    class Small(CBackend):
        name, live = "small", weakref.WeakValueDictionary()

        def allocate(self, size):
            if size + sum(x.size for x in self.live.values()) > 8192:
                raise MemoryError
            buffer = super().allocate(size)
            self.live[id(buffer)] = buffer
            return buffer

    placeops.register_backend(Small())
    for size in range(2, 100):
        assert (to_numpy(run_op("abs", randn(size), place="small")) == abs(randn(size))).all()


@THOROUGH
@pytest.mark.parametrize("device", ["c", "cl_unoptimized"], indirect=True)
def test_a_compensated_mean_whose_sum_overflows_keeps_its_digits(device):
    class Narrow(CBackend):
        name, dtypes = "narrow", ("float32",)

    placeops.register_backend(Narrow())
    x = np.full((300_001, 2), 3e34, np.float32)
    x[7, 1] = np.inf
    for given, axis in [(x, 0), (x.T, 1)]:
        mean = run_op(
            "reduce_mean", given, axes=(axis,), place="narrow" if device == "c" else device
        )
        np.testing.assert_allclose(to_numpy(mean), [3e34, np.inf], 3e-7)


@C
def test_a_source_compiles_in_an_ascii_locale(device):
    before = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C")
    try:
        assert placeops.registry.get_backend(device).compile("void run(void) {} // Aᵀ")
    finally:
        locale.setlocale(locale.LC_CTYPE, before)
