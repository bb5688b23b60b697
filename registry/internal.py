"""What placeops' upper layers use of the registry beyond its public names.

They import none of its other modules, and import-linter holds them to that. These names may change
in any release, so ops, back ends and users' code keep to `placeops.registry`.
"""

from .arrays import (
    as_array,
    as_c_array,
    as_input,
    fill_literals,
    from_literal,
    is_literal,
    locate,
    preparation,
)
from .autodiff import (
    GradientChoice,
    Term,
    choose_gradient,
    constant_outputs,
    gradient_call,
    no_derivative,
    wiring_of,
)
from .backends import HOST, broken_plugins, open_place, opt_in_backends, parse_place
from .composites import Composite, Need, composite_of, needs_of
from .dispatch import plan_for, signature_of
from .dtypes import FLOAT32
from .errors import brief, suggestion
from .grad_ops import call_rule
from .inference import (
    Inferred,
    bind,
    infer,
    infer_outputs,
    name_in_errors,
    shown_outputs,
    with_outputs,
)
from .memory_order import axis_order, in_order, is_elementwise
from .meta import SymbolicSize
from .observers import CallStack, Observer, observe, watching
from .ops import find_op, grad_op_of, seal_builtins, shortest_name
from .originals import host_integers, with_originals
from .plan import Plan
from .pullback import Pullback
from .schema import NAMESPACE
from .selection import (
    check_options,
    choose_place,
    device_limits,
    lacking,
    narrow_products,
    no_kernel,
    select,
)
from .sizes import SYMBOL_RANGE, Guard, ShapeEnv, Size, Sizes, map_sizes, printing_symbols
from .split import Labels, label_axes
from .state import cached_property, lock, plan_cache
from .storage import (
    INT32,
    INT64,
    as_stored,
    home,
    in_stored_dtype,
    narrows,
    stored_dtype,
    stores,
    unstored,
)
from .symbolic import Recorder, Symbolic, recorder_of, unreadable
from .table import (
    has_op,
    kernels_of_device,
    own_kernels,
    set_up,
    temporary_backend,
    unmet,
    variants,
)
from .tolerance import PRECISIONS, Tolerance
from .variadic import with_lengths

__all__ = [
    "FLOAT32",
    "HOST",
    "INT32",
    "INT64",
    "NAMESPACE",
    "PRECISIONS",
    "SYMBOL_RANGE",
    "CallStack",
    "Composite",
    "GradientChoice",
    "Guard",
    "Inferred",
    "Labels",
    "Need",
    "Observer",
    "Plan",
    "Pullback",
    "Recorder",
    "ShapeEnv",
    "Size",
    "Sizes",
    "Symbolic",
    "SymbolicSize",
    "Term",
    "Tolerance",
    "as_array",
    "as_c_array",
    "as_input",
    "as_stored",
    "axis_order",
    "bind",
    "brief",
    "broken_plugins",
    "cached_property",
    "call_rule",
    "check_options",
    "choose_gradient",
    "choose_place",
    "composite_of",
    "constant_outputs",
    "device_limits",
    "fill_literals",
    "find_op",
    "from_literal",
    "grad_op_of",
    "gradient_call",
    "has_op",
    "home",
    "host_integers",
    "in_order",
    "in_stored_dtype",
    "infer",
    "infer_outputs",
    "is_elementwise",
    "is_literal",
    "kernels_of_device",
    "label_axes",
    "lacking",
    "locate",
    "lock",
    "map_sizes",
    "name_in_errors",
    "narrow_products",
    "narrows",
    "needs_of",
    "no_derivative",
    "no_kernel",
    "observe",
    "open_place",
    "opt_in_backends",
    "own_kernels",
    "parse_place",
    "plan_cache",
    "plan_for",
    "preparation",
    "printing_symbols",
    "recorder_of",
    "seal_builtins",
    "select",
    "set_up",
    "shortest_name",
    "shown_outputs",
    "signature_of",
    "stored_dtype",
    "stores",
    "suggestion",
    "temporary_backend",
    "unmet",
    "unreadable",
    "unstored",
    "variants",
    "watching",
    "wiring_of",
    "with_lengths",
    "with_originals",
    "with_outputs",
]
