"""Attention. torch has an operator for each of its own kernels, and all of them are our one op."""

import functools
from typing import Any, Literal

from placeops.program import Tensor

from ..lowering import formulas
from ..lowering.common import op
from ..lowering.gradients import gradients
from ..lowering.table import Call
from .entries import Unread, entry, supported

Maybe = Tensor | None
NoDropout = Literal[0]
"""With dropout, torch is made to trace the plain formula."""
_UNREAD: dict[str, Any] = dict.fromkeys(["compute_log_sumexp", "max_q", "max_k", "grad_input_mask"])


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Maybe, **attrs: Any) -> Tensor:
    """torch's tensors are [batch, heads, length, dim], and ours have the length first."""
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    if mask is not None and mask.dtype not in (bool, q.dtype):
        q, k, v, mask = map(formulas.widened, (q, k, v, mask))
    return op("scaled_dot_product_attention", q, k, v, mask, **attrs).transpose(0, 2, 1, 3)


@entry(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
    **_UNREAD,
)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dropout_p: NoDropout,
    is_causal: bool,
    scale: float | None,
    attn_mask: Maybe = None,
    attn_bias: Maybe = None,
    call: Call,
) -> Tensor:
    supported(not any(call.node.outputs[1:]), "its outputs after the first")
    mask = attn_bias if attn_mask is None else attn_mask
    return _attend(q, k, v, mask, is_causal=is_causal, scale=scale)


@entry(
    "_scaled_dot_product_flash_attention_for_cpu_backward "
    "_scaled_dot_product_flash_attention_backward "
    "_scaled_dot_product_efficient_attention_backward "
    "_scaled_dot_product_cudnn_attention_backward",
    **_UNREAD,
)
def _attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dropout_p: NoDropout,
    is_causal: bool,
    scale: float | None,
    attn_mask: Maybe = None,
    attn_bias: Maybe = None,
    out: Unread = None,
    logsumexp: Unread = None,
    cum_seq_q: Unread = None,
    cum_seq_k: Unread = None,
    philox_seed: Unread = None,
    philox_offset: Unread = None,
    call: Call,
) -> Any:
    forward = functools.partial(_attend, is_causal=is_causal, scale=scale)
    mask = attn_bias if attn_mask is None else attn_mask
    if call.has_output(3):
        return gradients(forward, [q, k, v, mask], grad)
    return gradients(forward, [q, k, v], grad, [mask])
