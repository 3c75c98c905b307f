"""The criteria that suggest chooses, and those that it is given."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxlinreg as jlr
from jaxlinreg import criteria

POOL = np.random.default_rng(0).random((1000, 2))


def wavy(x):
    return np.sin(5 * x[:, 0]) * np.cos(4 * x[:, 1]) + 0.1 * np.sin(1e4 * x.sum(1))


@pytest.mark.slow
def test_a_class_as_the_aim_finds_its_rows():
    kinds = np.select([POOL.sum(1) > 1.5, POOL[:, 0] < 0.3], ["hit", "dud"], "plain")
    for y, aim in ((kinds, "hit"), (kinds == "hit", True), (pd.Categorical(1 * (kinds == "hit")), 1)):
        assert (kinds[jlr.suggest(POOL[:60], y[:60], POOL, 20, aim=aim).indices] == "hit").mean() > 0.9
    assert len(jlr.suggest(POOL[:60], np.zeros(60, bool), POOL, 5, aim=True).indices) == 5
    with pytest.raises(ValueError, match="No label has the class 'hits'"):
        jlr.suggest(POOL[:60], kinds[:60], POOL, 1, aim="hits")


@pytest.mark.slow
def test_a_row_can_have_several_labels(tmp_path):
    tags = pd.DataFrame({"right": POOL[:, 0] > 0.5, "top": POOL[:, 1] > 0.7})
    jlr.save(tmp_path / "tags", jlr.fit(POOL[:60], tags[:60], classes=True))
    belief = jlr.condition(jlr.load(tmp_path / "tags"), POOL[60:100], tags[60:100][["top", "right"]])
    found = jlr.classify(belief, POOL)
    assert found.classes.tolist() == ["right", "top"] and (accuracy := (found.label == tags).to_numpy().mean()) > 0.95
    assert abs(np.maximum(found.probabilities, 1 - found.probabilities).mean() - accuracy) < 0.05
    new = jlr.suggest(POOL[:60], tags[:60], POOL, 10, aim="classify")
    assert new.prediction.shape == (10, 2) and np.median(np.abs(new.x - [0.5, 0.7]).min(1)) < 0.06
    assert tags.top[jlr.suggest(POOL[:60], tags[:60], POOL, 10, aim="top").indices].all()
    tags.loc[5, "top"] ^= True
    assert 5 in jlr.diagnostics.suspect_labels(belief, POOL[:60], tags[:60])[:3]
    with pytest.raises(jlr.diagnostics.RowError, match="neither true nor false"):
        jlr.fit(POOL[:60], POOL[:60], classes=True)


@pytest.mark.slow
def test_a_column_of_embeddings_does_not_drown_the_ordinary_ones(rng):
    hidden = rng.normal(size=(400, 3))
    vectors = hidden @ rng.normal(size=(3, 200)) + 0.1 * rng.normal(size=(400, 200))
    frame = pd.DataFrame({"text": list(vectors), "price": rng.random(400), "shop": rng.choice(["a", "b"], 400)})
    y = hidden[:, 0] + np.sin(8 * frame.price.to_numpy()) + (frame.shop == "a").to_numpy() + 0.05 * rng.normal(size=400)
    belief = jlr.fit(frame[:100], y[:100])
    means = jlr.predict_mean(belief, frame[100:])
    assert np.std(means - y[100:]) < 0.2
    for table in (pa.Table.from_pandas(frame[100:]), {**frame[100:], "text": vectors[100:]}):
        np.testing.assert_allclose(jlr.predict_mean(belief, table), means, atol=1e-5)
    assert len(jlr.suggest(frame[:100], y[:100], frame, 2, aim="maximize").x.text.iloc[0]) == 200
    frame.at[7, "text"] = None
    with pytest.raises(jlr.diagnostics.RowError, match="Row 7 of x has no vector of 200"):
        jlr.fit(frame, y)


@pytest.mark.parametrize("kind", ["small", "large", "space"])
@pytest.mark.slow
def test_picks_go_where_the_targets_are(kind, rng):
    pools = {"small": POOL, "large": rng.random((20_000, 2)), "space": jlr.Space(dict.fromkeys("uv", jlr.Range(0, 1)))}
    new = jlr.suggest(POOL[:60], wavy(POOL[:60]), pools[kind], 8, targets=0.2 * rng.random((100, 2)))
    assert pd.DataFrame(new.x).to_numpy().max() < 0.35 and "targets" in str(new.strategy)
    with pytest.raises(ValueError, match="targets= says where to learn"):
        jlr.suggest(POOL[:60], wavy(POOL[:60]), POOL, 1, aim="maximize", targets=POOL)


class Straddle(criteria.Criterion):
    scores_can_rise = False

    def __init__(self, threshold):
        self.threshold = threshold

    def score(self, rows):
        return 1.96 * rows.variance**0.5 - abs(rows.mean - self.threshold)


Y = wavy(POOL)
TWO = {"a": Y, "b": POOL[:, 0] + 0.1 * Y}
JOBS = {
    "learn": (Y, {}),
    "minimize": (Y, {"aim": "minimize"}),
    "hit": (Y, {"aim": 0.3}),
    "classify": (Y > 0.3, {"aim": "classify"}),
    "failures": (np.where(POOL[:, 0] > 0.8, np.nan, Y), {"aim": "maximize"}),
    "front": (TWO, {"aim": "maximize"}),
    "limit": (TWO, {"aim": "maximize", "require": {"b": (0.4, None)}}),
    "own": (Y, {"aim": Straddle(0.3), "model": jlr.Model(jlr.kernels.Matern(0.3, nu=1.5))}),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_on_a_small_pool_suggest_is_select_on_its_belief_and_criterion(job):
    y, options = JOBS[job]
    new = jlr.suggest(POOL[:60], pd.DataFrame(y)[:60] if y is TWO else y[:60], POOL[60:], 6, **options)
    np.testing.assert_array_equal(jlr.select(new.belief, POOL[60:], 6, criterion=new.criterion).indices, new.indices)


@pytest.mark.long
def test_a_criterion_of_ones_own_ranks_a_large_pool(rng):
    new = jlr.suggest(POOL[:60], Y[:60], rng.random((20_000, 2)), 20, aim=Straddle(0.3))
    assert np.median(np.abs(wavy(new.x) - 0.3)) < 0.2
