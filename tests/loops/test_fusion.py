"""What the pass merges, what it leaves apart, and that neither changes a result."""

import re

import numpy as np
import pytest

import placeops
from placeops import capture, register_kernel, run_op, to_numpy, to_place, value_and_grad
from placeops.kernels.cpu.tuned.primitives import fuse_loops
from placeops.kernels.cpu.tuned.runtime import llvm_jit
from placeops.loops import kernel_sources
from placeops.program import as_replayed
from placeops.program.tracer import trace
from placeops.registry import Place, TensorMeta
from placeops.registry.sizes import ShapeEnv
from tests.support import CONVNET, BoxBackend, randn, run_python

GENERATING = pytest.mark.parametrize("device", ["cpu", "c", "emulated_cuda"], indirect=True)


def calls_of(function, *inputs, place="cpu"):
    """Each call of a replay: its op, or the ops of its loop. A reshape is no work."""
    program = as_replayed(capture(function, optimize=False).program(*inputs), place)[0]
    return [
        [node.op for node in x.attrs["loop"].nodes] if "loop" in x.attrs else x.op.name
        for x in program.instructions
        if x.op.name != "reshape"
    ]


def assert_keeps_its_bits(function, *inputs, place="cpu"):
    """A call that is observed runs each op by itself."""
    function, inputs = capture(function, optimize=False), [to_place(x, place) for x in inputs]
    with placeops.trace():
        alone = function(*inputs)
    for _ in range(3):
        for expected, actual in zip(alone, function(*inputs), strict=True):
            assert to_numpy(actual).tobytes() == to_numpy(expected).tobytes()


def row_formula(x, weight):
    centred = x - x.mean(-1, keepdims=True)
    spread = abs(centred).max(-1, keepdims=True) + 1e-5
    return centred / spread * weight, spread


@GENERATING
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_chain_is_one_loop_and_keeps_its_bits(device, dtype):
    def function(x, bias):
        z = x * x + bias.exp()  # where a multiply could fuse with an add
        return [z.where((z > 2) & (x != 1), z * z.tanh()).astype("float64")]

    x, bias = randn(401, 24, dtype=dtype), randn(24, dtype=dtype)
    assert_keeps_its_bits(function, x, bias, place=device)
    alone, loop = calls_of(function, x, bias, place=device)
    assert alone == "exp"  # it would be computed for every row
    assert (loop[0], loop[-1]) == ("multiply", "cast")


@GENERATING
@pytest.mark.parametrize("shape", [(7, 33), (1, 70_001), (3, 5, 64)])
def test_a_row_formula_with_two_outputs_is_one_loop(device, shape):
    x, weight = randn(*shape), randn(shape[-1])
    assert len(calls_of(row_formula, x, weight, place=device)) == 1
    centred = x - x.mean(-1, np.float64, keepdims=True)
    spread = abs(centred).max(-1, keepdims=True) + 1e-5
    y, found = map(to_numpy, capture(row_formula, place=device)(x, weight))
    np.testing.assert_allclose(found, spread, 3e-7)
    np.testing.assert_allclose(y, centred / spread * weight, 1e-6, 1e-7)


@GENERATING
def test_views_cost_no_call(device):
    def function(x, y):
        heads = x[:, ::-2].reshape(4, 3, 2, 8).transpose(0, 2, 1, 3)
        return [(heads + y.broadcast_to((3, 8))).reshape(8, 24) * 2]

    inputs = randn(4, 6, 16), randn(8)
    assert calls_of(function, *inputs, place=device) == [["add", "multiply"]]
    assert_keeps_its_bits(function, *inputs, place=device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: [(y := x.exp()) + y.T],
        lambda x: [x + x.max(1)],
        lambda x: [x.max(0) * x.max(1)],
        lambda x: [(x * 2)[1:] + 1, (x * 2).reshape(4, 9).max(1)],
        lambda x: [(y := x + 1).reshape(4, 9) * 2, y.reshape(9, 4).T * y.reshape(4, 9)],
        lambda x: [(y := abs(x)) @ x + y],
        lambda x: [(x.max(1, keepdims=True) + 1).broadcast_to((2, 6, 6)) * x],
        lambda x: [(x * x).argmax(1), (x * x).max(1)],
    ],
)
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("c", marks=pytest.mark.thorough)], indirect=True
)
def test_axes_of_equal_size_are_not_confused(device, function):
    assert_keeps_its_bits(function, randn(6, 6), place=device)


def test_a_costly_value_is_not_computed_in_every_pass():
    def function(x):
        y = x.erf().tanh().exp()
        return [y / y.sum(1, keepdims=True)]

    assert calls_of(function, randn(4, 99)) == [["erf", "tanh", "exp", "reduce_sum"], "divide"]


def test_a_long_chain_with_many_inputs_is_cut():
    def function(*terms):
        x = terms[0]
        for mask, term in zip(terms[1::2], terms[2::2], strict=True):
            x = x.where(mask, term)
        return [x]

    terms = [randn(999, seed=k) > -2 if k % 2 else randn(999, seed=k) for k in range(141)]
    assert_keeps_its_bits(function, *terms)
    assert len(calls_of(function, *terms)) == 7


@pytest.mark.parametrize("device", ["c", "emulated_cuda"], indirect=True)
@pytest.mark.parametrize("op", ["log_softmax", "batch_norm", "sigmoid"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_composite_is_one_loop(device, op, dtype):
    def function(x, *vectors):
        return run_op(op, x, *vectors, is_test=True)[0] if vectors else run_op(op, x)

    vectors = [randn(8, seed=k) ** 2 for k in range(4 * (op == "batch_norm"))]
    assert len(calls_of(function, randn(2, 8, 7, 7).astype(dtype), *vectors, place=device)) == 1


@pytest.mark.parametrize("device", ["c", "emulated_cuda"], indirect=True)
def test_the_imaginary_part_may_go_unused(device):
    def function(z, a, b):
        return [run_op("real", z * z + (a + b)), run_op("real", (z + b).sum(1))]

    z, a, b = (randn(*x) + 1j * randn(*x, seed=1) for x in [(3, 40), (3, 1), ()])
    assert_keeps_its_bits(function, z, a, np.asarray(b), place=device)


def test_a_gradient_is_fused():
    gradient = value_and_grad(lambda x, w: (row_formula(x, w)[0] ** 3).sum())
    calls = calls_of(gradient, randn(9, 40), randn(40))
    assert len(calls) <= 4 < 25 < sum(len(x) for x in calls if isinstance(x, list))


@pytest.mark.parametrize("device", ["c"], indirect=True)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_product_takes_its_views_and_its_epilogue(device, dtype):
    def function(x, w, bias):
        y = x.transpose(1, 0, 2).matmul(w, transpose_y=True) + bias
        return [y.tanh(), y]

    inputs = [randn(*shape, dtype=dtype) for shape in [(7, 2, 300), (19, 300), (19,)]]
    assert calls_of(function, *inputs, place=device) == [["matmul", "cast", "add", "tanh"]]
    assert_keeps_its_bits(function, *inputs, place=device)


def fused(function, *shapes):
    program = trace(lambda _, x: function(*x), [TensorMeta(x, "float32") for x in shapes])
    return fuse_loops(program, Place("cpu")).instructions


def test_loops_are_found_once_for_all_sizes():
    def function(x, weight):
        y = x.reshape(x.shape[0], 4, -1).transpose(1, 0, 2).reshape(4, -1, 2, 3) * 2
        return [y - y.max((2, 3), keepdims=True), *row_formula(x, weight)]

    with ShapeEnv() as env, env.as_current():
        n = env.symbol("n", 24)
        calls = fused(function, (n, 24), (24,))
    assert not env.guards
    assert [each.op.name for each in calls] == ["fused_loop"] * 2


def test_a_new_shape_compiles_nothing():
    captured = capture(row_formula)
    captured(randn(2, 3), randn(3))
    kernels = llvm_jit.address_of.cache_info().currsize
    for rows, length in [(5, 16), (2, 300_000), (4001, 2), (64, 768), (3, 1025)]:
        x, weight = randn(rows, length), randn(length)
        spread = abs(x - x.mean(-1, np.float64, keepdims=True)).max(-1, keepdims=True) + 1e-5
        np.testing.assert_allclose(captured(x, weight)[1], spread, 1e-4)
    assert llvm_jit.address_of.cache_info().currsize == kernels


def test_large_reductions_add_only_three_forms():
    def sources(*shapes):
        sums = capture(lambda x: [x.sum(0), x.sum(1)], optimize=False)
        programs = (sums.program(np.empty(shape, np.float32)) for shape in shapes)
        return {x for program in programs for x in kernel_sources(program, "cpu")}

    usual = sources((5, 7))
    large = sources((50_000, 3), (2000, 200)) - usual
    assert (len(usual), len(large)) == (2, 3)
    others = [(10**6, 2), (70_001, 12), (70_001, 13), (3, 10**6), (999, 999), (4001, 2)]
    assert sources(*others) <= usual | large


@pytest.mark.parametrize("device", ["cpu", "c"], indirect=True)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("axis", [0, 1])
def test_lanes_with_gaps_store_their_last_few_elements(device, dtype, axis):
    def function(x, weight):
        return [(x - x.max(axis, keepdims=True)) * weight]

    inputs = randn(44_003, 3, dtype=dtype), randn(44_003, 1, dtype=dtype)
    assert len(calls_of(function, *inputs, place=device)) == 1
    (found,) = capture(function, place=device)(*inputs)
    np.testing.assert_array_equal(to_numpy(found), function(*inputs)[0])


@pytest.mark.thorough
def test_compiled_code_is_kept_on_disk_and_checked(tmp_path):
    code = """
        import numpy as np, placeops
        from placeops.kernels.cpu.tuned.runtime import llvm_jit
        built, build = [], llvm_jit._machine_code
        llvm_jit._machine_code = lambda source: built.append(source) or build(source)
        llvm_jit.numba.config.CACHE_DIR = ""
        print(placeops.capture(lambda x: abs(x * x - 5).sum())(np.float32([1, 2])), len(built))
    """
    assert [run_python(code, XDG_CACHE_HOME=tmp_path) for _ in range(2)] == ["5.0 1", "5.0 0"]
    (file,) = tmp_path.rglob("*.bin")
    file.write_bytes(file.read_bytes()[:-99])
    assert run_python(code, XDG_CACHE_HOME=tmp_path) == "5.0 1"


@pytest.mark.parametrize("option", [{"variant": "tuned"}, {"place": "cpu"}, {"fallback": "cpu"}])
def test_a_call_with_options_of_its_own_joins_no_loop(option):
    calls = fused(lambda x: [abs(run_op("exp", (x * x).tanh(), **option))], (9,))
    assert [each.op.name for each in calls] == ["fused_loop", "exp", "abs"]


def test_a_users_kernel_joins_no_loop(scratch_registry):
    register = register_kernel("exp", device="cpu", dtypes=["float32"], name="tuned", replace=True)
    register(lambda ctx, x: np.ones_like(x))
    replay = capture(lambda x: (x * x).exp() * 3)
    for _ in range(3):
        assert (replay(randn(9)) == 3).all()


@GENERATING
def test_no_name_or_number_of_a_user_s_is_in_the_source(device, scratch_registry):
    name = "exp_of_secret"
    placeops.register_op(
        name,
        inputs=[placeops.Input("secret_input")],
        outputs=[placeops.Output("secret_output")],
        dtypes=["float32"],
        infer_shape=lambda x: x.shape,
        composite=lambda x: (x * 0.731).exp() + x.full(5173, ()),
    )
    program = capture(lambda secret: run_op(name, secret) * 2).program(randn(977, 3))
    (source,) = kernel_sources(program, device)
    assert "exp(%" in source
    assert not re.search(r"secret|\b(0.73|5173|977|2931)", source)


@pytest.mark.parametrize("device", ["c"], indirect=True)
def test_a_model_s_sources_can_be_listed(device):
    program = placeops.load(CONVNET).program({"x": randn(3, 3, 8, 8)}, place=device)
    assert any("matmul(" in x and "add(" in x for x in kernel_sources(program, device))


def test_sources_are_listed_for_a_program_on_a_usable_place(scratch_registry):
    class Absent(BoxBackend):
        def probe(self):
            raise OSError("no driver")

    placeops.register_backend(Absent())
    with pytest.raises(placeops.InvalidArgumentError, match="program_on"):
        kernel_sources(capture(abs), "cpu")
    with pytest.raises(placeops.BackendUnavailableError, match="no driver"):
        kernel_sources(capture(abs).program(randn(3)), "box")
