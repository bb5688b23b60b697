"""Quantized operators, with those of onnxruntime's own that its quantizers write."""

from typing import Any, Literal

from placeops.program import Tensor
from placeops.registry import FLOAT_DTYPES, STORAGE_DTYPES

from ..lowering import indexing, quantization
from ..lowering.common import axis_of, op
from ..lowering.table import Call, Flag
from .entries import ELEMENT_TYPES, ENTRIES, entry
from .windows import WINDOW_ATTRS, windows_of

INT4_TYPES = {21: "uint4", 22: "int4"}
"""By their numbers in TensorProto."""
INT4_TENSOR = "Int4Initializer"
"""The kind of the node that the reader makes for one."""
_CODE_TYPES = {k: x for k, x in ELEMENT_TYPES.items() if x in STORAGE_DTYPES} | INT4_TYPES
_FLOAT_TYPES = {k: x for k, x in ELEMENT_TYPES.items() if x in FLOAT_DTYPES}

entry(INT4_TENSOR)(quantization.int4_tensor)
entry("DynamicQuantizeLinear")(quantization.dynamic_quantize)
entry("MatMulInteger")(quantization.matmul_integer)
entry("QLinearMatMul")(quantization.quantized_matmul)


@entry(
    "QuantizeLinear com.microsoft.QuantizeLinear",
    output_dtype=[0, *_CODE_TYPES],
    precision=[0, 1],
    saturate=[1],
)
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    implied = "uint8" if zero_point is None else quantization.code_type(zero_point)
    dtype = _CODE_TYPES.get(output_dtype, implied)
    return quantization.quantize(x, scale, zero_point, dtype, axis, block_size)


@entry("DequantizeLinear com.microsoft.DequantizeLinear", output_dtype=[0, *_FLOAT_TYPES])
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = _FLOAT_TYPES.get(output_dtype, scale.dtype)
    scale = scale if scale.dtype == dtype else scale.astype("float32")
    return quantization.dequantize(x, scale, zero_point, axis, block_size).astype(dtype)


@entry("ConvInteger", **WINDOW_ATTRS)
def _conv_integer(
    x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, *, group: int = 1, **attrs: Any
) -> Tensor:
    windows = windows_of(x.shape[2:], w, **attrs)
    return quantization.conv_integer(x, w, (x_zero, w_zero), windows, group)


@entry("QLinearConv", **WINDOW_ATTRS)
def _quantized_conv(*inputs: Tensor, group: int = 1, **attrs: Any) -> Tensor:
    windows = windows_of(inputs[0].shape[2:], inputs[3], **attrs)
    return quantization.quantized_conv(*inputs, windows=windows, groups=group)


# What onnxruntime's QOperator form has for float operators: each operand is a triple of codes,
# scale and zero point, and the result's scale and zero point come last.


def _between_quantizers(kind: str, operands: int = 1) -> None:
    def convert(*inputs: Any, call: Call, **attrs: Any) -> Tensor:
        inputs += (None,) * (3 * operands + 2 - len(inputs))
        reals = [quantization.dequantize(*inputs[3 * k : 3 * k + 3]) for k in range(operands)]
        real = ENTRIES[kind](call, reals)
        return quantization.quantize(real, inputs[-2], inputs[-1], inputs[0].dtype.name)

    entry(f"com.microsoft.QLinear{kind}", alpha=None, channels_last=[0])(convert)


_between_quantizers("Add", 2)
_between_quantizers("Mul", 2)
_between_quantizers("Sigmoid")
_between_quantizers("LeakyRelu")
_between_quantizers("GlobalAveragePool")


@entry("com.microsoft.QLinearConcat")
def _quantized_concat(scale: Tensor, zero_point: Tensor, *inputs: Any, axis: int) -> Tensor:
    reals = [quantization.dequantize(*inputs[k : k + 3]) for k in range(0, len(inputs), 3)]
    return quantization.quantize(
        op("concat", reals, axis=axis), scale, zero_point, zero_point.dtype.name
    )


@entry("com.microsoft.QGemm")
def _quantized_gemm(*inputs: Any, alpha: float = 1, transa: Flag = 0, transb: Flag = 0) -> Tensor:
    inputs += (None,) * (9 - len(inputs))
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero_point = inputs
    sums = quantization.matmul_integer(a.T if transa else a, b.T if transb else b, a_zero, b_zero)
    real = quantization.dequantize(
        sums if bias is None else sums + bias, a_scale * b_scale * alpha, None, 1
    )
    return (
        real
        if scale is None
        else quantization.quantize(real, scale, zero_point, zero_point.dtype.name)
    )


# accuracy_level lets a runtime round the input, and does not oblige it to.
@entry("com.microsoft.MatMulNBits", accuracy_level=None, weight_prepacked=[0])
def _matmul_nbits(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    g_idx: None = None,
    bias: Tensor | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: Literal[4, 8] = 4,
) -> Tensor:
    return quantization.packed_linear(x, weight, scale, zero_point, bias, (n, k), bits, block_size)


@entry("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    bits: Literal[4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """The passes move the gather in front of the dequantization."""
    if quantization.code_type(table) == "uint8":
        zero_point = quantization.unsigned_zero_point(zero_point, scale, bits)
        table = op("unpack_int4", table, dtype="uint8") if bits == 4 else table
    real = quantization.dequantize(table, scale, zero_point, quantize_axis, block_size)
    return indexing.gather(real, indices, axis_of(gather_axis, table.ndim))
