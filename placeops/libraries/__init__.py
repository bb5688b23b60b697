"""Other libraries' arrays: one interface to them, and the back ends torch, torch_cuda and jax."""

from .arrays import Jax, Library, Named, Torch, library_of, parse_library, tensor_sharing
from .backend import LibraryBackend

__all__ = [
    "OPT_IN_BACKENDS",
    "Library",
    "LibraryBackend",
    "Named",
    "library_of",
    "parse_library",
    "tensor_sharing",
]

OPT_IN_BACKENDS = (
    LibraryBackend("torch", Torch()),
    LibraryBackend("torch_cuda", Torch("cuda")),
    LibraryBackend("jax", Jax()),
)
