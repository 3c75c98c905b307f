"""Scale: k = 1,000 from relu pools of 256 features, on disk and across devices."""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxlinreg as jlr
from jaxlinreg.criteria import AOptimal, Coverage, IOptimal

from . import workloads
from .measure import Row, Run, Unavailable, first_call, in_new_process, memory_watched, speed_up
from .selection import K, posterior_for, selecting

PIECE = 100_000


def relu_pieces(n):
    """The rows of make_pool("relu", n), which would need 30 GB to make ten million at once."""
    rng = np.random.default_rng(0)
    shapes = (n, 16), (16, 256), 256, (256, 256)
    inputs, first, bias, second = (rng.standard_normal(shape, dtype=np.float32) for shape in shapes)
    for start in range(0, n, PIECE):
        hidden = (inputs[start : start + PIECE] @ first / 4 + 0.3 * bias).clip(0)
        yield start, (hidden @ second * (2**0.5 / 256)).clip(0)


def write_pool(path, n):
    np.testing.assert_allclose(next(relu_pieces(100))[1], workloads.make_pool("relu", 100), atol=1e-6)
    pool = np.lib.format.open_memmap(path, "w+", np.float16, (n, 256))
    for start, piece in relu_pieces(n):
        pool[start : start + PIECE] = piece
    pool.flush()


def streamed(path):
    """Run in a new process, so that its peak of anonymous memory is its own."""
    pool = np.load(path, mmap_mode="r")
    counts = []
    with memory_watched() as sizes:
        posterior = posterior_for(pool)
        run = first_call(lambda: jlr.stream.select(posterior, pool, K, progress=counts.append))
    return Run(run.seconds, run.compile_seconds, max(sizes) / 1e9, counts[-1].passes)


def passes_from_disk(n):
    """With chunks of 2,048 rows, so that the shortlist holds a sixth of the pool."""
    for kind in workloads.KINDS:
        pool = workloads.make_pool(kind, n)
        for criterion in (IOptimal(), AOptimal(), Coverage(pool[: workloads.LABELLED])):
            counts = []
            jlr.stream.select(
                posterior_for(pool), pool, K, criterion=criterion, chunk_size=2048, progress=counts.append
            )
            name = f"{type(criterion).__name__} on 100,000 {kind} rows"
            yield Row(name, None, "", counts[-1].passes, "{} passes", at_most=K / 4)


def by_rows(pool):
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    return jax.device_put(pool[: len(pool) - len(pool) % mesh.size], NamedSharding(mesh, PartitionSpec("rows")))


def rows(shrink):
    n = 10_000_000 // shrink
    pool = workloads.make_pool("relu", 1_000_000 // shrink)
    whole = selecting(pool)
    if (count := jax.device_count()) > 1:
        split = selecting(by_rows(pool), posterior_for(pool))
        yield speed_up(f"1,000,000 rows on {count} devices", split, "one device", whole.seconds)
    with tempfile.TemporaryDirectory() as folder:
        if shutil.disk_usage(folder).free < 1.1 * n * 512:
            raise Unavailable(f"it needs {n * 512 / 1e9:.1f} GB in the temporary folder")
        write_pool(path := Path(folder) / "pool.npy", n)
        ours = in_new_process(streamed, path)
    name = "10,000,000 rows in a float16 file"
    against = f"1,000,000 in memory {whole.seconds:.3g} s"
    yield Row(name, ours, against, ours.seconds / whole.seconds, "{:.1f} times as long", at_most=15)
    yield Row("its peak of anonymous memory", None, "", ours.scratch_gb, "{:.2f} GB", at_most=0.9)
    yield Row("its passes over the file", None, "", ours.result, "{}")
    yield from passes_from_disk(100_000 // shrink)
