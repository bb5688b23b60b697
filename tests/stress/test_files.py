"""Known failures and saved cases as people save them. See also tests/checker/test_reports.py."""

import codecs
import json

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError
from placeops.testing import load_json, replay
from placeops.testing.cases.saved import SavedCase, load_case, save_case
from placeops.testing.files import read_known_failures
from placeops.testing.samples import build_sample
from tests.support import ROOT

IDS = ["mul/float32/default/odd", "mul/float32/default/dot@3", "abs/*"]
SAVED_AS = {
    "a mark and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "CRLF converted twice": lambda text: text.replace("\n", "\r\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n\n" + text.replace("\n", "\n \t\n") + "\n\n").encode(),
    "stray spaces": lambda text: (" " + text.replace("\n", " \t\n  ")).encode(),
    "big-endian UTF-16": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
}
TYPED_AS = {
    "spaces inside": lambda text: text.replace("/", " / ").replace("@", " @").encode(),
    "no-break spaces": lambda text: text.replace("\n", "\xa0\n\xa0").encode(),
    "joined files": lambda text: b"".join(x.encode("utf-8-sig") for x in text.splitlines(True)),
}


@pytest.mark.parametrize("way", SAVED_AS | TYPED_AS)
def test_known_failures(tmp_path, way):
    (path := tmp_path / "known failures.txt").write_bytes(
        (SAVED_AS | TYPED_AS)[way]("\n".join(IDS))
    )
    assert read_known_failures(path) == IDS


@pytest.mark.parametrize("way", SAVED_AS)
def test_reports(tmp_path, way):
    original = ROOT / "tests" / "checker" / "format1" / "report.json"
    (path := tmp_path / "report.json").write_bytes(SAVED_AS[way](original.read_text()))
    assert load_json(path) == load_json(original)


@pytest.fixture(params=["float32", "bfloat16"])
def case(request, tmp_path):
    op = placeops.get_op("mul")
    sample = build_sample(op, op.cases[0], request.param)
    return save_case(SavedCase("mul", "cpu", "reference", "ordinary", sample), tmp_path)


def saved_again(path, key, change):
    with np.load(path) as stored:
        np.savez(path.with_name("my case (1).npz"), **{**stored, key: change(stored[key])})
    return path.with_name("my case (1).npz")


def as_an_editor_saves(about):
    return "\ufeff" + json.dumps(json.loads(str(about)), indent=2).replace("\n", " \r\n\r\n")


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("about", as_an_editor_saves),
        ("inputs/x", np.asfortranarray),
        ("inputs/x", lambda x: x.astype(x.dtype.newbyteorder())),
    ],
)
def test_a_case_that_was_saved_again(case, key, change):
    path = saved_again(case, key, change)
    assert (
        load_case(path).sample.inputs["x"].tobytes() == load_case(case).sample.inputs["x"].tobytes()
    )
    assert replay(path).status == "passed"


def test_an_array_saved_in_another_dtype_is_not_read_as_raw_bits(case):
    path = saved_again(case, "inputs/x", lambda x: x.astype(f"i{x.itemsize}"))
    with pytest.raises(InvalidArgumentError, match="inputs/x is stored as int"):
        load_case(path)


@pytest.mark.parametrize(
    "mangle", [lambda data: data.replace(b"\n", b"\r\n"), lambda data: codecs.BOM_UTF8 + data]
)
def test_a_case_that_was_copied_as_text_is_refused(case, mangle):
    case.write_bytes(mangle(case.read_bytes()))
    with pytest.raises(InvalidArgumentError, match="not a readable saved case"):
        load_case(case)
