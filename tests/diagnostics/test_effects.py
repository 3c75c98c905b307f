"""Tests of effects that allow for the whole plots of a split-plot design."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from statsmodels.stats.anova import anova_lm

import jaxlinreg as jlr
from jaxlinreg.design import Terms
from jaxlinreg.diagnostics import effects

pytestmark = pytest.mark.usefixtures("x64")


def unbalanced(rng):
    plots = np.repeat(np.arange(7), [2, 5, 3, 4, 2, 6, 3])
    return np.column_stack([np.linspace(-1, 1, 7)[plots], rng.choice([-1.0, 0, 1], 25)]), plots


def test_a_balanced_design_gets_the_classical_analysis_of_variance(rng):
    runs = pd.DataFrame(list(itertools.product(range(6), [-1.0, 0, 1])) * 2, columns=["lot", "easy"])
    runs["hard"] = runs.lot % 2 * 2 - 1.0
    runs["y"] = runs.easy + 2 * rng.normal(size=6)[runs.lot] + rng.normal(size=36)
    x = runs[["hard", "easy"]]
    fitted = effects(Terms(x, "linear"), x, runs.y, plots=runs.lot.map("lot {}".format)[::-1])
    between = smf.ols("y ~ hard", runs.groupby("lot").mean()).fit()
    within = smf.ols("y ~ C(lot) + easy", runs).fit()
    for position, (peer, name) in enumerate([(between, "Intercept"), (between, "hard"), (within, "easy")]):
        ours = [part[position] for part in (fitted.estimates, fitted.standard_errors, fitted.p_values, fitted.freedoms)]
        np.testing.assert_allclose(ours, [peer.params[name], peer.bse[name], peer.pvalues[name], peer.df_resid], 1e-4)
    assert (fitted.noise**2, fitted.freedom) == pytest.approx((within.scale, within.df_resid), rel=1e-5)
    assert fitted.plot_noise**2 == pytest.approx(between.scale - within.scale / 6, rel=1e-5)
    test = anova_lm(within, smf.ols("y ~ C(lot):C(easy)", runs).fit()).iloc[1]
    assert fitted.lack_of_fit == pytest.approx((test.F, 11, 18, test["Pr(>F)"]))


def test_an_unbalanced_design_agrees_with_statsmodels_mixed_model(rng):
    x, plots = unbalanced(rng)
    y = x.sum(1) + 2 * rng.normal(size=7)[plots] + rng.normal(size=25)
    fitted = effects(Terms(x, "interactions"), x, y, plots=plots)
    peer = smf.mixedlm("y ~ u * v", pd.DataFrame({"u": x[:, 0], "v": x[:, 1], "y": y}), groups=plots).fit(gtol=1e-9)
    np.testing.assert_allclose(fitted.estimates, peer.fe_params, atol=1e-4)
    np.testing.assert_allclose([fitted.noise**2, fitted.plot_noise**2], [peer.scale, peer.cov_re.iloc[0, 0]], 1e-3)


def test_weighted_runs_agree_with_kenward_and_rogers_dense_formulas(rng):
    x, plots = unbalanced(rng)
    scale = rng.uniform(0.3, 3, 25)
    y = x.sum(1) + 2 * rng.normal(size=7)[plots] + scale**0.5 * rng.normal(size=25)
    fitted = effects(Terms(x, "linear"), x, y, plots=plots, noise_scale=scale)

    phi = np.column_stack([np.ones(25), x])
    parts = [np.diag(scale), np.equal.outer(plots, plots)]
    precision = np.linalg.inv(fitted.noise**2 * parts[0] + fitted.plot_noise**2 * parts[1])
    covariance = np.linalg.inv(phi.T @ precision @ phi)
    weights = covariance @ phi.T @ precision
    projection = precision - precision @ phi @ weights
    for part in parts:  # the REML equations
        assert y @ projection @ part @ projection @ y == pytest.approx(np.trace(projection @ part), rel=1e-5)
    inverse = np.linalg.inv([[np.trace(projection @ a @ projection @ b) / 2 for a in parts] for b in parts])
    inflation = sum(inverse[i, j] * weights @ parts[i] @ projection @ parts[j] @ weights.T for i, j in np.ndindex(2, 2))
    gradients = np.array([np.diag(weights @ part @ weights.T) for part in parts])
    np.testing.assert_allclose(fitted.estimates, weights @ y)
    np.testing.assert_allclose(fitted.standard_errors**2, np.diag(covariance + 2 * inflation))
    np.testing.assert_allclose(
        fitted.freedoms, 2 * np.diag(covariance) ** 2 / np.diag(gradients.T @ inverse @ gradients)
    )


@pytest.mark.slow
def test_a_factor_with_no_effect_is_significant_one_time_in_twenty(rng):
    grid = np.array(list(itertools.product([-1.0, 0, 1], repeat=3)))
    plan = jlr.design.plan(grid, 24, model="interactions", hard=[0])
    x = grid[plan.indices]
    terms = Terms(x, "interactions")
    labels = rng.normal(size=(500, 24)) + 1.5 * rng.normal(size=(500, 24))[:, plan.groups]
    rates = np.mean([effects(terms, x, y, plots=plan.groups).p_values < 0.05 for y in labels], axis=0)
    assert (np.abs(rates - 0.05) < 0.035).all()


def test_plots_that_leave_nothing_to_estimate_their_variance(rng):
    x = np.array(list(itertools.product([-1.0, 1], [-1.0, 0, 1])) * 2)
    terms, y = Terms(x, "linear"), rng.normal(size=12)
    ordinary = effects(terms, x, y)
    # With a plot for each level, the factor cannot be told from the plots' shifts. The other one still has its test.
    two = effects(terms, x, y, plots=x[:, 0])
    assert np.isnan(two.plot_noise) and np.isnan(two.p_values[:2]).all()
    assert two.p_values[2] == pytest.approx(ordinary.p_values[2])
    np.testing.assert_allclose(effects(terms, x, y, plots=np.arange(12)).p_values, ordinary.p_values)
    exact = effects(terms, x, 3 + x[:, 1], plots=np.arange(12) // 3)
    np.testing.assert_allclose([exact.estimates, exact.standard_errors], [[3, 0, 1], [0, 0, 0]], atol=1e-12)
    with pytest.raises(ValueError, match="Row 4 has no plot"):
        effects(terms, x, y, plots=np.where(np.arange(12) == 4, np.nan, 1))
