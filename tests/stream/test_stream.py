import io
import os
import signal
import sys
import threading

import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from benchmarks import workloads
from jaxlinreg.basis import Identity, Polynomial
from jaxlinreg.criteria import AOptimal, Coverage, DOptimal, IOptimal

from .. import reference
from ..reference import assert_greedy, close

MODEL = jlr.Model(Identity(), alpha=1.0, beta=100.0)
SMALL = {"chunk_size": 20}


@pytest.fixture
def pool(rng):
    return rng.normal(size=(300, 4)).astype(np.float32)


def on_disk(path, array):
    array.tofile(path)
    return np.memmap(path, array.dtype, "r", shape=array.shape)


@pytest.mark.slow
def test_a_half_precision_file_is_picked_greedily_in_a_few_passes(tmp_path):
    counts = []
    stored = workloads.make_pool("relu", 40_009).astype(np.float16)
    posterior = jlr.condition(MODEL, stored[:200], np.zeros(200, np.float32))
    pool = on_disk(tmp_path / "pool", stored)
    picks = jlr.stream.select(posterior, pool, 500, chunk_size=512, progress=counts.append).indices
    assert workloads.greedy_shortfall(stored, picks, stored[:200]) <= 1e-3
    assert 1 < counts[-1].passes < 12
    assert (counts[-1].rows, counts[-1].total_rows, counts[-1].picks, counts[-1].k) == (40_009, 40_009, 500, 500)
    assert (tmp_path / "pool").read_bytes() == stored.tobytes()


@pytest.mark.parametrize("replace", [False, True])
def test_mask_pending_and_replace(pool, rng, replace):
    mask = rng.random(300) < 0.7
    pool[~mask] = np.nan
    pending = pool[mask][:2]
    selection = jlr.stream.select(MODEL, pool, 200, pending=pending, mask=mask, replace=replace, **SMALL)
    precision = np.eye(4) + 100 * pending.astype(float).T @ pending
    assert_greedy(selection, pool, precision, 100, eligible=mask, replace=replace)


def test_ties_go_to_the_lowest_index():
    assert jlr.stream.select(MODEL, np.ones((300, 4), np.float32), 200, **SMALL).indices.tolist() == list(range(200))


@pytest.mark.parametrize("name", ["A", "I", "targets"])
def test_trace_criteria_equal_brute_force(x64, rng, name):
    pool = rng.normal(size=(300, 4))
    criterion = {"A": AOptimal(), "I": IOptimal(), "targets": IOptimal(pool[:9])}[name]
    weighting = {"A": np.eye(4), "I": pool.T @ pool / 300, "targets": pool[:9].T @ pool[:9] / 9}[name]

    def dense(phi, precision):
        return reference.trace_drops(phi, precision, 100, weighting)

    selection = jlr.stream.select(MODEL, pool, 7, criterion=criterion, **SMALL)
    assert_greedy(selection, pool, np.eye(4), 100, scorer=dense)
    close(jlr.stream.score(MODEL, pool, criterion=criterion, **SMALL), dense(pool, np.eye(4)))


@pytest.mark.parametrize("n_labelled", [0, 3])
def test_coverage_equals_its_definition(pool, n_labelled):
    criterion = Coverage(pool[:n_labelled])
    picks, scores = reference.lcmd(pool, pool[:n_labelled], 12)
    selection = jlr.stream.select(MODEL, pool, 12, criterion=criterion, **SMALL)
    assert selection.indices.tolist() == picks
    close(selection.scores, scores)
    close(jlr.stream.score(MODEL, pool, criterion=criterion, **SMALL)[picks[0]], scores[0])


def test_a_users_criterion(pool):
    def deviation(posterior, x):
        return jnp.sqrt(jlr.predict(posterior, x).latent_variance)

    selection = jlr.stream.select(MODEL, pool, 6, criterion=deviation, **SMALL)
    assert_greedy(selection, pool, np.eye(4), 100, scorer=lambda *both: np.sqrt(reference.variances(*both)))


@pytest.mark.parametrize("form", ["hdf5", "zarr"])
def test_sources_that_are_read_by_slices(pool, saved_as, form):
    source = saved_as(form, pool)
    expected = np.log1p(100 * reference.variances(pool, np.eye(4))) / 2
    close(jlr.stream.score(MODEL, source, criterion=DOptimal(), **SMALL), expected)
    mean, _ = reference.posterior(pool, pool, np.eye(4), 100)
    close(jlr.stream.condition(MODEL, source, source, **SMALL).mean, mean)


def test_a_file_of_bfloat16(pool, tmp_path):
    narrow = on_disk(tmp_path / "narrow", pool.astype(jnp.bfloat16))
    close(jlr.stream.score(MODEL, narrow, **SMALL), reference.variances(narrow, np.eye(4)))


def test_conditioning_on_a_flat_prior_that_no_chunk_determines(dtype, rng):
    x, y = np.repeat(np.linspace(-1, 1, 7), 19).astype(dtype), rng.normal(size=133).astype(dtype)
    weights = np.where(np.arange(133) < 40, 0, rng.integers(1, 4, 133))
    rows = np.repeat(np.arange(133), weights)
    mean, covariance = reference.posterior(np.vander(x[rows], 3, increasing=True), y[rows], np.zeros((3, 3)), 4)
    model, cuts = jlr.Model(Polynomial(2), alpha=0, beta=4), [1, 1, 50, 57]
    batches = zip(*(np.split(part, cuts) for part in (x, y, weights)), strict=True)
    for posterior in (
        jlr.stream.condition(model, x, y, sample_weight=weights, **SMALL),
        jlr.stream.condition(model, batches, **SMALL),
    ):
        close(posterior.mean, mean, slack=5)
        close(posterior.covariance, covariance, slack=5)
        assert posterior.model.basis is model.basis


def test_a_nan_is_reported_with_its_row_in_the_whole_pool(pool):
    pool[271, 2] = np.nan
    with pytest.raises(ValueError, match="Row 271 of the pool"):
        jlr.stream.select(MODEL, pool, 200, **SMALL)
    with pytest.raises(ValueError, match="Row 271 of x"):
        jlr.stream.condition(MODEL, pool, np.ones((300, 4), np.float32), **SMALL)


def test_truncated_files_and_batches_of_the_wrong_width(pool, tmp_path):
    class Short:
        shape = (400, 4)
        __getitem__ = pool.__getitem__

    with pytest.raises(ValueError, match="rows 300 to 319.*truncated"):
        jlr.stream.score(MODEL, Short(), **SMALL)
    mapped = on_disk(tmp_path / "pool", pool)
    os.truncate(tmp_path / "pool", 1000)
    with pytest.raises(OSError, match="truncated: it has 1,000 of 4,800 bytes"):
        jlr.stream.select(MODEL, mapped[10:], 3)
    with pytest.raises(ValueError, match=r"4 columns.*batch 1 \(from row 9\)"):
        jlr.stream.condition(MODEL, [(pool[:9], pool[:9, 0]), (pool[:9, :3], pool[:9, 0])])
    with pytest.raises(ValueError, match="k=5 picks, but only 2 rows"):
        jlr.stream.select(MODEL, pool, 5, mask=np.arange(300) < 2, **SMALL)
    with pytest.raises(ValueError, match="has none"):
        jlr.stream.condition(MODEL, iter([]))


def test_loading_runs_one_chunk_ahead_and_ctrl_c_stops_it(pool):
    starts, threads = [], threading.enumerate()

    class Watched:
        shape = pool.shape

        def __getitem__(self, rows):
            starts.append(rows.start)
            return pool[rows]

    def interrupt(progress):
        if progress.rows == 60:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        jlr.stream.select(MODEL, Watched(), 200, progress=interrupt, **SMALL)
    signal.signal(signal.SIGINT, previous)
    assert max(starts) == 60
    assert threading.enumerate() == threads


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_is_drawn_only_on_a_terminal(pool, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    jlr.stream.score(MODEL, pool, progress=True, **SMALL)
    assert ("100%|" in screen.getvalue()) == terminal
    assert bool(screen.getvalue()) == terminal


@pytest.mark.parametrize("direction", [1, -1], ids=["best last", "best first"])
def test_a_sorted_pool_is_picked_greedily(rng, direction):
    pool = rng.normal(size=(3000, 6)).astype(np.float32)
    pool = pool[np.linalg.norm(pool, axis=1).argsort()[::direction]]
    assert_greedy(jlr.stream.select(MODEL, pool, 60, **SMALL), pool, np.eye(6), 100)


class Counted:
    """A source that only has slices, and counts the rows read from it."""

    def __init__(self, rows):
        self.rows, self.shape, self.read = rows, rows.shape, 0

    def __getitem__(self, part):
        self.read += len(block := self.rows[slice(part.start, part.stop)])
        return block


@pytest.mark.parametrize("kind", ["one row", "twenty rows", "one-hot"])
def test_a_pool_of_copies_takes_a_few_passes(rng, kind):
    distinct = {"one row": np.ones((1, 64)), "twenty rows": rng.normal(size=(20, 64)), "one-hot": np.eye(64)}[kind]
    source = Counted(distinct[rng.integers(len(distinct), size=20_000)].astype(np.float32))
    picks = jlr.stream.select(MODEL, source, 200, chunk_size=500).indices
    assert workloads.greedy_shortfall(source.rows, picks, source.rows[:0]) <= 1e-3
    assert source.read <= 8 * 20_000


@pytest.mark.parametrize("criterion", [IOptimal(), AOptimal(), Coverage()], ids=repr)
@pytest.mark.long
def test_scores_that_can_rise_take_far_fewer_passes_than_picks(criterion):
    source = Counted(workloads.make_pool("relu", 10_000, 32))
    posterior = jlr.condition(MODEL, source.rows[:200], np.zeros(200))
    selection = jlr.stream.select(posterior, source, 200, criterion=criterion, chunk_size=500)
    np.testing.assert_allclose(
        selection.scores, jlr.select(posterior, source.rows, 200, criterion=criterion).scores, 1e-3
    )
    assert source.read <= 200 / 4 * 10_000
