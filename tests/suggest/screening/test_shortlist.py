"""Large pools, large batches and many labels."""

import jax
import numpy as np
import pytest

import jaxlinreg as jlr
from benchmarks import campaigns, sweeps, workloads

from ... import reference
from ...problems import POOL, bowl, suggested

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.long
def test_a_large_pool_is_sampled_or_shortlisted_within_its_limits(rng):
    pool = rng.random((8000, 2), np.float32)
    groups, mask = np.minimum(np.arange(8000) // 10, 5), pool[:, 0] < 0.8
    for aim in ("learn", 2.5):
        new = suggested(6, pool=pool, aim=aim, mask=mask, groups=groups, per_group=1)
        assert sorted(groups[new.indices]) == list(range(6)) and mask[new.indices].all()
        assert (new.x == pool[new.indices]).all()
    assert np.abs(bowl(suggested(pool=pool, mask=None, aim=2.5).x) - 2.5).max() < 0.05


@pytest.mark.long
def test_a_real_protein_campaign_finds_far_more_than_random_picks_would():
    table = campaigns.load("gb1", reference.shared("data"))
    part = campaigns.Table(table.x[:25_000], table.y[:25_000], table.categorical)
    labels = campaigns.replay(part, campaigns.Suggested, 0, 96, 96, 2)
    assert (labels >= np.sort(part.y)[-100]).sum() > 8  # as many random variants hold 1 of the best hundred


def test_a_large_batch_of_categories_does_not_take_rare_good_runs_for_noise(rng):
    pool = np.indices((8,) * 4).reshape(4, -1).T
    x = pool[rng.permutation(len(pool))[:100]]
    y = 0.01 * rng.normal(size=100)
    y[:2] = 1
    new = jlr.suggest(x, y, pool, 40, aim="maximize", categorical=range(4))
    np.testing.assert_allclose(jlr.predict(new.belief, x[:2]).mean, 1, atol=0.05)
    assert (new.x[:, None] == x[:2]).any(1).mean() > 0.6  # random rows would take 0.23 of their levels from those runs


@pytest.mark.long
def test_a_shortlist_holds_the_best_rows_of_a_large_pool_wherever_it_is(rng):
    pool = rng.random((60_000, 2), np.float32)
    new = suggested(40, pool=pool, mask=None, aim="maximize")
    assert np.median(bowl(new.x)) > np.quantile(bowl(pool), 0.99) and "most promising" in str(new.strategy)
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    sharded = jax.device_put(pool, jax.NamedSharding(mesh, jax.P("rows")))
    again = suggested(40, pool=sharded, mask=None, aim="maximize")
    assert isinstance(again.x, jax.Array) and again.indices.tolist() == new.indices.tolist()


def test_a_sample_is_fair_to_a_pool_that_was_drawn_with_the_same_seed():
    pool = np.random.default_rng(0).random(8000)
    assert np.histogram(jlr.suggest([], [], pool, 20).x, 4, (0, 1))[0].min() >= 4


@pytest.mark.long
def test_a_batch_of_several_rounds_stays_spread_where_little_but_rounding_is_left(rng):
    pool = rng.random((3000, 2), np.float32)
    new = suggested(1100, pool=pool, mask=None)
    assert len(set(new.indices)) == 1100 and np.histogram2d(*new.x[1024:].T, 2)[0].min() > 5


@pytest.mark.slow
def test_past_the_limit_of_a_process_the_nearest_labels_stand_for_them_all(monkeypatch, rng):
    y = (bowl(POOL) + 0.1 * rng.normal(size=1000)).astype(np.float32)
    exact = jlr.suggest(POOL[:250], y[:250], POOL[250:], 20, aim="maximize")
    for limit, shared in ((249, 15), (64, 5)):
        monkeypatch.setattr("jaxlinreg._suggest.decisions.SUGGEST_FACTORED_ROWS", limit)
        new = jlr.suggest(POOL[:250], y[:250], POOL[250:], 20, aim="maximize")
        assert len({*new.indices} & {*exact.indices}) >= shared
        assert (new.low < bowl(new.x)).all() and (bowl(new.x) < new.high).all()


@pytest.mark.long
def test_a_late_batch_takes_the_good_rows_that_are_left_where_the_labels_crowd_at_the_top():
    x, value, y = workloads.make_problem(2, 100_000)
    order = np.argsort(-value)
    done = np.union1d(np.arange(200), order[:1000:2])
    new = jlr.suggest(x[done], y[done], x, 256, aim="maximize", mask=sweeps.not_in(done, len(x)))
    assert np.isin(new.indices, order[:2000]).mean() > 0.7


@pytest.mark.long
@pytest.mark.parametrize("aim", ["maximize", "learn"])
def test_a_campaign_with_little_noise_compiles_once_and_reports_exactly(rng, compilations, aim):
    pool = rng.random((40_000, 2), np.float32)
    y = (bowl(pool) + 1e-3 * rng.normal(size=len(pool))).astype(np.float32)
    rows = np.arange(100)
    for number in range(3):
        compilations.clear()
        new = jlr.suggest(pool[rows], y[rows], pool, 300, aim=aim, mask=sweeps.not_in(rows, len(pool)))
        assert bool(compilations) == (number == 0)
        rows = np.append(rows, new.indices)
    # The floor under the noise of the picks' model is over ten times the real deviation.
    assert np.abs(new.prediction - bowl(new.x)).max() < 3e-3 and np.median(new.high - new.low) < 6e-3
