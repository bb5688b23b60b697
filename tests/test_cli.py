import re

import pytest

import placeops
from placeops.cli import main
from tests.support import OPS, BoxBackend


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments, status=0):
        assert main(arguments) == status
        captured = capsys.readouterr()
        return captured.out + captured.err

    return run


def test_info_gives_a_driver_s_reason_as_it_is(command, scratch_registry):
    class Absent(BoxBackend):
        def probe(self):
            raise OSError("no [/bold] card :smile:")

    placeops.register_backend(Absent())
    text = command("info")
    assert re.search(r"cpu +yes", text)
    assert re.search(r"box +no +OSError: no \[/bold\] card :smile:", text)


def test_info_shows_a_device_from_a_file(command, scratch_registry, tmp_path):
    path = tmp_path / "box_for_info.py"
    path.write_text(
        "import placeops, tests.support as s\nplaceops.register_backend(s.BoxBackend())"
    )
    assert re.search(r"box +yes", command("info", "--import", str(path)))


def test_ops_shows_the_support_table(command):
    text = command("ops")
    assert all(op in text for op in OPS)
    assert re.search(r"eigvalsh +f32 f64 c64 c128", text)


def test_ops_shows_one_schema(command):
    text = command("ops", "group_norm")
    assert re.search(r"attribute +groups +an integer >= 1; required", text)
    assert "[N, groups]" in text
    assert re.search(r"cpu +reference", text)
    assert "Did you mean 'group_norm' or" in command("ops", "groupnorm", status=2)


def test_demo_runs_both_directions(command, box):
    text = command("demo")
    assert re.search(r"cpu +group_norm .* ms .* ok", text)
    assert re.search(r"cpu +group_norm_grad .* ms .* ok", text)
    assert "box has no float32 kernel" in text


@pytest.mark.thorough
def test_demo_fails_on_a_wrong_kernel(command, scratch_registry):
    @placeops.register_kernel("group_norm", device="cpu", dtypes=["float32"], name="wrong")
    def wrong(ctx, *inputs, epsilon, **attrs):
        return ctx.run_op("group_norm", *inputs, epsilon=1e-3, variant="default", **attrs)

    assert "WRONG" in command("demo", status=1)
