"""Programs: straight lists of op calls, made by running Python on symbolic tensors.

Read in this order: `ir`, `tracer` and `tensor` make one; `expansion`, `passes`, `folding` and
`autodiff` make one from another; `editor` and `fusion` fit one to a place; `lowering` and `replay`
run it. `shapes`, `symbolic` and `symbolic_replay` do all that for sizes that change. `composite`,
`capture` and `gradient` are the three uses. `constants` and `trace_cache` keep one version of what
a function reads from outside, and `liveness` says when a value's memory is free.
"""

from placeops.registry.internal import Composite, Pullback

from .capture import capture
from .composite import TracedComposite
from .editor import Editor, Rewrite, Value
from .gradient import value_and_grad
from .ir import Instruction, Program
from .liveness import Liveness
from .lowering import kernels_of
from .pullback import run_backward_program
from .replay import Step, as_replayed
from .storage import page_out
from .tensor import Tensor

__all__ = [
    "Editor",
    "Instruction",
    "Liveness",
    "Program",
    "Rewrite",
    "Step",
    "Tensor",
    "Value",
    "as_replayed",
    "capture",
    "kernels_of",
    "page_out",
    "value_and_grad",
]

Composite.traced = TracedComposite
Pullback.run_program = run_backward_program
