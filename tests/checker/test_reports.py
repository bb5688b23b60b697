"""What counts as ok, and the files that a check reads and writes."""

import dataclasses
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import placeops
from placeops import Input, InvalidArgumentError, Output, register_kernel
from placeops.opdefs.casekit import normal, ordinary
from placeops.testing import (
    Report,
    Result,
    check_backend,
    load_json,
    replay,
    save_html,
    save_json,
    save_junit,
    save_markdown,
)
from placeops.testing.cases.saved import SavedCase, load_case, save_case
from placeops.testing.reports.error_map import error_map
from placeops.testing.samples import build_sample
from tests.support import ROOT, Boxed

STORED = Path(__file__).parent / "format1"
ABS = {"device": "box", "dtypes": ["float32"]}


@pytest.fixture
def wrong_when_large(box):
    """abs, which fails two of its cases."""
    register_kernel("abs", **ABS)(lambda ctx, x: Boxed(np.asarray(np.minimum(np.abs(x.data), 1e9))))


def test_checking_nothing_is_not_ok(box):
    report = check_backend("box", ["cos_sim"], ["float32"], quick=True)
    assert (report.ok, report.failures, report.missing) == (False, [], [("cos_sim", "float32")])


def test_a_declined_case_is_no_pass(box):
    register_kernel("abs", **ABS, supports=lambda x: x.ndim == 2)(
        lambda ctx, x: Boxed(np.abs(x.data))
    )
    assert check_backend("box", ["abs"], ["float32"], quick=True).ok
    assert not check_backend("box", ["abs"], ["float32"], complete=True, quick=True).ok
    assert not check_backend("box", cases=["abs/float32/default/odd"], quick=True).ok


@pytest.mark.filterwarnings("ignore::placeops.FallbackWarning")
def test_a_fallback_is_no_pass(box):
    register_kernel("abs", **ABS)(
        lambda ctx, x: ctx.run_op("maximum", x, Boxed(np.asarray(-x.data)), fallback="cpu")
    )
    assert {result.check for result in check_backend("box", ["abs"], quick=True).failures} == {
        "fallback"
    }


def test_an_op_without_cases_fails(scratch_registry):
    placeops.register_op(
        "bare",
        inputs=[Input("x")],
        outputs=[Output("out")],
        dtypes=["float64"],
        infer_shape=lambda x: x,
    )
    register_kernel("bare", device="cpu", dtypes=["float64"])(lambda ctx, x: x + 0)
    (failure,) = check_backend("cpu", ["bare"], quick=True).failures
    assert "declares no case" in failure.message


def test_a_gradient_is_checked_without_its_forward_kernel(box):
    @register_kernel("cos_sim_grad", **ABS)
    def kernel(ctx, *inputs):
        return tuple(map(Boxed, placeops.run_op("cos_sim_grad", *(each.data for each in inputs))))

    assert check_backend("box", ["cos_sim", "cos_sim_grad"], quick=True).ok


def test_fuzzing_is_seeded_and_finds_what_the_cases_miss(box):
    register_kernel("abs", **ABS)(
        lambda ctx, x: Boxed(np.asarray(np.abs(x.data) + (4 in x.shape[1:]), np.float32))
    )
    assert check_backend("box", ["abs"], quick=True).ok
    failures = check_backend("box", ["abs"], fuzz=100, seed=3, quick=True).failures
    assert failures
    assert check_backend("box", cases=[failures[0].id], quick=True).failures == failures[:1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_known_failures_as_people_save_them(wrong_when_large, tmp_path, encoding):
    lines = [
        "# ours",
        "",
        "  abs/float32/default/large  # overflow",
        "abs/*/special_values\t",
        "abs/float32/default/odd",
        "mul/*",
    ]
    (path := tmp_path / "known.txt").write_bytes("\r\n".join(lines).encode(encoding))
    assert len(check_backend("box", ["abs"], quick=True).failures) == 2
    report = check_backend("box", ["abs"], known_failures=path, seed=2, quick=True)
    assert report.ok
    assert report.fixed == ["abs/float32/default/odd"]


def test_a_line_that_is_no_id_is_named(box, tmp_path):
    (path := tmp_path / "known.txt").write_text("abs/*\nfix these later\n")
    with pytest.raises(InvalidArgumentError, match="line 2"):
        check_backend("box", known_failures=path, quick=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_saved_case_comes_back_whole(tmp_path, dtype):
    op = placeops.get_op("group_norm_grad")
    sample = build_sample(op, op.cases[0], dtype).canonical()
    path = save_case(SavedCase("../a b/*", "cpu", "reference", "ordinary", sample), tmp_path)
    assert path.parent == tmp_path
    loaded = load_case(path).sample
    for ours, theirs in ((sample, loaded), (sample.origin, loaded.origin)):
        assert {k: (x.dtype, x.shape, x.tobytes()) for k, x in theirs.inputs.items()} == {
            k: (x.dtype, x.shape, x.tobytes()) for k, x in ours.inputs.items()
        }
    assert loaded.attrs == sample.attrs
    assert replay(path).status == "passed"


def test_a_gradient_s_failure_shrinks_with_its_forward_call(box, tmp_path):
    @register_kernel("group_norm_grad", **ABS)
    def kernel(ctx, *inputs, **attrs):
        x_grad, *rest = placeops.run_op(
            "group_norm_grad", *(x and x.data for x in inputs), **attrs, variant="reference"
        )
        return Boxed(x_grad), *(x if x is None else Boxed(2 * x) for x in rest)

    (failure,) = check_backend(
        "box", cases=["group_norm_grad/*/nchw"], save_to=tmp_path, quick=True
    ).failures
    assert load_case(failure.saved).sample.inputs["x"].shape == (1, 2, 1, 1)
    assert replay(failure.saved).check == "values"


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "text", "pickle", "other arrays"])
def test_a_damaged_case_gets_a_clear_error(tmp_path, damage):
    data, path = (STORED / "case.npz").read_bytes(), tmp_path / "case.npz"
    contents = {
        "empty": b"",
        "cut": data[:-40],
        "flipped": data[:90] + bytes(20) + data[110:],
        "text": b"hello",
    }
    if damage in contents:
        path.write_bytes(contents[damage])
    else:
        np.savez(path, **({"about": np.array({}, object)} if damage == "pickle" else {"x": [1]}))
    with pytest.raises(InvalidArgumentError, match="not a readable saved case"):
        replay(path)


def test_files_from_a_later_release_say_so(tmp_path):
    np.savez(tmp_path / "case.npz", about=json.dumps({"format": 99}))
    (tmp_path / "report.json").write_text('{"format": 99}')
    for load, name in ((load_case, "case.npz"), (load_json, "report.json")):
        with pytest.raises(InvalidArgumentError, match="format 99"):
            load(tmp_path / name)


def test_files_of_format_1_still_open():
    assert replay(STORED / "case.npz").status == "passed"
    (report,) = load_json(STORED / "report.json")
    assert [result.id for result in report.failures] == ["abs/float32/default/large"]


def test_json_comes_back_whole(wrong_when_large, tmp_path):
    reports = [check_backend("box", ["abs"], quick=True), check_backend("cpu", ["abs"], quick=True)]
    save_json(reports, tmp_path / "report.json")
    assert load_json(tmp_path / "report.json") == reports


def test_the_page_keeps_users_text_as_text(scratch_registry, tmp_path):
    markup = '"><script>alert(1)</script>'
    schema = {"inputs": [Input("x")], "outputs": [Output("out")], "infer_shape": lambda x: x}
    placeops.register_op(
        "copy", **schema, dtypes=["float64"], cases=[ordinary(markup, x=normal(2))]
    )
    on_cpu = {"device": "cpu", "dtypes": ["float64"]}
    register_kernel("copy", **on_cpu, name="reference")(lambda ctx, x: x + 0)
    register_kernel("copy", **on_cpu, name=markup)(lambda ctx, x: {}[markup])
    report = check_backend("cpu", ["copy"], quick=True)
    report.description, report.fixed = markup, [markup]
    save_html([report], tmp_path / "page.html")

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "".join(texts).count(markup) == 5
    assert not {"script", "link", "img"} & {name for name, _ in tags}
    assert ("td", [("class", "failed")]) in tags


@pytest.mark.thorough
def test_an_outside_package_gets_the_cases_as_pytest_tests(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("FAULT", "tail")
    pytester.makefile(
        ".txt", known="mul/float32/default/odd\nmul/float32/default/square\nmul/*/long_*"
    )
    pytester.makepyfile("""
        import pytest, tests.checker.faulty_device
        from placeops.testing import pytest_cases

        CASES = pytest_cases("box", known_failures="known.txt", quick=True)
        @pytest.mark.parametrize("case", CASES)
        def test_box(case):
            case.check()
    """)
    result = pytester.runpytest_subprocess()
    result.stdout.fnmatch_lines(["FAILED*/square*", "FAILED*/dot*"])
    assert result.parseoutcomes() == {"passed": 15, "failed": 2, "xfailed": 3}


def failure(case="odd", **fields):
    return Result("exp", "float32", "default", case, 0, "failed", 9.0, "values", **fields)


def page_of(report, tmp_path):
    """The tags with their attributes, and the text."""
    save_html([report], tmp_path / "page.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    return tags, "".join(texts)


def test_a_report_of_format_1_loses_nothing(tmp_path):
    (old,) = json.loads((STORED / "report.json").read_text("utf-8"))["reports"]
    save_json(load_json(STORED / "report.json"), tmp_path / "new.json")
    document = json.loads((tmp_path / "new.json").read_text("utf-8"))
    (new,) = document["reports"]
    added = {"traceback": "", "shape": None, "error_map": None, "effect": None}
    assert new["results"] == [each | added for each in old.pop("results")]
    assert (document["format"], new["declared"], {key: new[key] for key in old}) == (2, [], old)


def test_every_format_shows_the_lines_and_the_traceback(tmp_path):
    trace = 'File "k.py", line 3\n    ```<b>\x00\nKeyError: 1\n'
    result = failure(message="worst\n  <b>pattern", traceback=trace, shape=[2], error_map=[".3"])
    report = Report("cpu", "", [result], unchecked=["x"], declared=["exp: rtol=0.1"])
    assert str(report).splitlines()[:6] == [
        "exp/float32/default/odd [values] worst",
        "  <b>pattern",
        *(f"  {line}" for line in trace.splitlines()),
        "Held to what it declares: exp: rtol=0.1",
    ]
    save_json([report], tmp_path / "r.json")
    assert load_json(tmp_path / "r.json") == [report]

    save_junit([report], tmp_path / "r.xml")
    element = ElementTree.parse(tmp_path / "r.xml").find(".//failure")
    assert element.get("message") == "worst"
    assert element.text == "worst\n<b>pattern\n" + trace.strip().replace("\0", "\ufffd")

    save_markdown([report], tmp_path / "r.md")
    lines = (tmp_path / "r.md").read_text("utf-8").splitlines()
    assert lines[-6:] == [r"  - \<b\>pattern", "  ````", *str(result).splitlines()[2:], "  ````"]

    tags, text = page_of(report, tmp_path)
    assert "worst\n<b>pattern" in text
    assert trace in text
    assert "axis 0 of [2]" in text
    assert ("details", [("open", None)]) in tags
    assert [name for name, _ in tags].count("b") == 1  # the summary


@pytest.mark.parametrize(
    "bad", ["<script>", ["<script>"], [], [""], ["1", "12"], [[1]], {"1": 1}, 7, [-1], [9**99] * 60]
)
@pytest.mark.parametrize("name", ["shape", "error_map"])
def test_a_malformed_picture_is_left_out(tmp_path, name, bad):
    result = failure(**{"shape": [2], "error_map": [".3"], name: bad})
    save_json([Report("cpu", "", [result])], tmp_path / "r.json")
    tags, text = page_of(*load_json(tmp_path / "r.json"), tmp_path)
    assert "script" not in repr(tags) + text
    assert (("figure", []) in tags) == (name == "shape")


def test_thousands_of_failures_make_a_small_page(tmp_path):
    noise = error_map(10 ** np.random.default_rng(0).uniform(-1, 7, (48, 96)))
    results = [failure(f"case{k}", shape=[48, 96], error_map=noise) for k in range(5000)]
    results.append(dataclasses.replace(results[0], op="log"))
    tags, text = page_of(Report("cpu", "", results), tmp_path)
    assert (tmp_path / "page.html").stat().st_size < 2**21
    assert "case4999" in text
    assert ("details", [("open", None)]) not in tags
    assert ("figure", []) in tags[-40:]  # the other op's
