"""What executes the NPU's primitives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from placeops.registry import TensorMeta

Buffer: TypeAlias = Any
Executable: TypeAlias = Callable[..., None]
"""Queues one primitive: `execute(allocate_scratch, *input buffers, *output buffers)`."""


class Engine(Protocol):
    name: str
    description: str
    memory_bytes: int
    alignment: int
    """A sub-buffer starts at a multiple of this many bytes."""

    def allocate(self, size: int) -> Buffer:
        """Raises MemoryError if it cannot."""

    def sub_buffer(self, buffer: Buffer, offset: int, size: int) -> Buffer: ...

    def upload(self, buffer: Buffer, array: NDArray[Any]) -> None: ...

    def download(self, buffer: Buffer, meta: TensorMeta) -> NDArray[Any]: ...

    def prepare(
        self,
        op: str,
        inputs: Sequence[TensorMeta],
        outputs: Sequence[TensorMeta],
        attrs: Mapping[str, Any],
    ) -> Executable:
        """Plan a checked call, named as in `opdefs`, "add_scalar", or "table_exp" and the like.

        concat's tensors are the inputs. Only gather and scatter_add may have an empty output.
        """

    def finish(self) -> None:
        """Wait for all that is queued."""
