"""Kernels that are right on small cases, and wrong at real sizes."""

import numpy as np
import pytest

import placeops
from placeops import Input, IntAttr, Output, register_kernel, register_op, require, run_op
from placeops.cli import main
from placeops.opdefs.casekit import normal, ordinary
from placeops.registry import fixed_dtype
from placeops.testing import check_backend, load_json, pytest_cases, replay, save_json
from placeops.testing.cases import huge
from placeops.testing.cases.derived import derived_cases
from placeops.testing.cases.saved import load_case

pytestmark = pytest.mark.usefixtures("scratch_registry")


def spoiling(op, spoil, dtype="float32", **options):
    """Registers the reference as another variant, with `spoil(out, *inputs)` for its result."""

    @register_kernel(op, device="cpu", dtypes=[dtype], name="mine", **options)
    def kernel(ctx, *inputs, **attrs):
        result = run_op(op, *inputs, **attrs, variant="reference")
        first, *rest = result if isinstance(result, tuple) else [result]
        first = np.array(
            spoil(first, *inputs, **attrs) if first.size else first, first.dtype, order="C"
        )
        return (first, *rest) if rest else first


def zero_beyond(rows=None, columns=None):
    def spoil(out, *inputs, **attrs):
        matrix = out.reshape(-1, out.shape[-1] if out.ndim else 1).copy()
        matrix[rows or len(matrix) :] = matrix[:, columns or matrix.shape[1] :] = 0
        return matrix.reshape(out.shape)

    return spoil


def one_tile(out, *inputs, **attrs):
    tile = np.zeros_like(out)
    tile[..., :64, :64] = out[..., :64, :64]
    return tile


def masked_first_tile(out, x, axis):
    first = np.take(x, range(min(1024, x.shape[axis])), axis)
    return np.where(np.isneginf(first).all(axis, keepdims=True), np.nan, out)


def cycling_y(out, x, y, **attrs):
    if x.shape[:-2] != out.shape[:-2]:
        return out
    matrices = np.resize(y, (*out.shape[:-2], *y.shape[-2:]))
    return run_op("matmul", x, matrices, **attrs, variant="reference")


def ids_through(dtype):
    def spoil(out, ids, weight):
        with np.errstate(all="ignore"):
            return weight[np.clip(ids.astype(dtype).astype(int), 0, len(weight) - 1)]

    return spoil


# fmt: off
FAULTS = {
    "one tile": ("matmul", one_tile),
    "256 columns": ("mul", zero_beyond(columns=256)),
    "a masked first tile": ("softmax", masked_first_tile),
    "beyond shared memory": ("softmax", zero_beyond(columns=12_288)),
    "beyond 65,536 columns": ("softmax", zero_beyond(columns=65_536)),
    "beyond 65,535 rows": ("layer_norm", zero_beyond(rows=65_535)),
    "only on a vectorized path": ("rms_norm", lambda out, x, *_, **__: out * (1 if x.shape[-1] % 8 or x.shape[-1] < 2048 else 1.001)),
    "no grid-stride loop": ("gelu", lambda out, *_, **__: np.where(np.arange(out.size).reshape(out.shape) < 2**20, out, 0)),
    "ids through int16": ("embedding", ids_through(np.int16)),
    "ids through float16": ("embedding", ids_through(np.float16)),
    "32 columns": ("embedding", zero_beyond(columns=32)),
    "y's matrices cycled": ("matmul", cycling_y),
    "rank 7": ("add", lambda out, x, y: out + (out.ndim == 7)),
    "only if both axes are round": ("abs", lambda out, x: out * (x.ndim != 2 or any(n % 128 for n in x.shape))),
    "large in both axes": ("transpose", lambda out, x, perm: out * (min(x.shape, default=0) <= 256)),
}
# fmt: on


@pytest.mark.thorough
@pytest.mark.parametrize("fault", FAULTS)
def test_only_real_sizes_show_it(fault):
    op, spoil = FAULTS[fault]
    spoiling(op, spoil)
    mine = [f"{op}/float32/mine/*"]
    assert check_backend("cpu", cases=mine, quick=True).ok
    (failure,) = check_backend("cpu", cases=mine, fail_fast=True).failures
    assert failure.check == "values"


def test_a_nan_s_payload_must_not_carry_into_the_sign():
    def by_bits(out, x, dtype):
        if dtype != "bfloat16":
            return out
        bits = x.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(out.dtype)

    spoiling("cast", by_bits)
    failures = check_backend("cpu", cases=["cast/float32/mine/*"], quick=True).failures
    assert [each.case for each in failures] == ["nan_payloads_bfloat16"]


def test_a_long_failure_shrinks_to_its_threshold(tmp_path):
    spoiling("softmax", zero_beyond(columns=12_288))
    case = "softmax/float32/mine/rows+x.1=65539"
    (failure,) = check_backend("cpu", cases=[case], save_to=tmp_path).failures
    assert load_case(failure.saved).sample.inputs["x"].shape == (1, 12_289)
    assert replay(failure.saved).check == "values"


def test_a_preferred_kernel_for_long_rows_alone_is_run():
    def has_long_rows(x, *, axis):
        return x.shape[axis] > 8192

    spoiling("softmax", lambda out, x, axis: 0 * out, supports=has_long_rows, priority=9)
    report = check_backend("cpu", cases=["softmax/float32/mine/rows*"], fail_fast=True)
    assert [(each.case, each.check) for each in report.failures] == [("rows+x.1=12301", "values")]


def test_a_kernel_that_never_ran_is_not_ok(tmp_path):
    spoiling("abs", lambda out, x: 0 * out, supports=lambda x: x.size > 10**9, priority=9)
    report = check_backend("cpu", ["abs"], ["float32"], quick=True)
    assert (report.ok, report.never_ran) == (False, ["abs/float32/mine"])
    assert "Never ran" in str(report)
    save_json([report], tmp_path / "report.json")
    assert not load_json(tmp_path / "report.json")[0].ok
    (tmp_path / "known.txt").write_text("abs/float32/mine/*")
    known = {"known_failures": tmp_path / "known.txt", "quick": True}
    assert check_backend("cpu", ["abs"], ["float32"], **known).ok
    first = next(x for x in pytest_cases("cpu", ["abs"], ["float32"], quick=True) if "mine" in x.id)
    with pytest.raises(AssertionError, match="never ran"):
        first.values[0].check()


def define(name, reference, inputs, shape, attrs=(), **arguments):
    register_op(
        name,
        inputs=inputs,
        attrs=attrs,
        outputs=[Output("out")],
        dtypes=["float32", "float64"],
        infer_shape=shape,
        cases=[ordinary("small", **arguments)],
    )
    register = register_kernel(name, device="cpu", dtypes=["float32", "float64"], name="reference")
    register(lambda ctx, *inputs, **attrs: np.array(reference(*inputs, **attrs), order="C"))


def picked(logits, labels):
    return np.where(labels == -100, 0, logits[np.arange(len(logits)), np.maximum(labels, 0)])


@pytest.mark.parametrize("domain", [None, lambda call: range(call.logits.shape[1])])
def test_labels_stay_valid_and_reach_their_range(tmp_path, domain):
    """InferShape checks nothing here."""
    labels = Input("labels", dtype=fixed_dtype("int64"), domain=domain)
    inputs, values = [Input("logits"), labels], {"logits": normal(4, 5), "labels": [3, -100, 0, 1]}
    define("pick", picked, inputs, lambda logits, labels: logits.shape[:1], **values)
    report = check_backend("cpu", ["pick"], ["float32"], fuzz=20)
    assert {each.status for each in report.results} == {"passed"}, report
    assert {"small+logits.0=65539", "small+logits.1=65539"} <= {x.case for x in report.results}

    spoiling("pick", lambda out, logits, labels: np.where(labels > 1024, 0, out))
    case = "pick/float32/mine/small+logits.1=1031"
    (failure,) = check_backend("cpu", cases=[case], save_to=tmp_path).failures
    shrunk = load_case(failure.saved).sample.inputs
    assert (shrunk["logits"].shape, shrunk["labels"].tolist()) == ((1, 1026), [1025])


def test_sizes_keep_to_what_the_reference_takes():
    def rotated(x):
        first, second = np.split(x, 2, -1)
        return np.concatenate([-second, first], -1)

    define("rotate", rotated, [Input("x")], lambda x: x.shape, x=normal(3, 8))
    assert "small+x.1=1032" in derived_cases(placeops.get_op("rotate"), "float32")


def passing_cases(name, **options):
    report = check_backend("cpu", [name], ["float32"], **options)
    assert {each.status for each in report.results} == {"passed"}, report
    return {each.case.partition("+")[2] for each in report.results}


def integers(name):
    return Input(name, dtype=fixed_dtype("int64"))


def test_offsets_keep_covering_their_axis():
    def sums(x, offsets):
        assert (offsets[0], offsets[-1]) == (0, len(x))
        assert (np.diff(offsets) >= 0).all()
        return np.diff(np.cumsum(np.append(0, x), dtype=float)[offsets]).astype(x.dtype)

    inputs, values = [Input("x"), integers("offsets")], {"x": normal(10), "offsets": [0, 3, 3, 10]}
    define("segments", sums, inputs, lambda x, offsets: (offsets.size - 1,), **values)
    assert {"x.0=65539", "offsets.0=1031"} <= passing_cases("segments", fuzz=10)


def test_a_permutation_stays_one():
    def permuted(x, order):
        assert (np.sort(order) == np.arange(len(x))).all()
        return x[order]

    values = {"x": normal(4, 3), "order": [2, 0, 3, 1]}
    define("permute", permuted, [Input("x"), integers("order")], lambda x, order: x.shape, **values)
    assert {"x.0=1031", "x.1=1031"} <= passing_cases("permute")


def test_a_bounded_size_grows_with_its_bound():
    def shape(x, *, k, window):
        require(k + window <= x.shape[0], "too short.")
        return k, x.shape[0] // window

    def firsts(x, *, k, window):
        return x[:k, None] + x[: len(x) // window]

    attrs = [IntAttr("k", minimum=1), IntAttr("window", minimum=1)]
    define("firsts", firsts, [Input("x")], shape, attrs, x=normal(24), k=3, window=4)
    assert {"k=131", "k=1031", "window=131"} <= passing_cases("firsts")


def test_equal_sizes_are_told_apart_by_the_reference():
    inputs, square = [Input("x"), Input("w")], {"x": normal(8, 8), "w": normal(8, 8)}
    define("product", np.matmul, inputs, lambda x, w: (x.shape[0], w.shape[1]), **square)
    cases = derived_cases(placeops.get_op("product"), "float32")
    assert {f"small+{axis}=65539" for axis in ("x.0", "x.1", "w.1")} <= set(cases)


def test_an_axis_that_cannot_change_is_named():
    def factor(x):
        assert np.linalg.eigvalsh(x).min() > 0.1
        return np.linalg.cholesky(x)

    define("factor", factor, [Input("x")], lambda x: x.shape, x=[[[2, 1], [1, 3.5]]] * 2)
    report = check_backend("cpu", ["factor"], ["float32"])
    assert "Not checked: other sizes of x.1, x.2 in factor" in str(report)
    assert "passed" in {x.status for x in report.results if x.case == "small+x.0=1031"}


def test_what_the_reference_refuses_is_skipped_and_said():
    def short_only(x):
        assert x.size < 5000, "too long"
        return x

    define("short", short_only, [Input("x")], lambda x: x.shape, x=normal(8))
    report = check_backend("cpu", ["short"], ["float32"])
    assert report.ok
    assert "the reference of short refuses it: AssertionError: too long" in str(report)


def test_a_quadratic_reference_is_not_run_out_of_memory():
    lengths = []

    def ranks(x):
        lengths.append(len(x))
        assert len(x) < 50_000
        return np.tanh(x[:, None] - x).sum(1)

    define("soft_rank", ranks, [Input("x")], lambda x: x.shape, x=normal(8))
    (result,) = check_backend("cpu", cases=["soft_rank/float32/*/small+x.0=104*"]).results
    assert result.status == "skipped"
    assert max(lengths) <= 8192


@pytest.mark.parametrize(("op", "case"), [("gelu", "x.1"), ("layer_norm_grad", "x.0")])
def test_the_huge_cases_find_an_index_that_wraps(monkeypatch, op, case):
    monkeypatch.setattr(huge, "HUGE_ELEMENTS", 2**20)
    spoiling(op, lambda out, *_, **__: out.flat[np.arange(out.size) % 2**20].reshape(out.shape))
    report = check_backend("cpu", cases=[f"{op}/float32/*/huge:{case}"])
    assert {x.variant: x.status for x in report.results} == {"mine": "failed", "default": "passed"}


def test_huge_ids_reach_the_end_of_the_table(monkeypatch):
    monkeypatch.setattr(huge, "HUGE_ELEMENTS", 2**20)
    spoiling("embedding", lambda out, ids, table: table[ids % (2**20 // table.shape[1])])
    (failure,) = check_backend("cpu", cases=["embedding/float32/mine/huge:weight.0"]).failures
    assert failure.check == "values"


def test_the_command_s_sizes(monkeypatch, tmp_path):
    monkeypatch.setattr(huge, "HUGE_ELEMENTS", 2**20)
    spoiling("abs", lambda out, x: out)
    cases, path = [], str(tmp_path / "report.json")
    for flags in (["--quick"], [], ["--huge"]):
        options = ["--op", "abs", "--dtype", "float32", "--in-process", "--json", path]
        assert main(["check", "--place", "cpu", *options, *flags]) == 0
        cases.append({each.case for each in load_json(path)[0].results})
    assert cases[0] == {
        x.name for x in placeops.get_op("abs").cases if not x.dtypes or "float32" in x.dtypes
    }
    assert cases[0] < cases[1] == cases[2] - {"huge:x.0", "huge:x.1"} < cases[2]
