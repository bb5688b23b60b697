"""Ops split from kernels: one definition per op, and kernels per device and dtype."""

from . import _checkout, loops, npu  # noqa: F401 - _checkout finds the sub-packages, so it is first
from . import opdefs as _opdefs  # noqa: F401 - registers the built-in ops
from .kernels.composite import register_composites as _register_composites
from .kernels.cpu import CpuBackend as _CpuBackend
from .kernels.cpu.threads import get_num_threads, set_num_threads
from .kernels.cuda import CudaBackend as _CudaBackend
from .kernels.npu_sim import NpuBackend as _NpuBackend
from .kernels.npu_sim import NpuOpRunner
from .libraries import OPT_IN_BACKENDS as _OPT_IN_BACKENDS
from .models import Model, load
from .program import Program, Tensor, capture, value_and_grad
from .registry import (
    Accuracy,
    AxesAttr,
    AxisAttr,
    Backend,
    BackendUnavailableError,
    BoolAttr,
    Case,
    ChoiceAttr,
    Context,
    DTypeAttr,
    FallbackWarning,
    FloatAttr,
    Gradient,
    Input,
    IntAttr,
    IntListAttr,
    InvalidArgumentError,
    KernelError,
    LayoutAttr,
    NotFoundError,
    OutOfMemoryError,
    Output,
    Place,
    PlaceopsError,
    Split,
    Staged,
    TensorMeta,
    Trait,
    explain,
    get_op,
    infer_shape,
    list_devices,
    list_kernels,
    list_ops,
    place_of,
    register_backend,
    register_composite,
    register_kernel,
    register_op,
    require,
    run_op,
    synchronize,
    to_numpy,
    to_place,
    vjp,
)
from .registry.internal import opt_in_backends as _opt_in_backends
from .registry.internal import seal_builtins as _seal_builtins
from .tracing import trace

__version__ = "0.1.0"

__all__ = [
    "Accuracy",
    "AxesAttr",
    "AxisAttr",
    "Backend",
    "BackendUnavailableError",
    "BoolAttr",
    "Case",
    "ChoiceAttr",
    "Context",
    "DTypeAttr",
    "FallbackWarning",
    "FloatAttr",
    "Gradient",
    "Input",
    "IntAttr",
    "IntListAttr",
    "InvalidArgumentError",
    "KernelError",
    "LayoutAttr",
    "Model",
    "NotFoundError",
    "NpuOpRunner",
    "OutOfMemoryError",
    "Output",
    "Place",
    "PlaceopsError",
    "Program",
    "Split",
    "Staged",
    "Tensor",
    "TensorMeta",
    "Trait",
    "capture",
    "explain",
    "get_num_threads",
    "get_op",
    "infer_shape",
    "list_devices",
    "list_kernels",
    "list_ops",
    "load",
    "loops",
    "npu",
    "place_of",
    "register_backend",
    "register_composite",
    "register_kernel",
    "register_op",
    "require",
    "run_op",
    "set_num_threads",
    "synchronize",
    "to_numpy",
    "to_place",
    "trace",
    "value_and_grad",
    "vjp",
]

for _backend in (_CpuBackend(), _CudaBackend(), _NpuBackend()):
    _backend.builtin = True
    register_backend(_backend)
_opt_in_backends.update({backend.name: backend for backend in _OPT_IN_BACKENDS})
_register_composites()
_seal_builtins()
