"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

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
    targets = re.findall(r"\]\(([^)#]+)", TEXTS[name])
    assert [each for each in targets if not (PAGES[name].parent / each).exists()] == []
