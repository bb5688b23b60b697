"""Files past the limits, names that need care, and mistakes in the checker's arguments."""

import json
import pickle
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest

from placeops import InvalidArgumentError
from placeops.opdefs.casekit import normal
from placeops.testing import (
    DivergenceError,
    Report,
    Result,
    Sample,
    assert_matches,
    check_backend,
    files,
    load_json,
    replay,
    save_json,
    save_junit,
    save_markdown,
)
from tests.support import randn


def test_a_file_that_unpacks_past_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "case.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inputs/x.npy", bytes(2**20 + 1))
    (tmp_path / "report.json").write_bytes(bytes(2**20 + 1))
    for read, name in [(replay, "case.npz"), (load_json, "report.json")]:
        with pytest.raises(InvalidArgumentError, match="limit of 1 MiB"):
            read(tmp_path / name)


def test_a_report_that_is_too_deep_or_has_an_unknown_status(tmp_path):
    path = tmp_path / "report.json"
    save_json([Report("cpu", "", [Result("abs", "float32", "default", "odd", 0, "fine")])], path)
    assert json.loads(path.read_text())["format"] == 2
    with pytest.raises(InvalidArgumentError, match="'fine' is not a status"):
        load_json(path)
    path.write_text("[" * 100_000)
    with pytest.raises(InvalidArgumentError, match="nested too deeply"):
        load_json(path)


def test_a_known_failure_may_have_a_hash_in_its_name(tmp_path):
    (tmp_path / "known.txt").write_text("mul/*/tile\\#2/odd # why\nmul/*/tile#2/odd\n")
    assert files.read_known_failures(tmp_path / "known.txt") == ["mul/*/tile#2/odd", "mul/*/tile"]


def test_a_message_stays_text_in_junit_and_markdown(tmp_path):
    message = "<b>&\x00 [a](b) | `c`\n# d"
    failure = Result("my_op", "float32", "default", "odd", 0, "failed", None, "values", message)
    reports = [Report("cpu", "", [failure]), Report("npu", "", finished=False)]
    save_junit(reports, tmp_path / "out.xml")
    found, verdict = ElementTree.parse(tmp_path / "out.xml").iter("failure")
    assert found.text == message.replace("\x00", "\ufffd")
    assert verdict.get("message") == reports[1].summary()
    save_markdown(reports, tmp_path / "out.md")
    page = (tmp_path / "out.md").read_text("utf-8")
    assert all(text in page for text in (r"\[a\]\(b\) \| \`c\`", r"- \# d"))


def test_a_sample_and_its_error_pickle():
    error = DivergenceError("it diverges")
    error.sample = Sample.of("concat", [randn(2), randn(3)])
    copy = pickle.loads(pickle.dumps(error))
    assert copy.sample.op is error.sample.op
    assert_matches(copy.sample, error.sample.run())


def test_mistaken_arguments_are_named():
    sample = Sample.of("abs", randn(2))
    with pytest.raises(InvalidArgumentError, match="abs: unknown output 'y'"):
        assert_matches(sample, {"y": randn(2)})
    with pytest.raises(InvalidArgumentError, match="cases must be ids"):
        check_backend("cpu", ["abs"], cases=[sample])
    with pytest.raises(InvalidArgumentError, match="need child processes"):
        check_backend("cpu", ["abs"], jobs=2)


def test_integers_are_compared_as_integers():
    sample = Sample.of("abs", np.int64([2**60 + 1]))
    with pytest.raises(AssertionError, match=f"is {2**60}, expected {2**60 + 1}"):
        assert_matches(sample, {"out": np.int64([2**60])})


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_a_narrow_normal_recipe_gives_varied_integers(dtype):
    values = normal(100, std=0.5)(np.random.default_rng(0), np.dtype(dtype)).astype(dtype)
    assert np.unique(values).size > 5


@pytest.mark.peers
def test_outputs_may_be_torch_tensors(torch):
    x = torch.randn(3, 5)
    assert_matches(Sample.of("softmax", x), {"out": x.softmax(-1)})
    with pytest.raises(AssertionError, match="expected"):
        assert_matches(Sample.of("softmax", x), {"out": x.softmax(0)})
