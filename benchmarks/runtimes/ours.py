from collections.abc import Callable
from typing import Any

import placeops

from ..zoo import ModelRun
from . import as_arrays as as_arrays


def prepare(run: ModelRun, threads: int) -> Callable[[], Any]:
    placeops.set_num_threads(threads)
    model, inputs = placeops.load(run.file()), run.inputs()
    return lambda: list(map(placeops.to_numpy, model.run(inputs, place=run.place).values()))


def load(run: ModelRun, threads: int) -> Callable[[Any], list[Any]]:
    placeops.set_num_threads(threads)
    model = placeops.load(run.file())

    def call(inputs: Any) -> list[Any]:
        first, *cache = model.run(inputs, place=run.place).values()
        return [placeops.to_numpy(first), *cache]

    return call
