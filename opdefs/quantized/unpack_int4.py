"""unpack_int4: bytes of two 4-bit codes to a byte for each code."""

from placeops.registry import (
    ANY,
    UNKNOWN,
    DTypeAttr,
    Input,
    IntAttr,
    Output,
    TensorMeta,
    Trait,
    register_op,
    require,
    require_rank,
    sizes_agree,
)

from ..casekit import empty, hard, invalid, ordinary, ragged
from ..common.quantization import BYTES, codes
from ..primitives.common import EXACT, every_code


def infer_shape(x: TensorMeta, *, dtype: str, size: int | None) -> TensorMeta:
    require_rank("x", x, at_least=1)
    if size is None:
        size = UNKNOWN if x.shape[-1] == UNKNOWN else 2 * x.shape[-1]
    else:
        require(
            sizes_agree(x.shape[-1], (size + 1) // 2),
            f"{size} codes take {(size + 1) // 2} bytes, but x has shape {x.shape}.",
        )
    return TensorMeta((*x.shape[:-1], size), dtype)


register_op(
    "unpack_int4",
    traits=Trait.PURE,
    doc="The 4-bit codes in each row of bytes. A byte's low nibble comes first.",
    inputs=[Input("x", "[..., ceil(size / 2)].")],
    attrs=[
        DTypeAttr(
            "dtype", "int8 for -8 to 7, or uint8 for 0 to 15.", choices=BYTES, default="int8"
        ),
        IntAttr("size", "The codes in a row; by default, two for a byte.", default=None, minimum=0),
    ],
    outputs=[Output("out", "[..., size].", dtype=ANY)],
    dtypes=["uint8"],
    infer_shape=infer_shape,
    cases=[
        ordinary("rows", x=codes(5, 16)),
        ragged("odd", x=codes(2, 3, 19), size=37, dtype="uint8"),
        hard("every_byte", x=every_code),
        empty("no_rows", x=codes(0, 3)),
        invalid("size", "take 4 bytes", x=codes(2, 3), size=7),
    ],
    accuracy=EXACT,
)
