"""cos_sim on more data than the workers can hold: `python -m benchmarks.dask_scaling`.

x and y are written to one file per chunk, and every contender reads them with `numpy.load`.
Larger sizes read the same files again, in tasks of their own. It needs Linux.
"""

import argparse
import contextlib
import logging
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

from placeops.interop.dask import run_op

from .tables import duration, print_header, print_row

WORKERS = 2
CHUNK = (16384, 1024)
CHUNK_BYTES = math.prod(CHUNK) * 4
MIB = 2**20
SCALES = (1, 3, 10)

Formula = Callable[[Any, Any], Any]


def ours(x: Any, y: Any) -> Any:
    return run_op("cos_sim", x, y)[:, 0]


def plain_formula(x: Any, y: Any) -> Any:
    return (x * y).sum(1) / da.sqrt((x * x).sum(1) * (y * y).sum(1))


def einsum_formula(x: Any, y: Any) -> Any:
    xy, xx, yy = (da.einsum("ij,ij->i", *pair) for pair in [(x, y), (x, x), (y, y)])
    return xy / da.sqrt(xx * yy)


def only_reading(x: Any, y: Any) -> Any:
    return da.map_blocks(lambda x, y: x[:, :1] + y[:, :1], x, y, chunks=(CHUNK[0], 1))


PEERS = {"dask.array, products and sums": plain_formula, "dask.array, einsum": einsum_formula}


class Files(NamedTuple):
    folder: Path
    pairs: int

    def write(self) -> None:
        rng = np.random.default_rng(0)
        for name in "xy":
            for number in range(self.pairs):
                np.save(self.folder / f"{name}{number}.npy", rng.random(CHUNK, np.float32) - 0.5)
        # Or the first contender alone would pay for the write-back and for the page cache settling.
        os.sync()
        for path in 2 * sorted(self.folder.glob("*.npy")):
            np.load(path)

    def arrays(self, chunks: int) -> list[Any]:
        folder, pairs = self

        def load(stem: str, block_id: tuple[int, int]) -> Any:
            return np.load(folder / f"{stem}{block_id[0] % pairs}.npy")

        layout = ((CHUNK[0],) * chunks, CHUNK[1:])
        meta = np.empty((0, 0), np.float32)
        return [da.map_blocks(load, stem, chunks=layout, meta=meta) for stem in "xy"]


class Measured(NamedTuple):
    seconds: float
    spilled: float
    peak: int
    result: Any


@contextlib.contextmanager
def new_cluster(folder: Path, memory_limit: int) -> Iterator[Any]:
    """Each contender gets its own, so that none inherits another's peak or garbage."""
    with (
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            local_directory=str(folder),
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def measure(client: Any, formula: Formula, files: Files, scale: int, rounds: int) -> Measured:
    """The best round, from building the graph to holding the result. Spills are of all rounds."""

    def usage(dask_worker: Any) -> tuple[int, float, int]:
        peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        spilled = dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0)
        return os.getpid(), spilled, int(peak) * 1024

    formula(*files.arrays(2 * WORKERS)).compute()  # imports and compiles on the workers
    workers, spilled_before, _ = zip(*client.run(usage).values(), strict=True)
    best = math.inf
    for _ in range(rounds):
        start = time.perf_counter()
        result = formula(*files.arrays(files.pairs * scale)).compute()
        best = min(best, time.perf_counter() - start)
        while client.who_has():  # or the next round could find its results still in memory
            time.sleep(0.01)
    survivors, spilled, peaks = zip(*client.run(usage).values(), strict=True)
    if set(survivors) != set(workers):
        raise SystemExit(f"A worker was restarted during {formula.__name__}; raise --memory.")
    return Measured(best, sum(spilled) - sum(spilled_before), max(peaks), result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=int, default=768, help="each worker's limit in MiB")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--folder", help="where to write eight times --memory; default: temporary")
    options = parser.parse_args()
    limit = options.memory * MIB

    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        files = Files(Path(folder), math.ceil(4 * WORKERS * limit / (2 * CHUNK_BYTES)))
        files.write()
        print(
            f"{WORKERS} workers of one thread and {options.memory} MiB; "
            f"float32 chunks of {CHUNK_BYTES // MIB} MiB, read from files."
        )
        print_header("contender", "data", "time", "time per byte", "spilled", "peak worker memory")
        base = None
        contenders = {"placeops": ours, **PEERS, "only reading the files": only_reading}
        for name, formula in contenders.items():
            with new_cluster(files.folder, limit) as client:
                for scale in SCALES if formula is ours else SCALES[:1]:
                    run = measure(client, formula, files, scale, options.rounds)
                    base = base or run
                    if formula is not only_reading:
                        np.testing.assert_allclose(run.result, np.tile(base.result, scale), 0, 1e-6)
                    size = 2 * files.pairs * scale * CHUNK_BYTES
                    print_row(
                        name,
                        f"{size / 2**30:.0f} GiB",
                        duration(run.seconds),
                        f"{run.seconds / scale / base.seconds:.2f}",
                        f"{run.spilled / MIB:.0f} MiB",
                        f"{run.peak / MIB:.0f} MiB",
                    )


if __name__ == "__main__":
    main()
