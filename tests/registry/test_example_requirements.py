"""The examples can be installed in one environment with transformers."""

import importlib.metadata
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT


@pytest.mark.peers
def test_the_examples_accept_the_tokenizers_that_transformers_does():
    theirs = importlib.metadata.requires("transformers")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    installed = importlib.metadata.version("tokenizers")
    for lines in (project["dependency-groups"]["examples"], theirs):
        needs = (x for x in map(Requirement, lines) if x.name == "tokenizers" and not x.marker)
        assert installed in next(needs).specifier
