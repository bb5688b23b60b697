"""`NpuOpRunner`: the NPU's whole instruction set, under the names that Paddle's NPU kernels use."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from placeops.opdefs.primitives.movement import require_representable
from placeops.registry import (
    FloatAttr,
    InvalidArgumentError,
    NotFoundError,
    OpDef,
    TensorMeta,
    check_call,
    get_op,
    listed,
    require,
    unknown_name,
)

from .device import Device, Stream, current_profile, current_stream
from .engine import Executable
from .tensor import NpuTensor

_ELEMENTWISE = {
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "DivNoNan": "div_no_nan",
    "FloorDiv": "floor_divide",
    "FloorMod": "remainder",
    "Pow": "pow",
    "BitwiseAnd": "bitwise_and",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Equal": "equal",
    "Less": "less",
    "Abs": "abs",
    "Floor": "floor",
    "Sqrt": "sqrt",
    "Exp": "exp",
    "Log": "log",
    "Sin": "sin",
    "Cos": "cos",
    "Erf": "erf",
    "Tanh": "tanh",
    "SelectV2": "where",
    "Fills": "full_like",
    "Cast": "cast",
}
INSTRUCTIONS = _ELEMENTWISE | {
    "ReduceSumD": "reduce_sum",
    "ReduceMeanD": "reduce_mean",
    "ReduceMaxD": "reduce_max",
    "ArgMaxV2": "argmax",
    "TransposeD": "transpose",
    "StridedSliceD": "slice",
    "ConcatD": "concat",
    "GatherV2D": "gather",
    "ScatterAdd": "scatter_add",
    "MatMul": "matmul",
    "WideningMatMul": "widening_matmul",
    "SelfAdjointEig": "eigvalsh",
}
"""Each instruction takes the inputs and attributes of its op. "Adds", x + value, has no op."""

_ADDEND = FloatAttr("value", finite=False)


def definition_of(name: str) -> OpDef:
    """Returns an instruction's built-in op, even if a user's op has taken its bare name."""
    return get_op(f"placeops::{INSTRUCTIONS[name]}")


class NpuOpRunner:
    """One instruction on tensors that the caller allocated: checked here, queued by `run`."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[NpuTensor],
        outputs: Sequence[NpuTensor],
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or (name not in INSTRUCTIONS and name != "Adds"):
            known = [*INSTRUCTIONS, "Adds"]
            raise NotFoundError(unknown_name("NPU primitive", name, known, "docs/npu.md"))
        for role, tensors in (("inputs", inputs), ("outputs", outputs)):
            require(
                isinstance(tensors, list | tuple) and tensors,
                f"{name}: {role} must be a list of tensors.",
            )
            for tensor in tensors:
                require(
                    isinstance(tensor, NpuTensor),
                    f"{name}: {role} must be on the NPU, got {type(tensor).__name__}.",
                )
        require(isinstance(attrs, Mapping | None), f"{name}: attrs must be a dict.")
        _check_aliases(name, inputs, outputs)
        self.name, self._tensors = name, (*inputs, *outputs)
        metas = (tuple(tensor.meta for tensor in each) for each in (inputs, outputs))
        self._plan = functools.partial(
            instruction, name, outputs[0].device, *metas, attrs=dict(attrs or {})
        )
        self._profile, self._run = current_profile(), self._plan()

    def run(self, stream: Stream | None = None) -> None:
        stream = current_stream() if stream is None else stream
        require(
            isinstance(stream, Stream), f"{self.name}: run takes placeops.npu.current_stream()."
        )
        if self._profile is not current_profile():
            self._profile, self._run = current_profile(), self._plan()
        self._run(stream.device, *self._tensors)


def _check_aliases(name: str, inputs: Sequence[NpuTensor], outputs: Sequence[NpuTensor]) -> None:
    """An output may share memory only with an input that is read element for element."""
    in_place = len(inputs) if name in _ELEMENTWISE else 1 if name in ("Adds", "ScatterAdd") else 0
    for position, output in enumerate(outputs):
        others = [
            each for k, each in enumerate(inputs) if k >= in_place or each.meta != output.meta
        ]
        require(
            all(each.block is not output.block for each in (*others, *outputs[:position])),
            f"{name}: output {position} shares memory with a tensor that it must not overwrite.",
        )


def instruction(
    name: str,
    device: Device,
    inputs: Sequence[TensorMeta],
    outputs: Sequence[TensorMeta],
    *,
    attrs: Mapping[str, Any],
) -> Any:
    """Check an instruction, and return `run(device, *tensors)` for tensors of these kinds."""
    device.require_usable()
    try:
        execute = _plan(name, device, inputs, outputs, attrs)
    except (InvalidArgumentError, NotFoundError) as error:
        raise type(error)(f"{name}: {error}") from None

    def run(on: Device, *tensors: NpuTensor) -> None:
        on.require_usable()
        for tensor in tensors:
            if tensor.device is not on:
                raise InvalidArgumentError(
                    f"{name}: {tensor!r} is from before the engine changed; use to_numpy on it."
                )
        execute(on.pool.allocate, *[tensor.block.buffer for tensor in tensors])

    return run


def _plan(
    name: str,
    device: Device,
    inputs: Sequence[TensorMeta],
    outputs: Sequence[TensorMeta],
    attrs: Mapping[str, Any],
) -> Executable:
    profile = current_profile()
    for meta in (*inputs, *outputs):
        profile.require_stored(meta.dtype.name)
    if name == "Adds":
        require(set(attrs) == {"value"}, f"its one attribute is value, got {listed(attrs)}.")
        call, addend = (
            check_call(definition_of("Abs"), inputs, {})[0],
            _ADDEND.check(attrs["value"]),
        )
        require_representable("value", addend, call.dtype)
        op, checked = "add_scalar", {"value": addend}
    else:
        definition = definition_of(name)
        names, given = definition.input_names, [inputs] if name == "ConcatD" else inputs
        require(len(given) == len(names), f"its inputs are {listed(names)}, got {len(inputs)}.")
        call = check_call(definition, given, attrs)[0]
        op, checked = call.op.name, call.attrs
    if (taken := profile.restricted.get(op)) is not None:
        require(
            call.dtype.name in taken,
            f"it takes only {listed(taken)} in the {profile.name} profile, got {call.dtype}.",
        )
    expected = [meta for meta in call.outputs if meta is not None]
    require(
        list(outputs) == expected, f"the outputs must be {listed(expected)}, got {listed(outputs)}."
    )
    if outputs[0].size == 0 and op not in ("gather", "scatter_add"):  # which check their indices
        return lambda *_: None
    op = f"table_{op}" if op in profile.table_ops else op
    return device.engine.prepare(op, inputs, outputs, checked)
