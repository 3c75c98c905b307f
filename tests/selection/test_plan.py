"""Every pick is greedy under the CPU's plan and under the accelerator's, which a CPU can run too."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxlinreg as jlr
from benchmarks import workloads
from jaxlinreg._runtime.processor import Processor, tracing_for
from jaxlinreg._selection.plan import PLANS
from jaxlinreg.basis import RBF, Identity
from jaxlinreg.criteria import AOptimal, Coverage, IOptimal, Variance

from .. import reference
from ..reference import assert_greedy

MODEL = jlr.Model(Identity(), alpha=1.0, beta=100.0)


@pytest.fixture(params=Processor, ids=lambda processor: processor.name.lower(), autouse=True)
def plan(request, monkeypatch):
    # A shorter shortlist, so that pools of a test's size have rows outside it.
    smaller = dataclasses.replace(PLANS[Processor.ACCELERATOR], innermost_entries=2**18)
    monkeypatch.setitem(PLANS, Processor.ACCELERATOR, smaller)
    with tracing_for(request.param):
        yield


def after_labels(pool, count):
    return jlr.condition(MODEL, pool[:count], np.zeros(count, np.float32))


@pytest.mark.numerical
@pytest.mark.parametrize("kind", workloads.KINDS)
@pytest.mark.long
def test_benchmark_pools(kind):
    pool = workloads.make_pool(kind, 40_009)
    picks = jlr.select(after_labels(pool, 200), pool, 1000).indices
    assert workloads.greedy_shortfall(pool, picks, pool[:200]) <= 1e-3


@pytest.mark.parametrize("name", ["concrete", "airfoil", "power_plant"])
@pytest.mark.long
def test_real_tables_with_duplicates(name):
    x = np.resize(table := reference.table(name)[0].astype(np.float32), (9568, table.shape[1]))
    standard = (x - x.mean(0)) / x.std(0)
    for phi in (np.pad(x, ((0, 0), (0, 100 - x.shape[1]))), np.asarray(RBF(standard[:1000:10], 1.5)(standard))):
        picks = jlr.select(after_labels(phi, 20), phi, 300).indices
        assert workloads.greedy_shortfall(phi, picks, phi[:20]) <= 1e-3


@pytest.mark.long
def test_fingerprints_of_a_real_screen():
    with np.load(reference.shared("data/docking.npz")) as file:
        bits = np.unpackbits(file["bits"][::8], axis=1)
    picks = jlr.select(after_labels(bits, 200), bits, 100).indices
    assert workloads.greedy_shortfall(bits, picks, bits[:200]) <= 1e-3


@pytest.mark.parametrize("name", ["A", "I"])
@pytest.mark.long
def test_trace_criteria(name, rng):
    pool = workloads.make_pool("rbf2", 6007, 12) + 0.01 * rng.random((6007, 12), np.float32)
    weighting = np.eye(12) if name == "A" else pool.astype(float).T @ pool / len(pool)
    selection = jlr.select(MODEL, pool, 50, criterion=AOptimal() if name == "A" else IOptimal())
    scorer = functools.partial(reference.trace_drops, beta=100, weighting=weighting)
    assert_greedy(selection, pool, np.eye(12), 100, scorer=scorer)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.slow
def test_coverage_of_rows_that_are_far_from_the_origin(rng, offset):
    pool = rng.normal(size=(6000, 12)).astype(np.float32)
    pool[::2] += offset
    selection = jlr.select(MODEL, pool, 40, criterion=Coverage(pool[:3]))
    picks, scores = reference.lcmd(pool, pool[:3], 40)
    assert selection.indices.tolist() == picks
    np.testing.assert_allclose(selection.scores, scores, rtol=1e-4)


@pytest.mark.numerical
def test_a_weak_prior_and_little_noise(rng):
    pool = rng.normal(size=(6000, 8)).astype(np.float32)
    selection = jlr.select(jlr.Model(Identity(), alpha=1e-4, beta=1e4), pool, 40)
    assert_greedy(selection, pool, 1e-4 * np.eye(8), 1e4)


@pytest.mark.parametrize("criterion", [Variance(), IOptimal(), Coverage()], ids=repr)
@pytest.mark.long
def test_scores_that_underflow_are_an_error(rng, criterion):
    pool = (rng.normal(size=(50, 4)) * (1e-10 if isinstance(criterion, IOptimal) else 1e-22)).astype(np.float32)
    with pytest.raises(jlr.NumericalError, match="underflow float32"):
        jlr.select(MODEL, pool, 4, criterion=criterion)
    with jax.enable_x64(True):
        picks = jlr.select(MODEL, pool.astype(float), 4, criterion=criterion).indices.tolist()
    # Rows this small teach next to nothing, so the first scores decide every pick.
    rows = pool.astype(float) / np.abs(pool).max()
    scores = np.square(rows @ rows.T).sum(1) if isinstance(criterion, IOptimal) else np.square(rows).sum(1)
    assert picks == (
        reference.lcmd(rows, [], 4)[0] if isinstance(criterion, Coverage) else list(np.argsort(-scores)[:4])
    )


@pytest.mark.slow
def test_a_process_picks_greedily_over_several_blocks(rng, x64):
    x, pool = rng.random((20, 3)), rng.random((400, 3))
    belief = jlr.condition(jlr.Model(jlr.kernels.Matern(0.3, nu=np.inf), beta=100.0), x, x[:, 0])
    moments = reference.process(lambda a, b: np.exp(-cdist(a, b, "sqeuclidean") / 0.18), x, x[:, 0], 0.01, pool)
    scorers = {
        Variance: lambda _, covariance, noise: covariance.diagonal(),
        IOptimal: lambda _, covariance, noise: np.square(covariance).mean(0) / (covariance.diagonal() + noise),
    }
    for criterion, scorer in scorers.items():
        reference.assert_greedy_by_covariance(
            jlr.select(belief, pool, 300, criterion=criterion()), *moments, 0.01, scorer
        )
