import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.linalg import null_space
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as their_kernels
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxlinreg as jlr
from jaxlinreg.basis import RBF, Encoded, Identity, Polynomial
from jaxlinreg.kernels import Matern, Periodic, SquaredExponential
from jaxlinreg.sklearn import BayesianClassifier, BayesianRegressor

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


@pytest.mark.long
def test_check_estimator_on_the_classifier_with_no_check_excused():
    results = check_estimator(BayesianClassifier(), on_fail=None, on_skip=None)
    assert len(results) > 50
    # Scikit-learn skips this check for any classifier without that optional method, such as its own forests.
    others = {result["check_name"]: result["status"] for result in results if result["status"] != "passed"}
    assert others == {"check_classifiers_multilabel_output_format_decision_function": "skipped"}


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


def test_the_automatic_model_refuses_to_go_without_its_intercept_or_its_tuning():
    with pytest.raises(ValueError, match="fit_intercept must be True"):
        BayesianRegressor("auto", fit_intercept=False).fit([[0.0], [1.0], [2.0]], [5.0, 6.0, 7.0])
    with pytest.raises(ValueError, match="tunes its widths"):
        BayesianRegressor("auto", tune_widths=False).fit([[0.0], [1.0], [2.0]], [5.0, 6.0, 7.0])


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


@pytest.fixture
def shop(rng):
    """A frame with a text column, and labels that are not monotone in that column's codes."""
    frame = pd.DataFrame({"heat": rng.uniform(0, 4, 60), "base": rng.choice(["K", "Li", "Na"], 60)})
    frame["time"] = rng.uniform(0, 4, 60)
    frame.index = rng.permutation(60)
    return frame, np.sin(2 * frame.heat.to_numpy()) + 3 * (frame.base == "Li").to_numpy() + 0.1 * rng.normal(size=60)


@pytest.mark.slow
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_text_columns_are_one_hot_by_default(shop, fit_intercept):
    frame, y = shop
    encoder = make_column_transformer(("passthrough", ["heat", "time"]), (OneHotEncoder(), ["base"]))
    peer = make_pipeline(encoder, Ridge(2 / 9, fit_intercept=fit_intercept)).fit(frame, y)
    ours = BayesianRegressor(alpha=2, beta=9, fit_intercept=fit_intercept)
    ours.fit(frame[:40], y[:40]).partial_fit(frame[40:], y[40:])
    np.testing.assert_allclose(ours.coef_, [*peer[-1].coef_, 0], atol=1e-8)
    np.testing.assert_allclose(ours.predict(frame), peer.predict(frame))
    assert ours.feature_names_in_.tolist() == ["heat", "base", "time"]
    with pytest.warns(jlr.diagnostics.ColumnWarning, match="Cs") as caught:
        _, unseen = ours.predict(frame.assign(base="Cs"), return_std=True)
    assert len(caught) == 1 and (unseen**2 > 1 / 2 + 1 / 9).all()
    with pytest.raises(ValueError, match="Input X contains NaN"):
        ours.predict(frame.assign(base=None))
    with pytest.raises(ValueError, match="feature names should match"):
        ours.predict(frame.drop(columns="time"))


@pytest.mark.slow
def test_a_basis_with_its_own_schema_reads_a_frame_of_numbers_by_name(data):
    x, y = data
    frame = pd.DataFrame(x, columns=list("abc"))
    basis = Encoded(Identity(), jlr.tables.Schema.of(frame))
    fitted = BayesianRegressor(basis, alpha=2, beta=9).fit(frame[["c", "a", "b"]], y)
    np.testing.assert_allclose(fitted.coef_, Ridge(2 / 9).fit(x, y).coef_)


@pytest.mark.slow
def test_a_function_is_a_basis(data):
    x, y = data
    ours, expected = BayesianRegressor(lambda x: x**2).fit(x, y), BayesianRegressor().fit(x**2, y)
    np.testing.assert_allclose(ours.predict(x), expected.predict(x**2))


def test_sparse_inputs_give_what_dense_ones_do(data):
    x, y = data
    x = np.where(x > 5, x, 0)
    dense, ours = BayesianRegressor().fit(x, y), BayesianRegressor().fit(sparse.coo_array(x), y)
    np.testing.assert_allclose(ours.coef_, dense.coef_)
    np.testing.assert_allclose(ours.predict(sparse.csc_matrix(x), True), dense.predict(x, True))


@pytest.mark.slow
def test_an_output_leaves_out_the_rows_where_its_label_is_missing(data):
    x, y = data
    both = BayesianRegressor().fit(x, np.column_stack([y, np.where(np.arange(40) < 30, y, np.nan)]))
    np.testing.assert_allclose(both.coef_[1], BayesianRegressor().fit(x[:30], y[:30]).coef_, rtol=1e-6)
    with pytest.raises(ValueError, match="for each output"):
        BayesianRegressor().fit(x, np.column_stack([y, np.full(40, np.nan)]))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-4)])
def test_a_kernel_held_fixed_is_scikit_learns_process(rng, dtype, tolerance):
    x, y = rng.normal(size=(40, 3)), rng.normal(size=40)
    options = {"alpha": 0.5, "beta": 4, "fit_intercept": False, "tune_widths": False, "dtype": dtype}
    ours = clone(BayesianRegressor(kernel=Matern(1.5), **options)).fit(x[:20], y[:20])
    ours = pickle.loads(pickle.dumps(ours)).partial_fit(x[20:30], y[20:30])
    kernel = 2 * their_kernels.Matern(1.5, nu=2.5) + their_kernels.WhiteKernel(1 / 4)
    peer = GaussianProcessRegressor(kernel, optimizer=None).fit(x[:30], y[:30])
    for option in ({"return_std": True}, {"return_cov": True}):
        for found, expected in zip(ours.predict(x, **option), peer.predict(x, **option), strict=True):
            assert found.dtype == dtype
            np.testing.assert_allclose(found, expected, atol=tolerance)
    pending = x[30:32]
    given_pending = clone(peer).fit(x[:32], y[:32])
    assert ours.select(x, 1, pending=pending).tolist() == [given_pending.predict(x, return_std=True)[1].argmax()]
    assert (ours.alpha_, ours.beta_) == (0.5, 4) and not hasattr(ours, "coef_")


def trend(x):
    return 10 * jnp.square(x[:, 2])


@pytest.mark.long
def test_a_model_keeps_its_named_columns_fixed_parameters_and_mean_function(shop):
    frame, y = shop
    y = y + 10 * frame.time.to_numpy() ** 2
    kernel = Periodic(3.125, 1.0).on("heat") + 1.0 * jlr.kernels.Coregion(3).on("base")
    regressor = BayesianRegressor(jlr.Model(kernel, prior_mean=trend, fixed=["period"]))
    assert -cross_val_score(make_pipeline(regressor), frame, y, cv=2, scoring="neg_mean_absolute_error").min() < 0.2

    regressor = pickle.loads(pickle.dumps(regressor.fit(frame, y)))
    assert "period=3.125," in repr(regressor.posterior_.model)
    far = pd.DataFrame({"heat": [1 + 3.125 * 4], "base": ["Li"], "time": [30.0]})
    assert regressor.predict(far) == pytest.approx(np.sin(2) + 3 + 9000, abs=0.2)
    with pytest.raises(ValueError, match="heat.*base.*time"):
        BayesianRegressor(SquaredExponential(1.0).on("hat")).fit(frame, y)


@pytest.mark.long
def test_the_automatic_model_takes_text_and_several_outputs(shop, rng):
    frame, y = shop
    truth = np.column_stack([y, 100 * frame.time])
    labels = truth + [0, 1] * rng.normal(size=(60, 2))
    labels[:5, 1] = np.nan
    fitted = BayesianRegressor("auto").fit(frame[:45], labels[:45]).partial_fit(frame[45:50], labels[45:50])
    mean, covariance = fitted.predict(frame[50:], return_cov=True)
    assert (np.abs(mean - truth[50:]).mean(0) < [0.3, 3]).all()
    assert covariance.shape == (10, 10, 2) and len(fitted.coef_) == len(fitted.beta_) == 2


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (BayesianRegressor(Identity(), kernel=Matern(1.0)), {}, "at most one of basis and kernel"),
        (BayesianRegressor(jlr.Model(Matern(1.0)), beta=2.0), {}, "Model is fitted as it is"),
        (BayesianRegressor(Matern(1.0)), {"sample_weight": [1, 2, 3]}, "Only a basis"),
        (BayesianRegressor(kernel=their_kernels.RBF()), {}, "Expected a kernel"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(estimator, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimator.fit([[0.0], [1.0], [2.0]], [5, 6, 7], **options)


@pytest.mark.slow
def test_a_classifier_on_a_basis_is_about_as_good_as_logistic_regression(rng):
    y = rng.integers(4, size=1200)
    x = 2 * np.eye(4)[y] + rng.normal(size=(1200, 4))
    fitted = BayesianClassifier(jlr.Model(jlr.basis.Linear())).fit(x[:200], y[:200])
    peer = LogisticRegression().fit(x[:200], y[:200])
    ours, theirs = (log_loss(y[200:], classifier.predict_proba(x[200:])) for classifier in (fitted, peer))
    assert ours < 1.1 * theirs
    picks = fitted.partial_fit(x[200:210], y[200:210]).select(x[210:], 5)
    assert fitted.predict_proba(x[210:][picks]).max(1).mean() < 0.6


def kind_of(frame):
    return np.where(frame.base == "Li", "salt", np.where(frame.heat > 2, "melt", "crystal"))


@pytest.mark.long
def test_the_classifier_learns_text_and_picks_near_the_boundary(shop, rng):
    frame, _ = shop
    pool = pd.DataFrame({"heat": rng.uniform(0, 4, 120), "base": rng.choice(["K", "Li", "Na"], 120), "time": 2.0})
    probabilities = cross_val_predict(BayesianClassifier(), frame, kind_of(frame), cv=2, method="predict_proba")
    assert np.mean(np.unique(kind_of(frame))[probabilities.argmax(1)] == kind_of(frame)) > 0.85

    fitted = pickle.loads(pickle.dumps(BayesianClassifier().fit(frame, kind_of(frame))))
    assert fitted.score(pool, kind_of(pool)) > 0.9
    picks = pool.iloc[fitted.select(pool, 3)]
    assert (picks.base != "Li").all() and (np.abs(picks.heat - 2) < 0.5).all()
    before = fitted.predict_proba(pool[:1])[0]
    least_likely = fitted.classes_[before.argmin()]
    assert fitted.partial_fit(pool[:1], [least_likely]).predict_proba(pool[:1])[0, before.argmin()] > before.min()
    with pytest.raises(ValueError, match="a row of every class"):
        BayesianClassifier().partial_fit(frame, kind_of(frame), classes=[*fitted.classes_, "glass"])


@pytest.mark.long
def test_the_classifier_takes_several_labels_and_several_outputs(shop):
    frame, _ = shop
    tags = np.column_stack([frame.heat > 2, frame.base == "Li", frame.time > 2])
    tagger = BayesianClassifier().fit(frame[:50], sparse.csr_array(tags[:50])).partial_fit(frame[50:], tags[50:])
    assert tagger.predict(frame).dtype == bool and tagger.score(frame, tags) > 0.9
    np.testing.assert_array_equal(tagger.predict_proba(frame) > 0.5, tagger.predict(frame))
    with pytest.raises(ValueError, match=r"y of shape \(60, 3\)"):
        tagger.partial_fit(frame, tags[:, 0])

    y = pd.DataFrame({"mass": frame.base.map({"K": 39, "Li": 7, "Na": 23}), "kind": kind_of(frame)})
    joint, alone = BayesianClassifier().fit(frame, y), BayesianClassifier().fit(frame, y.kind)
    assert [classes.tolist() for classes in joint.classes_] == [[7, 23, 39], ["crystal", "melt", "salt"]]
    np.testing.assert_allclose(joint.predict_proba(frame)[1], alone.predict_proba(frame))
    assert joint.score(frame, y) == alone.score(frame, y.kind) > 0.9 and joint.score(frame, y.assign(mass=1)) == 0
    # The first output is a copy of an input, so the second is less sure.
    np.testing.assert_array_equal(joint.select(frame, 3), alone.select(frame, 3))
