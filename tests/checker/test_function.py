"""`check_function` on NumPy: sound functions pass, and each kind of fault is found and shrunk."""

import functools

import numpy as np
import pytest

import placeops
from placeops.testing import check_function, load_json, save_json
from tests.support import randn

X, W = randn(4, 50), randn(50)
quickly = functools.partial(check_function, quick=True)


def softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return exponentials / exponentials.sum(axis, keepdims=True)


def online_softmax(x, tile=512, guarded=False):
    top, total = np.full_like(x[:, :1], -np.inf), 0
    for start in range(0, x.shape[1], tile):
        part = x[:, start : start + tile]
        new = np.maximum(top, part.max(1, keepdims=True))
        safe = np.where(guarded & (new == -np.inf), 0, new)
        total, top = total * np.exp(top - safe) + np.exp(part - safe).sum(1, keepdims=True), new
    return np.exp(x - top) / total


def rms_norm(x, w):
    wide = x.astype(np.promote_types(x.dtype, np.float32))
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * w).astype(x.dtype)


def llama_rms_norm(x, w):
    return rms_norm(x, 1) * w


def rotary(x, cos, sin):
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def quantize(x, rounding=np.rint):
    return rounding(x / (np.abs(x).max(-1, keepdims=True) / 127)).astype(np.int8)


def only_failure(report):
    assert not report.ok
    assert len({each.check for each in report.failures}) == 1, report
    return report.failures[0]


def shapes(failure):
    return [x.shape for x in failure.inputs]


def test_a_sound_function_passes_every_kind_of_case():
    guarded = functools.partial(online_softmax, guarded=True)
    report = check_function(guarded, reference=softmax, examples=[(X,)])
    assert report.ok, report
    assert {each.case for each in report.results if each.status == "passed"} >= {
        *("example", "ragged", "tiles", "large", "x.shape[0]=65539", "x.shape[1]=65539"),
        *("offset-x", "tiny-x", "stepped-x", "misaligned-x", "long_masked_prefix-x-axis1"),
    }


@pytest.mark.thorough
def test_a_sum_taken_one_by_one_passes_at_long_lengths():
    report = check_function(
        lambda x: np.cumsum(x, -1)[:, -1], reference=lambda x: x.sum(-1), examples=[(abs(X),)]
    )
    assert report.ok, report


def test_sizes_in_a_fixed_ratio_change_together():
    def by_complex_numbers(x, cos, sin):
        a, b = np.split(x, 2, -1)
        turned = (a + 1j * b) * (cos + 1j * sin)
        return np.concatenate([turned.real, turned.imag], -1)

    example = randn(3, 10, 32), np.cos(angle := randn(10, 16)), np.sin(angle)
    report = quickly(by_complex_numbers, reference=rotary, examples=[example])
    assert report.ok, report
    assert "cos.shape[1]=131" in [each.case for each in report.results]


@pytest.mark.thorough
def test_a_first_tile_that_is_all_masked():
    failure = only_failure(check_function(online_softmax, reference=softmax, examples=[(X,)]))
    assert failure.case == "long_masked_prefix-x-axis1"
    with np.errstate(invalid="ignore"):
        assert np.isnan(online_softmax(*failure.inputs)).any()
    assert shapes(failure) == [(1, 513)]
    assert "x float32[1, 513]" in failure.message


def test_a_matmul_that_writes_one_tile():
    def one_tile(a, b):
        out = np.empty((len(a), b.shape[1]), a.dtype)
        out[:64, :64] = a[:64] @ b[:, :64]
        return out

    report = quickly(one_tile, reference=np.matmul, examples=[(randn(8, 16), randn(16, 4))])
    assert shapes(only_failure(report)) in ([(1, 1), (1, 65)], [(65, 1), (1, 1)])


@pytest.mark.parametrize(
    ("limit", "case"),
    [(np.s_[65_535:], "x.shape[0]=65539"), (np.s_[:, 12_288:], "x.shape[1]=12301")],
)
@pytest.mark.thorough
def test_faults_that_need_a_long_axis(limit, case):
    def capped(x):
        out = np.tanh(x)
        out[limit] = 0
        return out

    assert only_failure(check_function(capped, reference=np.tanh, examples=[(X,)])).case == case
    assert quickly(capped, reference=np.tanh, examples=[(X,)]).ok


def test_ignored_strides_and_alignment():
    def as_packed(x):
        return np.lib.stride_tricks.as_strided(x, strides=(4 * x.shape[1], 4)) * 2

    def aligned_only(x):
        return x * (3 if x.ctypes.data % 16 else 2)

    strided, misaligned = (
        quickly(each, reference=lambda x: x + x, examples=[(X,)]).failures[0]
        for each in (as_packed, aligned_only)
    )
    assert (strided.case, misaligned.case) == ("transposed-x", "misaligned-x")
    assert not strided.inputs[0].flags.c_contiguous


def test_an_example_keeps_its_order_in_memory():
    def column_major_only(x):
        return x * (1 if x.flags.f_contiguous else 0)

    skip = ["transposed*", "stepped*", "padded*"]
    report = quickly(column_major_only, reference=np.copy, examples=[(X.T,)], skip=skip)
    assert report.ok, report
    assert "Skipped 3: named in skip=" in report.notes()


def test_offsets_and_scales():
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    def no_epsilon(x, w):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-9) * w

    report = quickly(variance, reference=lambda x: x.var(-1), examples=[(X,)])
    assert "offset-x" in [each.case for each in report.failures]
    assert "tiny-x" in str(quickly(no_epsilon, reference=rms_norm, examples=[(10 * X, W)]))


@pytest.mark.parametrize("seed", range(4))
def test_a_clamp_just_beyond_the_examples_values(seed):
    def clamped(x):
        return np.where(abs(x) > 5, np.sign(x), np.tanh(x))

    report = quickly(clamped, reference=np.tanh, examples=[(randn(4, 50, seed=seed),)])
    assert "moderate-x" in [each.case for each in report.failures]


def test_an_intermediate_may_underflow():
    def silu(x):
        return x * np.exp(-np.logaddexp(0, -x))

    example = (np.linspace(-95, -75, 41, dtype=np.float32),)
    assert quickly(lambda x: x / (1 + np.exp(-x)), reference=silu, examples=[example]).ok
    assert not quickly(lambda x: silu(x) * (x > -70), reference=silu, examples=[(X - 75,)]).ok


def test_a_row_of_zeros():
    def unit(x, least=1e-12):
        return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), least)

    report = quickly(functools.partial(unit, least=0), reference=unit, examples=[(X,)])
    assert only_failure(report).case == "zero_row-x"


def test_a_row_of_zeros_may_break_its_ties_either_way():
    def last_maximum(x):
        return x.shape[-1] - 1 - x[..., ::-1].argmax(-1)

    report = quickly(last_maximum, reference=lambda x: x.argmax(-1), examples=[(X,)])
    assert {x.status for x in report.results if x.case == "zero_row-x"} == {"passed"}


def test_small_elements_are_judged_beside_a_huge_one():
    x = np.float32([[16, 0.5, -1.5, 0.25, -0.75]])
    report = quickly(lambda x: np.exp(x) * (x > 9), reference=np.exp, examples=[(x,)])
    assert only_failure(report).case == "example"


def test_rounded_intermediates_need_their_declaration():
    examples = [(randn(4, 64, dtype="bfloat16"), randn(64, dtype="bfloat16"))]
    check = functools.partial(quickly, examples=examples)
    failure = only_failure(check(llama_rms_norm, reference=rms_norm))
    assert "would pass with rounds_intermediates=True" in failure.message
    assert check(llama_rms_norm, reference=rms_norm, rounds_intermediates=True).ok
    assert not check(llama_rms_norm, reference=llama_rms_norm).ok  # though it loses as much

    def wrong(x, w):
        return (llama_rms_norm(x, w) * np.sqrt(1 - 1 / x.shape[-1])).astype(x.dtype)

    assert check(wrong, reference=rms_norm, rounds_intermediates=True).failures


def test_a_reference_that_loses_everything_excuses_nothing():
    def stalling(x):  # in bfloat16, a sum stops growing at 256 times its terms
        return np.cumsum(x, -1)[:, -1]

    ones = np.ones((2, 3000), randn(dtype="bfloat16").dtype)
    report = quickly(stalling, reference=stalling, examples=[(ones,)], keep_sizes=[3000])
    assert only_failure(report).case == "example"


def test_the_verdict_does_not_depend_on_how_the_reference_is_spelled():
    def one_pass(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    def widened(x):
        return one_pass(x.astype(np.float64)).astype(x.dtype)

    for reference in (one_pass, widened, lambda x: x.var(-1)):
        check = functools.partial(quickly, reference=reference, examples=[(X,)])
        assert check(lambda x: x.var(-1)).ok
        assert [each.case for each in check(one_pass).failures[:2]] == [
            "offset-x",
            "negative_offset-x",
        ]


@pytest.mark.thorough
def test_indices_stay_valid_and_reach_their_whole_range():
    examples, seen = [(np.array([[1, 2, 3], [3, 2, 0]]), randn(100, 16))], []

    def embedding(ids, table):
        seen.append((ids.min(), ids.max(), len(table)))
        return table[ids.astype(np.int16)]

    report = check_function(
        embedding, reference=lambda ids, table: table[ids], examples=examples, isolate=False
    )
    assert shapes(only_failure(report)) == [(1, 1), (32_769, 1)]
    assert all(0 <= low <= high < rows for low, high, rows in seen)
    assert {(0, 0, 1), (0, 65_538, 65_539)} <= set(seen)


def test_integers_that_index_nothing_keep_their_range_but_for_one_case():
    def doubled(x):
        assert x.max() <= 3
        return 2 * x

    examples = [(np.arange(20).reshape(4, 5) % 4,)]
    report = quickly(doubled, reference=lambda x: x + x, examples=examples)
    assert {each.case for each in report.results if each.status != "passed"} == {"extremes-x"}


def test_integers_compare_as_integers():
    big = np.full(3, 2**60 + 1)
    report = quickly(lambda x: (1.0 * x).astype(int), reference=np.copy, examples=[(big,)])
    assert f"is {2**60}, expected {2**60 + 1}" in only_failure(report).message


def test_a_quantizer_may_differ_only_at_a_half():
    halves = np.float32([[127, 0.5, 2.5, -4.5, 7.25]])
    away = functools.partial(quantize, rounding=lambda x: np.trunc(x + np.copysign(0.5, x)))
    assert quickly(away, reference=quantize, examples=[(halves,), (X,)]).ok
    truncating = functools.partial(quantize, rounding=np.trunc)
    assert only_failure(quickly(truncating, reference=quantize, examples=[(X,)])).check == "values"


def test_a_written_input():
    report = quickly(lambda x: np.negative(x, out=x), reference=np.negative, examples=[(X,)])
    assert only_failure(report).message.startswith("the kernel wrote to its input x")
    assert np.array_equal(X, randn(4, 50))


def test_a_result_that_does_not_repeat():
    rng = np.random.default_rng(0)

    def shuffled_sum(x):
        return rng.permutation(x, axis=1).sum(1)

    check = functools.partial(quickly, shuffled_sum, reference=lambda x: x.sum(1), examples=[(X,)])
    assert "would pass with deterministic=False" in only_failure(check()).message
    assert check(deterministic=False).ok


def test_trees_keywords_and_other_arguments():
    def affine(x, params, power, slip=0):
        return {"y": x**power * params["w"], "rest": [x.sum() + slip, None]}

    examples = [(X, {"w": W}, 2), {"x": X, "params": {"w": W}, "power": 1}]
    assert quickly(affine, reference=affine, examples=examples).ok
    report = quickly(functools.partial(affine, slip=1), reference=affine, examples=examples)
    assert report.failures[0].message.startswith("out['rest'][0][] is")
    assert report.failures[1].inputs["power"] == 1


@pytest.mark.parametrize(
    ("function", "check", "words"),
    [
        (lambda x: x[:, :1], "shape", "out is TensorMeta((1, 1), float32), expected"),
        (lambda x: x.astype("f2"), "shape", "float16), expected TensorMeta((1, 1), float32)"),
        (lambda x: (x, x), "shape", "gives out[0], out[1], and the reference out"),
        (lambda x: 1 / 0, "exception", "ZeroDivisionError"),
    ],
)
def test_results_of_the_wrong_form(function, check, words):
    failure = only_failure(quickly(function, reference=np.copy, examples=[(X,)]))
    assert failure.check == check
    assert words in failure.message


def test_what_a_function_declines_is_reported():
    def vectorized(x):
        assert x.flags.c_contiguous, "x must be contiguous"
        if x.shape[1] % 8:
            raise NotImplementedError
        return x + 1

    report = quickly(vectorized, reference=lambda x: x + 1, examples=[(randn(3, 16),)])
    assert report.ok, report
    assert "x.shape[1] other than multiples of 8" in str(report)
    assert "x must be contiguous" in str(report)


def test_nothing_compared_is_not_ok():
    def undefined(x):
        return x * np.nan

    assert not quickly(undefined, reference=undefined, examples=[(X,)]).ok
    assert not quickly(lambda x: None, reference=lambda x: None, examples=[(X,)]).ok


def test_a_report_with_failures_is_saved(tmp_path):
    report = quickly(np.sin, reference=np.cos, examples=[(X,)])
    save_json([report], tmp_path / "report.json")
    assert str(load_json(tmp_path / "report.json")[0]) == str(report)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "either reference= and examples=, or op="),
        ({"reference": softmax}, "examples must be a list"),
        ({"reference": softmax, "examples": (X, W)}, r"Write examples=\[\(x,\)\]"),
        ({"reference": softmax, "examples": [(1,)]}, "must hold a NumPy"),
        ({"reference": rms_norm, "examples": [(X,)]}, "the reference fails on example0"),
        ({"reference": softmax, "examples": [(X,)], "wrt": 0}, "numpy has no autograd"),
        ({"reference": softmax, "examples": [(X,)], "wrt": "y"}, "wrt names 'y'"),
        ({"reference": softmax, "examples": [(X,)], "keep_sizes": [7]}, "sizes, 4, 50"),
        ({"reference": softmax, "dtypes": ["float32"]}, "dtypes cannot be used with reference="),
        ({"op": "softmax", "arrays": "numpy:cuda"}, "arrays must be"),
        ({"op": "softmax", "arrays": "numpy:1"}, "no device for numpy:1"),
        ({"op": "matmul"}, "the function must take y"),
    ],
)
def test_wrong_arguments(options, words):
    with pytest.raises(placeops.InvalidArgumentError, match=words):
        check_function(softmax, **options)


def test_against_an_op():
    before = placeops.list_kernels("softmax")
    report = quickly(softmax, op="softmax", dtypes=["float32", "float64"])
    assert report.ok, report
    assert (report.place, {each.variant for each in report.results}) == ("numpy", {"softmax"})
    naive = quickly(lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True), op="softmax")
    statuses = {each.case: each.status for each in naive.results}
    assert (statuses["exponentials_overflow"], statuses["channels"]) == ("failed", "unsupported")
    assert placeops.list_kernels("softmax") == before


def test_a_function_may_give_only_the_first_output_and_call_the_op_itself():
    def first(x, scale, epsilon):
        return placeops.run_op("rms_norm", x, scale, epsilon=epsilon, variant="reference").y

    report = quickly(first, op="rms_norm")
    assert report.ok, report
    assert "Not checked: inv_rms, which the function does not return" in report.notes()
    assert quickly(lambda x, scale, epsilon: 2 * first(x, scale, epsilon), op="rms_norm").failures


@pytest.mark.parametrize("level", [0, 1])
def test_a_constant_input_does_not_hide_a_wrong_index(level):
    check = functools.partial(quickly, reference=np.add, examples=[(X, np.full_like(W, level))])
    assert check(lambda x, w: x + w).ok
    assert check(lambda x, w: x + w[::-1]).failures[0].case == "varied-w"
    report = check(lambda x, w: x + w[np.arange(w.size) % 128])
    assert only_failure(report).case == "varied_tiles-w"


def test_a_result_left_in_the_weights_wider_dtype_fails():
    examples = [(X.astype("f2"), W)]
    report = quickly(np.multiply, reference=lambda x, w: (x * w).astype(x.dtype), examples=examples)
    assert only_failure(report).check == "shape"


def test_shrinking_keeps_the_same_exception():
    def double(x):
        if x.shape[1] > 100:
            raise ValueError(f"{x.shape[1]} is too long")
        return x * 2 + 0 * x[0, 60 if x.shape[1] == 2 else 0]

    failure = quickly(double, reference=lambda x: x * 2, examples=[(X,)]).failures[0]
    assert "101 is too long" in failure.message
    assert "to decline an input, raise NotImplementedError" in failure.message


@pytest.mark.parametrize("key", [np.positive, np.abs])
def test_an_index_may_be_any_of_those_that_tie(key):
    def last_argmax(x, slip=0):
        return x.shape[1] - 1 - key(x)[:, ::-1].argmax(1) - slip

    check = functools.partial(
        quickly, reference=lambda x: key(x).argmax(1), examples=[(np.rint(X).clip(-1, 1),)]
    )
    assert check(last_argmax).ok
    assert only_failure(check(functools.partial(last_argmax, slip=1))).case == "example"


def test_a_reference_that_fails_in_any_dtype_does_not_blame_float64():
    with pytest.raises(placeops.InvalidArgumentError, match="fails on example0: TypeError"):
        quickly(softmax, reference=rms_norm, examples=[(X,)])


def test_only_the_example_itself_runs_at_a_large_examples_size():
    shapes = set()

    def double(x):
        shapes.add(x.shape)
        return x * 2

    assert quickly(
        double, reference=lambda x: x + x, examples=[(randn(512, 1024),)], isolate=False
    ).ok
    assert [x for x in shapes if x[0] * x[1] >= 512 * 1024] == [(512, 1024)]


def asserting_softmax(x):
    out = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    if not np.isfinite(out).all():
        raise AssertionError("overflow")
    return out


def test_an_assertion_on_values_is_a_failure():
    failure = quickly(asserting_softmax, reference=softmax, examples=[(X,)]).failures[0]
    assert (failure.case, failure.check) == ("offset-x", "exception")
    assert "may decline only a shape, a layout or a scalar" in failure.message
    with np.errstate(all="ignore"), pytest.raises(AssertionError, match="overflow"):
        asserting_softmax(*failure.inputs)


def test_values_are_judged_at_a_size_that_the_function_takes():
    def long_rows_only(x):
        assert x.shape[1] >= 300, "too short"
        return asserting_softmax(x)

    failure = quickly(long_rows_only, reference=softmax, examples=[(randn(100, 300),)]).failures[0]
    assert "overflow" in failure.message
    assert shapes(failure) == [(1, 300)]


def test_a_length_may_not_be_declined_for_its_values():
    def total(x):
        out = x.astype(np.float16).sum(-1)
        assert np.isfinite(out).all()
        return x.sum(-1)

    skip = ["*-x"]
    report = quickly(total, reference=lambda x: x.sum(-1), examples=[(X + 1000,)], skip=skip)
    assert only_failure(report).case == "x.shape[1]=131"


@pytest.mark.parametrize(
    "example", [X, randn(200, 130), np.arange(20).reshape(4, 5), np.float32([1, np.nan, 3])]
)
@pytest.mark.parametrize("declines", [True, False])
def test_a_stored_answer(example, declines):
    def stored(x):
        if declines and not np.array_equal(x, example, equal_nan=True):
            raise NotImplementedError
        return 2 * example

    options = {} if declines else {"keep_sizes": example.shape}
    assert quickly(stored, reference=lambda x: x + x, examples=[(example,)], **options).failures


def test_a_function_may_take_one_shape_and_decline_what_has_no_finite_answer():
    def exp(x):
        assert x.shape == X.shape
        assert np.isfinite(np.exp(x)).all()
        return np.exp(x)

    report = quickly(exp, reference=np.exp, examples=[(X,)])
    assert report.ok, report
    assert {x.status for x in report.results if x.case == "offset-x"} == {"unsupported"}


@pytest.mark.parametrize(
    ("example", "options"),
    [
        (X, {"skip": ["*"]}),
        (
            X,
            {
                "skip": ["*set-x", "mod*", "large*", "tiny*", "zero*", "*mask*", "inf*"],
                "keep_sizes": [4, 50],
            },
        ),
        (np.array(7), {"skip": ["extremes-x"]}),
    ],
)
def test_the_example_alone_is_not_enough(example, options):
    report = quickly(lambda x: 2 * x, reference=lambda x: x + x, examples=[(example,)], **options)
    assert only_failure(report).check == "coverage"


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("rate", [0.5, 0.002])
def test_a_reference_must_repeat(dtype, rate):
    rng = np.random.default_rng(0)

    def dropout(x):
        return x * (rng.random(x.shape) > rate)

    function = np.zeros_like if rate == 0.5 else np.copy
    with pytest.raises(placeops.InvalidArgumentError, match="the reference does not repeat"):
        quickly(function, reference=dropout, examples=[((100 * X).astype(dtype),)])


def test_a_reference_may_add_in_any_order():
    rng = np.random.default_rng(0)
    report = quickly(
        lambda x: x.sum(1), reference=lambda x: rng.permutation(x, axis=1).sum(1), examples=[(X,)]
    )
    assert report.ok, report


def test_an_example_that_cannot_be_judged_is_not_ok():
    def into(x, out):
        np.negative(x, out=out)
        return 0

    report = quickly(lambda x: 0 * x[:, 0], reference=lambda x: x.var(-1), examples=[(X + 1e7,)])
    assert not report.ok
    assert "moves its results by all of their size" in str(report)
    with pytest.raises(placeops.InvalidArgumentError, match="writes to out, and returns no result"):
        quickly(lambda x, out: 0, reference=into, examples=[(X, 0 * X)])


@pytest.mark.parametrize("example", [np.full_like(X, np.nan), X[:0]])
def test_an_example_with_no_finite_result_is_judged(example):
    def swallowing(x):
        return np.fmax(x, 0) if x.size else x.T

    check = functools.partial(quickly, reference=lambda x: x.clip(0), examples=[(X,), (example,)])
    assert check(lambda x: np.maximum(x, 0)).ok
    assert ("example1", "example") in [(x.variant, x.case) for x in check(swallowing).failures]


def test_a_function_must_give_an_op_s_first_output():
    assert "must return at least y" in str(quickly(lambda x, scale, epsilon: (), op="rms_norm"))


TABLE, IDS, MASK = randn(10, 8), np.array([3, 1, 7, 0, 1, 5, 2]), randn(10, 8) > 0


def stored_ids(table, ids):
    if table.shape != TABLE.shape or not np.array_equal(ids, IDS):
        raise NotImplementedError
    return table[IDS]


def stored_mask(x, mask):
    assert x.shape == TABLE.shape
    return x * MASK


def without_the_last_row(table, ids):
    assert (table.shape, ids.shape) == (TABLE.shape, IDS.shape)
    return table[np.minimum(ids, 8)]


def declining_the_last_row(table, ids):
    assert ids.max() < len(table) - 1
    return table[ids]


@pytest.mark.parametrize(
    "function", [stored_ids, stored_mask, without_the_last_row, declining_the_last_row]
)
def test_integers_and_masks_get_other_values_beside_floats(function):
    reference, second = (np.multiply, MASK) if function is stored_mask else (lambda x, k: x[k], IDS)
    assert not quickly(function, reference=reference, examples=[(TABLE, second)]).ok


def test_an_example_of_integer_zeros_gets_other_values():
    options = {"reference": lambda x: x + 1, "examples": [(np.zeros((3, 5), "i"),)]}
    assert quickly(lambda x: x + 1, **options, keep_sizes=[3, 5]).ok
    assert not quickly(np.ones_like, **options, keep_sizes=[3, 5]).ok
