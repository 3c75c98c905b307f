import pickle

import numpy as np
import pytest
from scipy.linalg import null_space
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxlinreg.basis import RBF, Polynomial
from jaxlinreg.sklearn import BayesianRegressor

from . import reference
from .reference import LINE_X, LINE_Y, close


@pytest.fixture
def data(rng):
    x = rng.normal(size=(40, 3)) + 5
    return x, x @ [1, -2, 0.5] + 100 + 0.3 * rng.normal(size=40)


@pytest.mark.long
def test_check_estimator_with_no_check_excused():
    results = check_estimator(BayesianRegressor(), on_fail=None, on_skip=None)
    assert len(results) > 50
    assert {result["check_name"]: result["exception"] for result in results if result["status"] != "passed"} == {}


def test_tuning_integrates_the_intercept_out(data):
    x, y = data
    contrasts, off = null_space(np.ones((1, 40))).T, dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = BayesianRidge(fit_intercept=False, tol=1e-12, **off).fit(contrasts @ x, contrasts @ y)
    fitted = BayesianRegressor().fit(x, y)
    np.testing.assert_allclose([fitted.alpha_, fitted.beta_], [peer.lambda_, peer.alpha_], rtol=1e-4)
    np.testing.assert_allclose(fitted.coef_, peer.coef_, rtol=1e-5)


def test_partial_fit_predictions_and_selection_match_dense_formulas(data):
    x, y = data
    phi, prior = np.column_stack([np.ones(40), x]), np.diag([0.0, 2, 2, 2])
    mean, covariance = reference.posterior(phi, y, prior, 9)
    fitted = BayesianRegressor(alpha=2, beta=9).partial_fit(x[:1], y[:1]).partial_fit(x[1:], y[1:])
    fitted = pickle.loads(pickle.dumps(fitted))
    close(np.append(fitted.intercept_, fitted.coef_), mean, slack=10)
    expected = phi @ covariance @ phi.T + np.eye(40) / 9
    close(fitted.predict(x, return_cov=True)[1], expected)
    close(fitted.predict(x, return_std=True)[1], np.sqrt(np.diag(expected)))
    close(*reference.replay(phi, fitted.select(x, 5), np.linalg.inv(covariance), 9))


def test_the_intercepts_uncertainty_counts_and_exact_fits_work():
    fitted = BayesianRegressor().fit(LINE_X[:, None], LINE_Y)
    assert fitted.predict([[104.5]], return_std=True)[1] ** 2 * fitted.beta_ == pytest.approx(1.1)
    for y in (np.full(10, 7.0), 2 * LINE_X):
        for basis in (None, Polynomial(2)):
            mean, deviation = BayesianRegressor(basis).fit(LINE_X[:, None], y).predict(LINE_X[:, None], return_std=True)
            np.testing.assert_allclose(mean, y, rtol=1e-6)
            assert (deviation < 1e-3).all()


@pytest.mark.slow
def test_a_grid_search_over_bases_in_a_pipeline(rng):
    x = rng.uniform(0, 10, (90, 1))
    bumps = RBF(np.linspace(-2, 2, 12), 5.0)
    pipeline = make_pipeline(StandardScaler(), BayesianRegressor())
    search = GridSearchCV(pipeline, {"bayesianregressor__basis": [None, bumps]}, cv=3)
    search.fit(x, 50 + np.sin(2 * x[:, 0]) + 0.05 * rng.normal(size=90))
    assert search.best_index_ == 1
    assert search.best_score_ > 0.95


def test_the_automatic_model_refuses_to_go_without_its_intercept():
    with pytest.raises(ValueError, match="fit_intercept must be True"):
        BayesianRegressor("auto", fit_intercept=False).fit([[0.0], [1.0], [2.0]], [5.0, 6.0, 7.0])


@pytest.mark.slow
def test_each_output_is_fitted_as_if_alone(data, rng):
    x, _ = data
    y = x @ [[1, 300], [-2, 0], [0.5, 100]] + [0.01, 100] * rng.normal(size=(40, 2))
    joint = BayesianRegressor().fit(x[:30], y[:30]).partial_fit(x[30:], y[30:])
    joint = pickle.loads(pickle.dumps(joint))
    np.testing.assert_allclose(joint.predict(x, return_std=True)[1].mean(0), [0.01, 100], rtol=0.4)
    for output, labels in enumerate(y.T):
        alone = BayesianRegressor().fit(x[:30], labels[:30]).partial_fit(x[30:], labels[30:])
        for name in ("coef_", "intercept_", "alpha_", "beta_"):
            np.testing.assert_allclose(getattr(joint, name)[output], getattr(alone, name), rtol=1e-6)
        for option in ({"return_std": True}, {"return_cov": True}):
            for ours, theirs in zip(joint.predict(x, **option), alone.predict(x, **option), strict=True):
                np.testing.assert_allclose(ours[..., output], theirs, rtol=1e-6)
    np.testing.assert_array_equal(joint.select(x, 3), alone.select(x, 3))  # the noisy output has more left to learn


def test_one_output_in_a_column_keeps_its_axis(data):
    x, y = data
    mean, covariance = BayesianRegressor(alpha=2, beta=9).fit(x, y[:, None]).predict(x[:5], return_cov=True)
    assert mean.shape == (5, 1) and covariance.shape == (5, 5, 1)
