"""Turns Triton's interpreter on, and supplies what Liger needs and the interpreter lacks."""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def prepare() -> None:
    """Call it before Liger is imported, which binds libdevice's functions by name."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("Set TRITON_INTERPRET=1 before triton is imported.")
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def elementwise(function: Callable[[np.ndarray], np.ndarray]) -> Callable[[Any], Any]:
        def apply(x: Any) -> Any:
            data = x.handle.data
            values = function(data.astype(np.float64)).astype(data.dtype)
            return tl.tensor(interpreter.TensorHandle(values, x.handle.dtype), x.type)

        return apply

    # In the interpreter these return None. Rounded from float64, they add no error of their own.
    libdevice.rsqrt = elementwise(lambda x: 1 / np.sqrt(x))
    libdevice.tanh = elementwise(np.tanh)

    convert = interpreter._implicit_cvt

    def convert_floats_too(argument: Any) -> Any:
        """A compiled kernel gets a Python float as a float32 scalar, which has `to`."""
        if not isinstance(argument, float):
            return convert(argument)
        handle = interpreter.TensorHandle(np.array([argument], np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)

    interpreter._implicit_cvt = convert_floats_too
