from collections.abc import Callable
from typing import Any

import placeops

from ..zoo import ModelRun
from . import as_arrays as as_arrays


def prepare(run: ModelRun, threads: int) -> Callable[[], Any]:
    placeops.set_num_threads(threads)
    model, inputs = placeops.load(run.file()), run.inputs()
    return lambda: list(map(placeops.to_numpy, model.run(inputs, place=run.place).values()))
