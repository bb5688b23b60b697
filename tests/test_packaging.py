"""A wheel and a git URL install one top-level package that works away from the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

SOURCES = ("placeops", "registry", "opdefs", "kernels")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "checkout"
    for name in SOURCES:
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)  # by way of the sdist
    return str(next(checkout.glob("dist/*.whl")))


def git_url(checkout):
    run("git", "init", cwd=checkout)
    run("git", "add", ".", cwd=checkout)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "-m",
        "all",
        cwd=checkout,
    )
    return f"git+{checkout.as_uri()}"


def test_a_clone_without_symlinks_runs(checkout):
    for name in SOURCES[1:]:  # as git writes them with core.symlinks=false
        (checkout / "placeops" / name).unlink()
        (checkout / "placeops" / name).write_text(f"../{name}")
    code = """
        import placeops as p
        print(p.registry.__file__, p.run_op("mul", [[2]], [[3]], variant="reference"))
    """
    assert run_python(code, cwd=checkout) == f"{checkout}/registry/__init__.py [[6.]]"


def files_under(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix() for path in found if "__pycache__" not in path.parts
    }


@pytest.mark.thorough
@pytest.mark.parametrize("source", [wheel, git_url])
def test_install(checkout, tmp_path, source):
    expected = files_under(checkout / "placeops") | {
        f"{name}/{file}" for name in SOURCES[1:] for file in files_under(checkout / name)
    }
    site = tmp_path / "site"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, source(checkout), cwd=tmp_path)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "placeops",
        "bin",
    }
    assert files_under(site / "placeops") == expected
    assert "py.typed" in expected
    code = "import placeops as p; print(p.__file__, p.run_op('mul', [[2]], [[3]]))"
    assert run_python(code, cwd=tmp_path, PYTHONPATH=site) == f"{site}/placeops/__init__.py [[6.]]"
    assert (site / "bin" / "placeops").exists()
