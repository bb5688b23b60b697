"""Torch's own modules, each against itself, and functions whose references are spelled in ways
that must not change a verdict. All are presumed sound."""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from .entry import Draw, Entry, Function, Subject, family
from .planted_torch import leaf

Input = tuple[int, ...] | Callable[[Draw], Tensor]
"""The shape of a float32 tensor that requires grad, or what makes any other."""
_ROWS, _SEQUENCE, _IMAGE = (5, 24), (3, 7, 16), (2, 6, 9, 11)


def _labels(count: int, classes: int) -> Input:
    return lambda draw: torch.from_numpy(draw.integers(count, high=classes))


def _probabilities(draw: Draw) -> Tensor:
    return torch.from_numpy(draw.uniform(*_ROWS))


_ACTIVATIONS = (
    *(nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus),
    *(nn.Sigmoid, nn.LogSigmoid, nn.Tanh, nn.Hardswish, nn.GLU),
)
_MODULES: dict[str, tuple[Callable[[], nn.Module], *tuple[Input, ...]]] = {
    **{kind.__name__: (kind, _ROWS) for kind in _ACTIVATIONS},
    "GELU-tanh": (partial(nn.GELU, "tanh"), _ROWS),
    "Softmax": (partial(nn.Softmax, -1), _ROWS),
    "LogSoftmax": (partial(nn.LogSoftmax, -1), _ROWS),
    "LayerNorm": (partial(nn.LayerNorm, 24), _ROWS),
    "RMSNorm": (partial(nn.RMSNorm, 24, 1e-6), _ROWS),  # its default eps depends on the dtype
    "GroupNorm": (partial(nn.GroupNorm, 3, 6), _IMAGE),
    "InstanceNorm2d": (partial(nn.InstanceNorm2d, 6, affine=True), _IMAGE),
    "BatchNorm2d-eval": (partial(nn.BatchNorm2d, 6), _IMAGE),
    "BatchNorm2d-batch": (partial(nn.BatchNorm2d, 6, track_running_stats=False), _IMAGE),
    "Linear": (partial(nn.Linear, 24, 10), _ROWS),
    "Bilinear": (partial(nn.Bilinear, 8, 6, 4), (5, 8), (5, 6)),
    "Conv1d": (partial(nn.Conv1d, 7, 4, 5, padding=2), _SEQUENCE),
    "Conv2d": (partial(nn.Conv2d, 6, 4, 3, padding=1), _IMAGE),
    "Conv2d-depthwise": (partial(nn.Conv2d, 6, 6, 3, stride=2, groups=6), _IMAGE),
    "ConvTranspose2d": (partial(nn.ConvTranspose2d, 6, 4, 3, stride=2), _IMAGE),
    "MaxPool2d": (partial(nn.MaxPool2d, 2), _IMAGE),
    "AvgPool2d": (partial(nn.AvgPool2d, 3, 2, 1), _IMAGE),
    "AdaptiveAvgPool2d": (partial(nn.AdaptiveAvgPool2d, (4, 5)), _IMAGE),
    "Upsample-nearest": (partial(nn.Upsample, scale_factor=2), _IMAGE),
    "Upsample-bilinear": (partial(nn.Upsample, scale_factor=2, mode="bilinear"), _IMAGE),
    "Embedding": (partial(nn.Embedding, 30, 8), _labels(11, 30)),
    "MultiheadAttention": (
        partial(nn.MultiheadAttention, 16, 2, batch_first=True),
        *(_SEQUENCE, (3, 9, 16), (3, 9, 16)),
    ),
    "TransformerEncoderLayer": (
        partial(nn.TransformerEncoderLayer, 16, 2, 24, batch_first=True),
        _SEQUENCE,
    ),
    **{
        kind.__name__: (partial(kind, 16, 10, batch_first=True), _SEQUENCE)
        for kind in (nn.RNN, nn.GRU, nn.LSTM)
    },
    "CosineSimilarity": (nn.CosineSimilarity, _ROWS, _ROWS),
    "MSELoss": (nn.MSELoss, _ROWS, _ROWS),
    "SmoothL1Loss": (nn.SmoothL1Loss, _ROWS, _ROWS),
    "CrossEntropyLoss": (nn.CrossEntropyLoss, _ROWS, _labels(5, 24)),
    "BCEWithLogitsLoss": (nn.BCEWithLogitsLoss, _ROWS, _probabilities),
}


def against_itself(make: Callable[[], nn.Module], *inputs: Input) -> Subject:
    torch.manual_seed(0)
    module, draw = make().eval(), Draw()
    example = tuple(each(draw) if callable(each) else leaf(draw, *each) for each in inputs)
    return Subject(module, copy.deepcopy(module), example, {})


def _layer_norm_formula(x: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).mean(-1, keepdim=True) + 1e-5).sqrt()


_FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "gelu": (lambda x: functional.gelu(x), lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2)))),
    "silu": (lambda x: functional.silu(x), lambda x: x * x.sigmoid()),
    "log_softmax": (lambda x: x.log_softmax(-1), lambda x: x - x.logsumexp(-1, keepdim=True)),
    "layer_norm": (lambda x: functional.layer_norm(x, x.shape[-1:]), _layer_norm_formula),
}


def spellings(name: str, function: Function, formula: Function) -> list[Entry]:
    references = {
        "itself": function,
        "widened": lambda x: function(x.double()).to(x.dtype),
        "formula": formula,
    }
    return [
        entry
        for label, reference in references.items()
        for entry in family(f"{name}-{label}", function, reference, lambda d: (leaf(d, *_ROWS),))
    ]


ENTRIES = [Entry(name, partial(against_itself, *row)) for name, row in _MODULES.items()]
ENTRIES += [entry for name, pair in _FUNCTIONS.items() for entry in spellings(name, *pair)]
