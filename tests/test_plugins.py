"""Back ends that arrive by entry point."""

import shutil
import subprocess
import sys

import pytest

from placeops.opdefs import PRIMITIVES
from tests.support import OPS, ROOT, run_python


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """A folder into which pip has installed the example."""
    folder = tmp_path_factory.mktemp("toy")
    source = shutil.copytree(ROOT / "examples" / "toy_device", folder / "source")
    options = [
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        folder / "site",
    ]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


@pytest.mark.thorough
def test_the_example_runs_every_op(toy):
    code = f"""
        import placeops.testing
        ops = {[*OPS, *PRIMITIVES]}
        options = dict(complete=True, opset=2, quick=True)
        report = placeops.testing.check_backend("toy", ops, ["float32"], **options)
        print(report.ok, set({OPS}) <= {{result.op for result in report.results}}, *report.failures)
    """
    assert run_python(code, PYTHONPATH=toy) == "True True"


def plug_in(folder, source):
    (folder / "vendor.py").write_text(source)
    info = folder / "vendor-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[placeops.backends]\nbox = vendor:BoxBackend\n")
    return folder


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise OSError('libvendor.so is missing')", "libvendor.so is missing"),
        ("import sys; sys.exit('no licence')", "no licence"),
        ("BoxBackend = 3", "instance of a Backend"),
    ],
)
def test_a_broken_plug_in_breaks_only_its_own_place(toy, tmp_path, source, reason):
    code = """
        import numpy as np, placeops
        from placeops.cli import main
        assert placeops.to_numpy(placeops.run_op("abs", np.float32([-1]), place="toy")) == 1
        assert main(["info"]) == 0
        try:
            placeops.run_op("abs", [1], place="box")
        except placeops.BackendUnavailableError as error:
            print(error)
    """
    printed = run_python(code, PYTHONPATH=f"{toy}:{plug_in(tmp_path, source)}", COLUMNS=300)
    assert printed.count(reason) == 2


def test_a_plug_in_may_use_placeops_while_it_is_imported(tmp_path):
    source = "import placeops\nplaceops.list_ops()\nfrom tests.support import BoxBackend"
    code = "import vendor, placeops; print(placeops.place_of(placeops.to_place([1], 'box')))"
    assert run_python(code, PYTHONPATH=plug_in(tmp_path, source)) == "box"


def test_importing_a_plug_in_while_another_thread_lists_devices(tmp_path):
    source = """import sys, time, placeops
from placeops.opdefs import PRIMITIVES
from tests.support import BoxBackend
sys.importing.set()
time.sleep(0.5)
placeops.register_backend(BoxBackend())
"""
    code = """
        import sys, threading, placeops
        sys.importing = threading.Event()
        threading.Thread(target=__import__, args=["vendor"]).start()
        sys.importing.wait()
        print(placeops.list_devices()[-1], placeops.registry.backends.broken_plugins())
    """
    assert run_python(code, timeout=60, PYTHONPATH=plug_in(tmp_path, source)) == "box {}"
