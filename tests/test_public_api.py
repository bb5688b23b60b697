"""public_api.txt records what is public today. released_api.txt is what programs rely on."""

import ast
import hashlib
import re

import pytest

from tests import public_api
from tests.support import ROOT

RELEASED = public_api.RECORD.with_name("released_api.txt")


def test_names_signatures_flags_and_ops_are_as_recorded(missing):
    try:
        present = public_api.without_torch()
    except ModuleNotFoundError as error:
        missing("dask", error)
    assert present == public_api.recorded(torch=False)


@pytest.mark.peers
def test_the_torch_layer_is_as_recorded(torch):
    assert list(public_api.names([public_api.TORCH])) == public_api.recorded(torch=True)


def parameters(signature):
    """Each name with its position, whether it goes by keyword, and its default."""
    found = ast.parse(f"def f{re.sub('<[^>]*>', '...', signature)}: pass").body[0].args
    positional = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(positional) - len(found.defaults)) + found.defaults
    pairs = zip(positional + found.kwonlyargs, defaults + found.kw_defaults, strict=True)
    named = {
        each.arg: (
            k if each in positional else None,
            each not in found.posonlyargs,
            x and ast.unparse(x),
        )
        for k, (each, x) in enumerate(pairs)
    }
    return named | {
        star: (None, False, "()") for star, x in [("*", found.vararg), ("**", found.kwarg)] if x
    }


def allows(new, old):
    """Does every call that the old line allowed mean the same under the new one?"""
    before, after = (re.fullmatch(r"([\w.]+)(\(.*\))", line) for line in (old, new))
    if not (before and after and before[1] == after[1]):
        return old in (
            new,
            new.replace("default=None", "required"),
        )  # an option may become optional
    had, has = parameters(before[2]), parameters(after[2])
    kept = all(
        name in has and has[name][:2] == how[:2] and how[2] in (None, has[name][2])
        for name, how in had.items()
    )
    return kept and all(has[name][2] for name in has.keys() - had.keys())


def test_all_that_was_released_holds_or_has_an_upgrade_step():
    text = RELEASED.read_text("utf-8")
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "ea0b638adb39f86b", (
        "only a release may add to it"
    )
    today = public_api.RECORD.read_text("utf-8").splitlines()
    lines = [line for line in text.splitlines() if line not in today]
    broken = [old for old in lines if not any(allows(new, old) for new in today)]
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    assert [
        old for old in broken if f"`{re.split('[(:=]', old)[0].strip()}`" not in changelog
    ] == []


@pytest.mark.parametrize(
    ("new", "is_allowed"),
    [
        ("f(a, b=1, d=0, *, c=2, e=3)", True),
        ("f(a=0, b=1, *, c=2)", True),
        ("f(a, b=1)", False),
        ("f(a, b=2, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("g(a, b=1, *, c=2)", False),
    ],
)
def test_only_a_wider_signature_passes(new, is_allowed):
    assert allows(new, "f(a, b=1, *, c=2)") == is_allowed
