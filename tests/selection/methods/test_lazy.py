"""Kernel bases take shortcuts, and quotas close rows. The picks must be those of a dense replay all the same."""

import functools

import jax
import numpy as np
import pytest

import jaxlinreg as jlr
from benchmarks import workloads
from jaxlinreg._selection.pools import pool
from jaxlinreg.basis import Concat, Constant, Identity, Matern, Rescaled
from jaxlinreg.criteria import AOptimal, Coverage, ExpectedImprovement, IOptimal, Thompson, UpperBound, Variance

from ... import reference
from ...problems import PLACES, log_improvement
from ...reference import assert_greedy

X, Y = workloads.make_inputs(20_000)
FREQUENCIES = np.random.default_rng(0).normal(size=(6, 4))
BASIS = Rescaled(Concat(Constant(), Identity(), Matern(X[:64] - 0.5, 1.0, FREQUENCIES)), 0.5, 1.0)


@functools.cache
def problem():
    """More labels than centres, so that the waves have a part in the mean."""
    phi = np.asarray(BASIS(X), float)
    mean, covariance = reference.posterior(phi[:200], Y[:200], np.eye(phi.shape[1]), 100)
    return jlr.condition(jlr.Model(BASIS, beta=100.0), X[:200], Y[:200]), phi, phi @ mean, np.linalg.inv(covariance)


@pytest.fixture(autouse=True)
def features_are_not_kept(monkeypatch):
    monkeypatch.setattr(pool, "_KEPT_ENTRIES", 2**19)


@pytest.mark.parametrize(("place", "sign"), [("memory", 1), ("disk", -1), ("jit", 1)])
@pytest.mark.long
def test_a_search_through_a_folded_root_is_greedy_over_every_row(place, sign):
    posterior, phi, mean, precision = problem()
    select = jax.jit(jlr.select, static_argnums=2) if place == "jit" else PLACES[place]
    selection = select(posterior, X, 30, criterion=UpperBound(0.5, minimize=sign < 0), mask=X[:, 0] > 0.1)
    scorer = lambda *both: sign * mean + 0.5 * np.sqrt(reference.variances(*both))  # noqa: E731
    assert_greedy(selection, phi, precision, 100, scorer=scorer, eligible=X[:, 0] > 0.1)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
@pytest.mark.numerical
@pytest.mark.slow
def test_improvement_on_a_value_that_is_out_of_reach_is_greedy():
    posterior, phi, mean, precision = problem()
    picks = np.asarray(jlr.select(posterior, X, 30, criterion=ExpectedImprovement(9.0)).indices)
    scorer = lambda *both: log_improvement(mean - 9, np.sqrt(reference.variances(*both)))  # noqa: E731
    np.testing.assert_allclose(*reference.replay(phi, picks, precision, 100, scorer), rtol=1e-3)


def test_a_bad_row_is_named_through_a_folded_root():
    with pytest.raises(ValueError, match="Row 17000 of the pool"):
        jlr.select(
            problem()[0], np.where(np.arange(20_000)[:, None] == 17_000, np.nan, X), 30, criterion=UpperBound(0.5)
        )


def trace_drops(phi, precision, beta=100):
    pulled = np.linalg.solve(precision, phi.T)
    return (pulled * (phi.T @ phi / len(phi) @ pulled)).sum(0) / (1 / beta + (pulled * phi.T).sum(0))


@pytest.mark.parametrize(("criterion", "scorer"), [(Variance(), reference.variances), (IOptimal(), trace_drops)])
@pytest.mark.long
def test_picks_through_folded_roots_are_greedy(criterion, scorer):
    posterior, phi, _, precision = problem()
    assert_greedy(jlr.select(posterior, X, 70, criterion=criterion), phi, precision, 100, scorer=scorer)


def test_both_outputs_count_by_their_shares():
    x, betas, parts = X[:8000].astype(float), (100, 4), (slice(0, 2), slice(2, 6))
    models = [
        jlr.Model(jlr.basis.Columns(Identity(), range(6)[part]), beta=beta)
        for part, beta in zip(parts, betas, strict=True)
    ]
    picks = jlr.select(jlr.Separate(tuple(models), (), 0), X[:8000], 40, criterion=IOptimal()).indices
    precisions, free = [np.eye(2), np.eye(4)], np.ones(8000, bool)
    sizes = [np.square(x[:, part]).sum(1).mean() + 1 / beta for part, beta in zip(parts, betas, strict=True)]
    for pick in np.asarray(picks):
        scores = sum(trace_drops(x[:, parts[i]], precisions[i], betas[i]) / sizes[i] for i in range(2))
        assert scores[pick] == pytest.approx(scores[free].max(), rel=1e-3)
        precisions = [precisions[i] + betas[i] * np.outer(x[pick, parts[i]], x[pick, parts[i]]) for i in range(2)]
        free[pick] = False


MODEL, POOL = jlr.Model(Identity(), beta=25.0), np.random.default_rng(0).normal(size=(6000, 8)).astype(np.float32)
# Long rows score best, so the first groups fill at once.
GROUPS = np.linalg.norm(POOL, axis=1).argsort().argsort() // 400


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("variance", "memory"),
        ("variance", "disk"),
        ("variance", "shards"),
        ("trace", "memory"),
        ("draws", "memory"),
        ("function", "memory"),
    ],
)
@pytest.mark.long
def test_quotas_are_exactly_greedy(name, place):
    key, phi = jax.random.key(0), POOL.astype(float)
    plain = lambda posterior, x: jlr.predict(posterior, x).latent_variance  # noqa: E731
    criterion = {"variance": Variance(), "trace": AOptimal(), "draws": Thompson(key), "function": plain}[name]
    picks = PLACES[place](MODEL, POOL, 24, criterion=criterion, groups=GROUPS, per_group=2).indices
    precision, free, draws = np.eye(8), np.ones(6000, bool), np.asarray(jlr.sample(key, MODEL, 24, n_inputs=8))
    for number, pick in enumerate(picks := np.asarray(picks)):
        variance = reference.variances(phi, precision)
        drops = np.square(np.linalg.solve(precision, phi.T)).sum(0) / (1 / 25 + variance)
        scores = {"trace": drops, "draws": phi @ draws[number]}.get(name, variance)
        assert free[pick] and scores[pick] == pytest.approx(scores[free].max(), rel=1e-3)
        precision += 25 * np.outer(phi[pick], phi[pick])
        free[pick] = False
        free &= (np.bincount(GROUPS[picks[: number + 1]], minlength=15) < 2)[GROUPS]


def test_a_quota_under_jit_and_one_that_cannot_be_met():
    def job(per_group):
        return jlr.select(
            MODEL, POOL[:50], 6, criterion=Coverage(), groups=jax.numpy.arange(50) % 3 - 1, per_group=per_group
        )

    batch = jax.jit(jax.vmap(job))(np.array([2, 1]))
    assert batch.ok.tolist() == [True, False] and np.bincount(batch.indices[0] % 3).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="k=6 picks, but the quota on each group allows only 3"):
        job(1)
