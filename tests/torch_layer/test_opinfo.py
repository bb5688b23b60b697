"""`placeops check --opinfo`: torch's own samples through torch.compile, and the judge of them."""

import random

import numpy as np
import pytest

import placeops
from placeops.cli import main
from placeops.testing import load_json
from placeops.testing.opinfo import check_opinfo

pytestmark = pytest.mark.peers

SLICE = 16
LEAST_PASSED = {"forward": 486, "backward": 419}


@pytest.fixture
def suite(peer):
    peer("expecttest")
    return peer("placeops.testing.opinfo.suite")


@pytest.fixture
def plant(suite, scratch_registry):
    """Replaces cpu's kernel for sin."""

    def register(function, **declared):
        options = {"device": "cpu", "dtypes": ["float32"], "name": "planted", "priority": 100}
        placeops.register_kernel("sin", **options, **declared)(
            lambda ctx, x: np.asarray(function(x), np.float32)
        )

    return register


def outcomes(*arguments, **options):
    report = check_opinfo("cpu", *arguments, quick=True, **options)
    return {x.op if x.case == "forward" else f"{x.op} {x.case}": x for x in report.results}


def test_a_seeded_slice(suite):
    names = [name for name in suite.ENTRIES if suite.cases_of(name, "float32")]
    report = check_opinfo("cpu", random.Random(0).sample(names, SLICE), quick=True, gradients=True)
    assert report.ok, report
    passed = [x for x in report.results if (x.case, x.status) == ("forward", "passed")]
    assert len(passed) >= 0.6 * SLICE, report


@pytest.mark.slow
@pytest.mark.parametrize("case", ["forward", "backward"])
def test_the_whole_suite(suite, case):
    report = check_opinfo("cpu", cases=[f"*/{case}"], quick=case == "backward")
    assert report.ok, report
    assert sum(x.status == "passed" for x in report.results) >= LEAST_PASSED[case], report


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: np.sin(x) * (1 + 3e-5),
        pytest.param(lambda x: np.where(x == x.max(), np.nan, np.sin(x)), marks=pytest.mark.slow),
        pytest.param(lambda x: np.where(x == x.max(), 0, np.sin(x)), marks=pytest.mark.slow),
    ],
)
def test_a_wrong_kernel_fails_and_is_named(plant, wrong):
    plant(wrong)
    found = outcomes(["sin", "cos"], gradients=True)
    assert {name: x.check for name, x in found.items()} == {
        "sin": "values",
        "sin backward": "values",
        "cos": "",
        "cos backward": "gradient",
    }
    assert "sin diverges" in found["cos backward"].message


def test_a_kernel_is_held_to_what_it_declares(plant):
    plant(lambda x: np.sin(x) * (1 + 3e-5), rtol=1e-4)
    assert outcomes("sin")["sin"].status == "passed"
    plant(lambda x: np.sin(x) * (1 + 3e-4), rtol=1e-4, replace=True)
    assert outcomes("sin")["sin"].status == "failed"


def test_an_exception_in_a_kernel_is_no_refusal(plant):
    plant(lambda x: {}["missing"])
    result = outcomes("sin")["sin"]
    assert (result.status, result.check) == ("failed", "exception")


def test_the_values_of_a_view_come_from_the_back_end(suite, scratch_registry):
    @placeops.register_kernel("transpose", device="cpu", dtypes=["float32"], priority=100)
    def reshape(ctx, x, *, perm):
        return x.reshape([x.shape[axis] for axis in perm]).copy()

    assert outcomes("mT")["mT"].check == "values"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int64", "bool", "bfloat16"])
def test_a_slice_in_another_dtype(suite, dtype):
    names = ["topk", "tril_indices", *random.Random(1).sample(list(suite.ENTRIES), SLICE)]
    report = check_opinfo("cpu", names, dtype, quick=True)
    assert report.ok, report


def test_an_eager_run_does_not_pass(suite, torch, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert "eagerly" in outcomes("sin")["sin"].message


@pytest.mark.parametrize(
    "where", ["--in-process", pytest.param("--jobs=2", marks=pytest.mark.slow)]
)
def test_the_command_names_what_did_not_pass(suite, tmp_path, capsys, where):
    expected = {
        "sin": ("passed", ""),
        "special.airy_ai": ("unsupported", "aten.special_airy_ai"),
        "randn": ("skipped", "random"),
        "empty": ("skipped", "uninitialized"),
        "equal": ("skipped", "as one graph"),
        "broadcast_shapes": ("skipped", "no tensor"),
    }
    command = ["check", "--place", "cpu", "--opinfo", "--quick", where, "--op"]
    assert main([*command, *expected, "--json", str(tmp_path / "report.json")]) == 0
    printed = capsys.readouterr().out
    assert "1 of 6 entries passed" in printed
    for result in load_json(tmp_path / "report.json")[0].results:
        status, words = expected.pop(result.op)
        assert result.status == status
        assert words in result.message
        assert words in printed
    assert not expected
    assert main([*command, "sin", "special.airy_ai", "--complete"]) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--opinfo", "--op", "nn.functional.rleu"], "Did you mean 'nn.functional.relu'"),
        (["--opinfo", "--case", "nothing/*"], "unknown case"),
        (["--opinfo", "--fuzz", "3"], "--fuzz cannot be used with --opinfo"),
        (["--opinfo", "--seed", "-1"], "seed must be"),
        (["--gradients"], "is for --opinfo"),
    ],
)
def test_bad_options(suite, capsys, options, words):
    assert main(["check", "--place", "cpu", *options]) == 2
    assert words in capsys.readouterr().err
