from collections.abc import Callable
from typing import Any

import torch

from ..zoo import ModelRun, torch_module
from . import as_arrays as as_arrays


def prepare(run: ModelRun, threads: int, layout: Any = torch.preserve_format) -> Callable[[], Any]:
    torch.set_num_threads(threads)
    module, inputs = torch_module(run.model).to(memory_format=layout), run.inputs()

    @torch.inference_mode()
    def call() -> list[Any]:
        first, *others = map(torch.from_numpy, inputs.values())
        return [module(first.to(memory_format=layout), *others).contiguous().numpy()]

    return call
