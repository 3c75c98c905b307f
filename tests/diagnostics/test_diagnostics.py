import functools
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

import jaxlinreg as jlr
from jaxlinreg.basis import Identity, Polynomial
from jaxlinreg.criteria import Coverage, Variance
from jaxlinreg.diagnostics import backtest, outliers

from .. import reference
from ..problems import CLASSES, POOL, Y

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.long
def test_a_backtest_judges_suggest_by_the_users_estimator():
    backtest = functools.partial(jlr.diagnostics.backtest, jax.random.key(0), jlr.fit, POOL, rounds=2, repeats=3)
    found = backtest(CLASSES, initial=20, batch_size=20, criteria=["classify"], estimator=KNeighborsClassifier(1))
    assert found.accuracy["classify"][:, -1].mean() > found.accuracy["random"][:, -1].mean() > 0.8
    flat = backtest(Y, initial=20, batch_size=5, criteria=["maximize"], estimator=KNeighborsRegressor(20))
    assert flat.errors["random"].min() > 0.4 and (flat.hits["maximize"][:, -1] > flat.hits["random"][:, -1]).all()


@pytest.mark.parametrize("spread", [0.01, 30], ids=["cluster", "scattered"])
def test_gross_outliers_are_flagged_and_the_mask_keeps_them_out(rng, spread):
    pool, planted = rng.normal(size=(3000, 6)).astype(np.float32), np.arange(0, 3000, 100)
    pool[planted] = 40 + spread * rng.normal(size=(30, 6))
    flags, model = outliers(pool), jlr.Model(Identity(), beta=100)
    assert np.flatnonzero(flags).tolist() == planted.tolist()
    assert np.isin(jlr.select(model, pool, 30, mask=np.ones(3000, bool)).indices[0], planted)
    assert not np.isin(jlr.select(model, pool, 30, mask=~flags).indices, planted).any()


def test_a_large_cluster_cannot_hide_and_a_broken_correlation_shows(rng):
    pool = rng.normal(size=(2000, 5))
    pool[:400] += 25
    assert outliers(pool).tolist() == [True] * 400 + [False] * 1600
    pair = rng.normal(size=(2000, 1)) + 0.05 * rng.normal(size=(2000, 2))
    pair[7] = [1.5, -1.5]
    assert np.flatnonzero(outliers(pair)).tolist() == [7]


def test_constant_and_one_hot_columns_and_a_nan(rng):
    levels = np.eye(4)[rng.choice(4, 3000, p=[0.9, 0.05, 0.048, 0.002])]
    pool = np.column_stack([np.ones(3000), levels, rng.normal(size=3000)])
    pool[5, -1], pool[9, 0] = 50, np.nan
    assert np.flatnonzero(outliers(pool)).tolist() == [5, 9]
    assert not outliers(np.ones((10, 3))).any()


@pytest.mark.parametrize("name", ["concrete", "airfoil", "power_plant"])
def test_real_tables_have_few_outliers(name):
    assert outliers(reference.table(name)[0]).mean() < 0.01


def test_backtest_against_a_plain_replay_without_recompiling(x64, rng, compilations):
    x = rng.standard_t(3, size=(200, 2))
    y = 1 + x @ [1, -2] + 0.3 * rng.normal(size=200)
    key, model = jax.random.key(3), jlr.Model(Polynomial(1), alpha=1e-9)
    settings = {"initial": 6, "criteria": [Variance(), Coverage()], "trainable": ["beta"]}
    backtest(key, model, x, y, batch_size=4, rounds=3, repeats=2, **settings)
    once = len(compilations)
    result = backtest(key, model, x, y, batch_size=4, rounds=3, repeats=6, **settings)
    assert len(compilations) == once
    # tune, condition and predict, two selections, and a handful of small operations: fewer than one for each fit.
    assert once < 2 * 3 * 3
    assert result.n_labels.tolist() == [6, 10, 14, 18]

    phi = np.column_stack([np.ones(200), x])
    test, pool = np.split(np.asarray(jax.random.permutation(jax.random.fold_in(key, 0), 200)), [50])
    greedy = list(pool[:6])
    while len(greedy) < 18:
        free = np.setdiff1d(pool, greedy)
        greedy.append(free[reference.variances(phi[free], phi[greedy].T @ phi[greedy]).argmax()])
    for name, order in (("random", pool), ("Variance", greedy)):
        fits = [np.linalg.lstsq(phi[order[:n]], y[order[:n]])[0] for n in result.n_labels]
        expected = [np.sqrt(np.mean(np.square(phi[test] @ weights - y[test]))) for weights in fits]
        np.testing.assert_allclose(result.errors[name][0], expected, rtol=1e-5)
    logs = np.log(result.errors["Coverage"][:, -1] / result.errors["random"][:, -1])
    np.testing.assert_allclose(result.relative["Coverage"][-1], np.exp(logs.mean()))
    paired = stats.ttest_1samp(logs, 0).confidence_interval()
    np.testing.assert_allclose(result.interval["Coverage"][-1], np.exp(paired), rtol=1e-4)


def test_a_backtest_on_too_few_rows_gives_both_numbers(rng):
    with pytest.raises(ValueError, match="130 rows to label and 25 to test on; got 100"):
        backtest(jax.random.key(0), jlr.Model(Identity()), rng.normal(size=(100, 2)), np.zeros(100))


@pytest.fixture
def reactions(rng):
    table = pd.DataFrame(
        {"heat": 100 * rng.random(40), "base": rng.choice(["K", "Na"], 40), "dose": rng.choice([0.1, -3, 20], 40)}
    )
    return table, table.heat / 10 + 3 * (table.base == "K") + (table.dose == 0.1) + 0.05 * rng.normal(size=40)


@pytest.mark.long
@pytest.mark.filterwarnings("error::jaxlinreg.diagnostics.ColumnWarning")
def test_findings_read_a_table_by_name_and_print_its_names_and_levels(reactions):
    table, y = reactions
    belief = jlr.fit(table, y, categorical=["dose"])
    left_out = jlr.leave_one_out(belief.model, table, y).mean
    shuffled = table[["dose", "base", "heat"]].assign(note="none")
    for x in (table, shuffled, shuffled.to_dict("records")):
        findings = jlr.diagnostics.findings(belief, x, y)
        np.testing.assert_allclose(findings.left_out, left_out, atol=0.01)
        assert [name for name, _ in findings.ranking] == ["heat", "base", "dose"]
        assert findings.summary["Best base"].startswith("highest with K ")
        assert findings.summary["Best dose"].startswith("highest with 0.1 ")
    dose = findings.curves[2]
    assert [float(dose.levels[int(position)]) for position in dose.x] == table.dose.tolist()
    assert ">Na</text>" in jlr.diagnostics.report([findings])
    renamed = jlr.diagnostics.findings(belief, shuffled, y, names=list("DBHN"), levels={1: ["potash", "soda"]})
    assert [name for name, _ in renamed.ranking] == ["H", "B", "D"] and "with potash" in renamed.summary["Best B"]


@pytest.mark.long
def test_a_backtest_takes_any_form_of_table(reactions):
    table, y = reactions
    options = {"initial": 10, "batch_size": 2, "rounds": 1, "repeats": 2, "criteria": []}
    errors = [
        backtest(jax.random.key(0), jlr.fit, x, y.to_numpy(), **options).errors["random"]
        for x in (table, table.to_dict("list"), table.to_dict("records"))
    ]
    np.testing.assert_allclose(errors[1:], errors[:1] * 2)


@pytest.mark.long
@pytest.mark.filterwarnings("error::jaxlinreg.diagnostics.ColumnWarning")
def test_diagnostics_keep_levels_that_are_long_numbers(reactions):
    table, y = reactions
    table = table.assign(base=np.where(table.base == "K", 10**9 + 1, 1))
    belief = jlr.fit(table, y, categorical=["base", "dose"])
    findings = jlr.diagnostics.findings(belief, table, y)
    np.testing.assert_allclose(findings.left_out, jlr.leave_one_out(belief.model, table, y).mean, atol=0.01)
    assert findings.summary["Best base"].startswith("highest with 1000000001 ")
    assert jlr.diagnostics.suspect_labels(belief, table, y + (y.index == 7))[0] == 7


def test_one_invalid_blend_is_the_only_outlier_of_a_mixture(rng):
    pool = rng.dirichlet([1, 1, 1], 300)
    pool[40, 0] = 1
    assert np.flatnonzero(outliers(pool)).tolist() == [40]


@pytest.mark.slow
def test_copies_of_runs_do_not_flatter_the_accuracy_of_classes(rng):
    x = rng.random((40, 2))
    coin = rng.choice(["heads", "tails"], 40)
    x, coin = np.tile(x, (2, 1)), np.tile(coin, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jlr.AssumptionWarning)
        belief = jlr.fit(x, coin, model=jlr.Model(jlr.kernels.Matern(0.05), beta=100.0))
    assert jlr.diagnostics.findings(belief, x, coin).left_out.mean() < 0.75
