"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from docs import generate
from tests.support import ROOT, run_python

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
TEXTS = {name: page.read_text(encoding="utf-8") for name, page in PAGES.items()}
WITH_PEERS = ("torch.md",)  # tests/peers runs these


@pytest.mark.parametrize(
    "name", [name for name in PAGES if "```python" in TEXTS[name] and name not in WITH_PEERS]
)
def test_examples_run(name, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", TEXTS[name], re.DOTALL)
    assert run_python("\n".join([*blocks, "print('end')"]), cwd=tmp_path, PYTHONPATH=ROOT).endswith(
        "end"
    )


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", TEXTS[name]):
        path = PAGES[name].parent / (target or name)
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", TEXTS[path.name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_generated_pages_are_current():
    stale = [path.name for path, text in generate.pages().items() if TEXTS[path.name] != text]
    assert stale == [], "run `make docs`"


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in TEXTS["README.md"]] == ["README.md"]
