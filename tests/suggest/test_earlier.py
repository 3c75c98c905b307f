"""A search that learns from earlier tasks."""

import numpy as np
import optuna
import pandas as pd
import pytest

import jaxlinreg as jlr
from jaxlinreg.optuna import Sampler

POOL = pd.DataFrame(np.random.default_rng(0).random((500, 2)), columns=["u", "v"])
SPACE = jlr.Space({"u": jlr.Range(0, 1), "v": jlr.Range(0, 1)})


def loss(runs):
    runs = pd.DataFrame(runs)
    return ((runs.u - 0.8) ** 2 + (runs.v - 0.3) ** 2).to_numpy()


RELATED = [(POOL[100:130], 1e3 * loss(POOL[100:130]) + 7), (POOL[200:230], np.log(loss(POOL[200:230])))]


@pytest.mark.parametrize("among", [POOL, SPACE], ids=["pool", "space"])
@pytest.mark.long
def test_the_first_picks_go_where_earlier_tasks_did_well(among):
    cold, guided = (jlr.suggest(POOL[:0], [], among, 3, aim="minimize", earlier=own) for own in ([], RELATED))
    assert loss(guided.x).mean() < 0.1 < loss(cold.x).mean()
    assert guided.best is None and guided.strategy.trust == (1, 1)


@pytest.mark.long
def test_each_task_is_trusted_as_far_as_it_agrees_and_its_runs_are_never_best(tmp_path):
    x, y = RELATED[0]
    new = jlr.suggest(
        POOL[:8], loss(POOL[:8]), POOL, 3, aim="minimize", earlier=[(x, y), (POOL[200:230], -RELATED[1][1])]
    )
    assert new.strategy.trust[0] > 0.7 > -0.7 > new.strategy.trust[1] and "Trust" in str(new.strategy)
    assert new.best.x.name < 8 and loss(new.x).min() < 0.01
    again = jlr.select(new.belief, POOL, 3, criterion=new.criterion, mask=np.arange(500) >= 8)
    np.testing.assert_array_equal(again.indices, new.indices)
    jlr.save(tmp_path / "belief", new.belief)
    means = (jlr.predict_mean(belief, POOL) for belief in (jlr.load(tmp_path / "belief"), new.belief))
    np.testing.assert_allclose(*means, atol=1e-3)


@pytest.mark.slow
def test_earlier_runs_may_be_picked_again_and_a_model_of_ones_own_learns_from_them():
    x, y = RELATED[0]
    assert jlr.suggest(x[:0], [], x, 1, aim="minimize", earlier=RELATED).indices[0] in np.argsort(y)[:2]
    model = jlr.Model(jlr.kernels.Matern(0.5))
    assert (
        loss(jlr.suggest(POOL[:6], loss(POOL[:6]), POOL, 2, aim="minimize", model=model, earlier=RELATED).x)[0] < 0.05
    )


@pytest.mark.parametrize("among", [POOL, SPACE], ids=["pool", "space"])
def test_inputs_that_do_not_match_are_named(among):
    x, y = RELATED[0]
    for task, message in [
        ((x[["u"]], y), r"earlier\[0\].*'v'"),
        ((x.assign(w=1), y), r"earlier\[0\] has the inputs \['w'\]"),
        ((x, np.column_stack([y, y])), "with 1 outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            jlr.suggest(POOL[:0], [], among, 1, aim="minimize", earlier=[task])
    with pytest.raises(TypeError, match="a pair"):
        jlr.suggest(POOL[:0], [], among, 1, aim="minimize", earlier=(x, y))


@pytest.mark.slow
def test_a_study_starts_from_an_earlier_one_that_went_the_other_way():
    def objective(trial):
        return loss([{name: trial.suggest_float(name, 0, 1) for name in "uv"}])[0]

    earlier = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(0))
    earlier.optimize(lambda trial: -objective(trial), 30)
    study = optuna.create_study(sampler=Sampler(seed=0, earlier=[earlier]))
    study.optimize(objective, 2)
    assert study.trials[0].value < 0.05
    with pytest.raises(ValueError, match=r"lacks the parameters \['w'\]"):
        study.optimize(lambda trial: objective(trial) + trial.suggest_float("w", 0, 1), 2)


@pytest.mark.long
def test_earlier_tasks_guide_limits_several_aims_and_a_number_to_hit():
    past = POOL[100:160]
    earlier = [(past, pd.DataFrame({"gain": past.u - (past.v - 0.3) ** 2, "waste": past.u}))]

    def first(**job):
        return jlr.suggest(POOL[:0], pd.DataFrame({"gain": [], "waste": []}), POOL, 4, earlier=earlier, **job)

    limited = first(aim={"gain": "maximize"}, require={"waste": (None, 0.5)})
    assert limited.x.u.min() > 0.25 and limited.x.u.max() < 0.55 and np.isnan(limited.chance).all()
    assert first(require={"waste": (None, 0.3)}).x.u.max() < 0.35
    assert (first(aim={"gain": "maximize", "waste": "minimize"}).x.v - 0.3).abs().max() < 0.2
    assert (first(aim={"waste": 0.7}).x.u - 0.7).abs().max() < 0.1
    assert first().strategy.trust == (0,)


def test_none_is_no_earlier_tasks():
    assert jlr.suggest(POOL[:0], [], POOL, 1, aim="minimize", earlier=None).strategy.trust == ()
