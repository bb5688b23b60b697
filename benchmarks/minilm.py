"""Times the MiniLM example against onnxruntime: python -m benchmarks.minilm [PLACE ...]"""

import concurrent.futures
import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime

import placeops
from examples.minilm import MODEL, SENTENCES, Encoder, model_file

from .tables import duration, print_header, print_row

BATCHES = {"short": SENTENCES, "long": [" ".join(SENTENCES[k % 6 :] * 2) for k in range(32)]}
_SECONDS = 4


def onnx_encoder() -> Callable[[dict[str, Any]], Any]:
    """The token states of the same model, from onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = placeops.get_num_threads()
    path = model_file(MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda tokens: session.run(None, tokens)[0]


def measure(place: str | None, tokens: dict[str, Any]) -> tuple[float, Any]:
    """The best time and the token states, from onnxruntime if there is no place."""
    encode = onnx_encoder() if place is None else Encoder(place).token_states
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < _SECONDS:
        start = time.perf_counter()
        states = placeops.to_numpy(encode(tokens))
        times.append(time.perf_counter() - start)
    return min(times), states


def main() -> None:
    print_header("tokens", "place", "placeops", "onnxruntime", "largest difference")
    # A fresh process for each, since an idle thread pool spins.
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for tokens in map(Encoder("cpu").tokenize, BATCHES.values()):
            theirs, expected = pool.submit(measure, None, tokens).result()
            for place in sys.argv[1:] or ["cpu", "npu"]:
                ours, states = pool.submit(measure, place, tokens).result()
                shape, error = tokens["input_ids"].shape, np.abs(states - expected).max()
                print_row(
                    f"{shape[0]}x{shape[1]}", place, *map(duration, (ours, theirs)), f"{error:.1e}"
                )


if __name__ == "__main__":
    main()
