"""The manual's examples run, its links and file names lead somewhere, and nothing is left blank."""

import re

import pytest

import placeops
from docs import api, generate
from tests.support import ROOT, run_python

FILES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PAGES = {page.name: page for page in FILES}
TEXTS = {name: page.read_text(encoding="utf-8") for name, page in PAGES.items()}
WITH_PEERS = ("torch.md",)  # tests/torch_layer runs these
FOLDERS = ("placeops", "registry", "opdefs", "kernels", "tests", "examples", "benchmarks", "docs")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.thorough] * (name != "README.md"))
        for name in PAGES
        if "```python" in TEXTS[name] and name not in WITH_PEERS
    ],
)
def test_examples_run(name, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", TEXTS[name], re.DOTALL)
    assert run_python("\n".join([*blocks, "print('end')"]), cwd=tmp_path, PYTHONPATH=ROOT).endswith(
        "end"
    )


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for target, anchor in re.findall(r"\]\(([^)# ]*)#?([^) ]*)\)", TEXTS[name]):
        path = PAGES[name].parent / (target or name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", TEXTS[path.name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_files_that_are_named_exist():
    """A page may give just the end of a path. NAME and FAMILY stand for any."""
    paths = "".join(
        f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}\n"
        for folder in FOLDERS
        for path in [ROOT / folder, *(ROOT / folder).rglob("*")]
    )
    absent = [
        (name, path)
        for name, text in TEXTS.items()
        for path in re.findall(r"`(\w[\w/]*(?:/|\.py|\.cuh?|\.cl))`", text)
        if not re.search("/" + re.sub("NAME|FAMILY", r"\\w+", re.escape(path)) + "\n", paths)
    ]
    assert absent == []


def test_generated_pages_are_current_and_every_public_name_has_a_docstring():
    """They share one reading of the source, which takes seconds."""
    names = api.public_names()
    assert {f"placeops.{name}" for name in placeops.__all__} - names.keys() == {
        "placeops.loops",
        "placeops.npu",
    }
    assert [name for name, value in names.items() if not value.docstring] == []
    stale = [path.name for path, text in generate.pages().items() if TEXTS[path.name] != text]
    assert stale == [], "run `make docs`"


def test_every_op_says_what_its_inputs_attributes_and_outputs_mean():
    ops = [op for op in map(placeops.get_op, placeops.list_ops()) if op.builtin]
    parts = [(op, each) for op in ops for each in (op, *op.inputs, *op.attrs, *op.outputs)]
    assert [(op.name, each.name) for op, each in parts if not each.doc] == []


def test_the_readme_lists_every_page():
    links = {name: f"({page.relative_to(ROOT).as_posix()})" for name, page in PAGES.items()}
    assert [name for name in PAGES if links[name] not in TEXTS["README.md"]] == ["README.md"]
