"""Keeps cpu's tuned kernels out of the results that they are judged by."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from placeops.registry import Array, run_op
from placeops.registry.internal import HOST, Observer, observe, select

_PLAIN = ("reference", "composite")


class _References(Observer):
    def on_call(self, plan: Any, inputs: tuple[Array, ...], proceed: Callable[[], Any]) -> Any:
        call = plan.call
        if plan.kernel.name not in _PLAIN and plan.place == HOST:
            for variant in _PLAIN:
                if select(call, HOST.device, variant).kernel:
                    pairs = zip(call.op.output_names, plan.outputs, strict=True)
                    wanted = [name for name, meta in pairs if meta]
                    options: dict[str, Any]
                    options = {"place": HOST, "variant": variant, "outputs": wanted}
                    return run_op(call.op, *inputs, **call.attrs, **options)
        return proceed()


def references_only() -> AbstractContextManager[object]:
    """Have a block's calls on cpu run references, down through composites and error scales."""
    return observe(_References())
