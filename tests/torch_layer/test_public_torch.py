"""Only a few files use torch's private names, which any release of torch may take away."""

import ast

import pytest

import placeops
from tests.support import ROOT

pytestmark = pytest.mark.peers


def private_names(source):
    """Those that it imports from torch, or reads from anything but itself."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                names = []
            case ast.Attribute(attr=name):
                names = [name]
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=name), *_]):
                names = [name]
            case ast.Import(names=aliases):
                names = [x for each in aliases for x in each.name.split(".")]
            case ast.ImportFrom(module=str(module), names=aliases) if module.startswith("torch"):
                names = [*module.split("."), *(each.name for each in aliases)]
            case _:
                names = []
        yield from (x for x in names if x.startswith("_") and not x.endswith("__"))


def test_no_other_source_file_names_a_private_part_of_torch(torch, ours):
    owners = torch, torch.Tensor, torch.nn.Module(), torch.autograd, torch.cuda, torch.library
    theirs = {name for owner in owners for name in dir(owner)} | {"_internal"}
    planted = "import torch._dynamo\nfrom torch import _C\nx._is_zerotensor()"
    assert set(private_names(planted)) & theirs == {"_dynamo", "_C", "_is_zerotensor"}
    folders = ("placeops", "registry", "kernels", "opdefs")
    sources = {x: x.read_text("utf-8") for each in folders for x in (ROOT / each).rglob("*.py")}
    found = {x: set(private_names(text)) & theirs for x, text in sources.items() if "torch" in text}
    assert ROOT / "kernels" / "common.py" in found
    needed = {  # torch has no public names for what these do
        "libraries/torch_modes.py": {"_python_dispatch"},
        "interop/torch/backend.py": {"_dynamo"},
        "interop/torch/ports.py": {"_make_wrapper_subclass"},
        "models/aten/decompositions.py": {"_decomp"},
        "models/exported/retracing.py": {"_check", "_dynamo", "_subclasses"},
        "testing/opinfo/suite.py": {"_internal"},
    }
    expected = {ROOT / "placeops" / path: names for path, names in needed.items()}
    assert {path: names for path, names in found.items() if names} == expected


def test_zeros_with_no_memory_are_read_without_is_zerotensor(torch, run_op, leaf, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "_is_zerotensor", None)
    x = leaf(3)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert not zeros.data_ptr()
    assert placeops.to_numpy(zeros).tolist() == run_op("silu", zeros).tolist() == [0, 0, 0]
    assert placeops.to_numpy(zeros[1:]).tolist() == [0, 0]


def test_a_tensor_whose_copy_has_no_memory_either_is_refused(torch, leaf, monkeypatch):
    x = leaf(3)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    monkeypatch.setattr(torch.Tensor, "clone", lambda x, **_: x)
    with pytest.raises(placeops.InvalidArgumentError, match="no memory that holds its values"):
        placeops.to_numpy(zeros)


def test_a_torch_with_no_openmp_leaves_kernels_on_our_threads(torch, run_op, monkeypatch):
    monkeypatch.setattr("placeops.interop.torch.exchange._OPENMP", 0)
    x = torch.randn(1000, 1000)
    torch.testing.assert_close(run_op("softmax", x), x.softmax(1))
