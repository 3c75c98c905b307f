"""Active learning on a pool that two processes share. Each holds half of the rows, and never sees the other half.

Run it with no arguments: it starts both processes on 127.0.0.1. docs/scale.md says what changes on a cluster.
"""

import argparse
import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxlinreg as jlr

PROCESSES = 2
ROWS_EACH = 50_000
LABELLED_EACH = 100
INPUTS = 32
PICKS = 200


def measure(x: np.ndarray) -> np.ndarray:
    """Stands for the experiment."""
    return np.sin(x).sum(1)


def own_rows(process: int) -> np.ndarray:
    """Stands for reading this process's part of a file."""
    return np.random.default_rng(process).standard_normal((ROWS_EACH, INPUTS), dtype=np.float32)


def work(options: argparse.Namespace) -> None:
    jax.config.update("jax_platforms", "cpu")
    address = f"127.0.0.1:{options.port}"
    jax.distributed.initialize(
        address,
        PROCESSES,
        options.process,
        coordinator_bind_address=address,  # or it would listen on every interface
        initialization_timeout=60,
        heartbeat_timeout_seconds=options.timeout,
        shutdown_timeout_seconds=options.timeout,
    )
    by_rows = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))

    def joined(local: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(by_rows, local)

    rows = own_rows(options.process)
    first = options.process * ROWS_EACH
    pool = joined(rows)
    model = jlr.Model(jlr.basis.Identity(), beta=100.0)
    labelled = np.arange(ROWS_EACH) < LABELLED_EACH
    for number in range(1, options.rounds + 1):
        # A weight of zero leaves a row out, so the labels stay with the process that holds their rows.
        y = np.where(labelled, measure(rows), np.nan)
        posterior = jlr.condition(model, pool, joined(y), sample_weight=joined(labelled))
        selection = jlr.select(posterior, pool, PICKS, mask=joined(~labelled))
        picks = np.asarray(selection.indices)  # the same in every process
        labelled |= np.isin(first + np.arange(ROWS_EACH), picks)
        if options.process == 0:
            print(f"Round {number}: picked rows {picks[:6]} and {PICKS - 6} more of {len(pool):,}", flush=True)
            if options.save and number == 1:
                np.savez(options.save, picks=picks, mean=posterior.mean, factor=posterior.factor)

    # suggest takes the same pool. Its labelled rows must be the same in every process.
    x = np.random.default_rng(PROCESSES).standard_normal((100, INPUTS), dtype=np.float32)
    new = jlr.suggest(x, measure(x), pool, 10, aim="maximize")
    if options.process == 0:
        print(f"The most promising rows: {new.indices.tolist()}")


def launch() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, __file__, *sys.argv[1:], "--port", str(port), "--process"]
    workers = [subprocess.Popen([*command, str(process)]) for process in range(PROCESSES)]
    try:
        return int(any([worker.wait() for worker in workers]))  # noqa: C419  wait for all of them
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--timeout", type=int, default=20, help="seconds of silence before a process counts as dead")
    parser.add_argument("--save", metavar="FILE", help="write the first round's picks and posterior to an .npz")
    parser.add_argument("--process", type=int, help="be this process, and start no others")
    parser.add_argument("--port", type=int, help="the coordinator's port, with --process")
    options = parser.parse_args()
    sys.exit(launch() if options.process is None else work(options))
