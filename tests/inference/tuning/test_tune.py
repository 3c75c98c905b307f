"""tune, against scikit-learn and dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import optimize, stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as peer
from sklearn.linear_model import BayesianRidge
from statsmodels.datasets import co2

import jaxlinreg as jlr
from jaxlinreg.basis import (
    RBF,
    Columns,
    Concat,
    Constant,
    Function,
    Identity,
    Nystrom,
    Polynomial,
    RandomFourier,
    Rescaled,
)
from jaxlinreg.kernels import Composed, Features, Kernel, Matern, Periodic, SquaredExponential

from ... import reference
from ...reference import LINE_X, LINE_Y, close

MODEL = jlr.Model(Identity(), alpha=2.0, beta=5.0)


@pytest.mark.parametrize("with_prior", [False, True])
def test_tuning_with_noise_scales_a_prior_and_one_alpha_per_part(x64, rng, with_prior):
    x, scale = rng.normal(size=(25, 3)), rng.uniform(0.2, 5, 25)
    y = 4 + x @ [1, 0, -1] + scale**0.5 * rng.normal(size=25)
    prior = (lambda model: -(jnp.log(model.beta / 10) ** 2)) if with_prior else None
    model = jlr.Model(Concat(Constant(), Identity()), alpha=[1.0, 1.0] if with_prior else 1.0)
    result = jlr.tune(model, x, y, noise_scale=scale, log_prior=prior)

    def dense(logs):
        first, second, beta = np.exp(logs[[0, -2, -1]])
        return stats.multivariate_normal(cov=1 / first + x @ x.T / second + np.diag(scale) / beta).logpdf(y)

    best = optimize.minimize(
        lambda logs: with_prior * (logs[-1] - np.log(10)) ** 2 - dense(logs), np.zeros(2 + with_prior)
    ).x
    np.testing.assert_allclose(np.log(np.append(result.model.alpha, result.model.beta)), best, atol=5e-3)
    np.testing.assert_allclose(result.log_evidence, dense(best), atol=1e-2)


@pytest.mark.numerical
def test_tuning_a_line_far_from_zero_in_float32(rng):
    x = np.linspace(0, 10, 60, dtype=np.float32)
    y = (1e4 + x + 0.1 * rng.normal(size=60)).astype(np.float32)
    expected = np.std(y - np.polyval(np.polyfit(x, y.astype(float), 1), x), ddof=2)
    assert float(jlr.tune(jlr.Model(Polynomial(1)), x, y).model.beta) ** -0.5 == pytest.approx(expected, rel=0.05)


def test_doubtful_uses_bring_a_warning_or_name_their_cause(rng):
    with jax.enable_x64(True):
        line = jlr.least_squares(Polynomial(1), 1.7e9 + np.arange(10.0), np.arange(10.0))
    with pytest.warns(jlr.PrecisionWarning, match="fitted in float64"):
        jlr.predict(line, [1.7e9 + 4])
    x = pd.Series([1.0, 2.0, 3.0])
    np.testing.assert_array_equal(jlr.condition(MODEL, x, x[::-1]).mean, jlr.condition(MODEL, x, x).mean)
    with pytest.raises(ValueError, match="batch of posteriors"):
        jlr.predict(jax.vmap(lambda y: jlr.condition(MODEL, x, y))(np.ones((2, 3))), x)
    wide = rng.normal(size=(6, 30))
    with pytest.warns(jlr.AssumptionWarning, match="noise has collapsed"):
        jlr.tune(MODEL, wide[:, :4], wide[:, 0])
    with pytest.warns(jlr.AssumptionWarning, match="count once"):
        repeated = jlr.tune(MODEL, wide[[0, *range(6)]], wide[[0, *range(6)], 0])
    np.testing.assert_allclose(repeated.log_evidence, jlr.tune(MODEL, wide, wide[:, 0]).log_evidence, rtol=0, atol=1e-3)


def test_tune_says_that_it_has_no_derivative_unless_it_is_stopped():
    x, model = np.linspace(0, 1, 12), jlr.Model(RBF([0.0, 0.5, 1.0], 0.3))

    def evidence(y, stop):
        return jlr.log_evidence(stop(jlr.tune(model, x, y).model), x, y)

    with pytest.raises(TypeError, match="tune has no derivative"):
        jax.make_jaxpr(jax.grad(lambda y: evidence(y, lambda model: model)))(np.sin(x))
    assert jax.eval_shape(jax.grad(lambda y: evidence(y, jax.lax.stop_gradient)), np.sin(x)).shape == (12,)


LINE = jlr.Model(Polynomial(1))


def sine(rng, dtype):
    x = rng.random(60)
    return x.astype(dtype), (np.sin(12 * x) + 0.1 * rng.normal(size=60)).astype(dtype)


def bumps(width):
    return jlr.Model(RBF(np.linspace(0, 1, 15), width))


def bayesian_ridge(x, y):
    off = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    peer = BayesianRidge(fit_intercept=False, tol=1e-12, max_iter=5000, **off).fit(x.astype(float), y.astype(float))
    return [peer.lambda_, peer.alpha_]


def test_precisions_match_bayesian_ridge(dtype, rng):
    x = rng.normal(size=(5000, 6)).astype(dtype)
    y = (x @ rng.normal(size=6) + 0.5 * rng.normal(size=5000)).astype(dtype)
    result = jlr.tune(jlr.Model(Identity()), x, y)
    assert result.converged
    np.testing.assert_allclose([result.model.alpha, result.model.beta], bayesian_ridge(x, y), rtol=2e-3)
    close(result.log_evidence, jlr.log_evidence(result.model, x, y))


def test_many_data_sets_under_jit_and_vmap(x64, rng):
    x = rng.normal(size=(3, 30, 4))
    y = x @ rng.normal(size=4) + rng.normal(size=(3, 30)) * [[0.1], [1], [np.nan]]
    results = jax.jit(jax.vmap(lambda x, y: jlr.tune(jlr.Model(Identity()), x, y)))(x, y)
    assert results.ok.tolist() == results.converged.tolist() == [True, True, False]
    for i in range(2):
        found = [results.model.alpha[i], results.model.beta[i]]
        np.testing.assert_allclose(found, bayesian_ridge(x[i], y[i]), rtol=1e-3)


def test_units_and_constant_targets(dtype):
    def fitted(y):
        return jlr.predict(jlr.condition(jlr.tune(LINE, LINE_X, y).model, LINE_X, y), LINE_X)

    plain = fitted(LINE_Y)
    np.testing.assert_allclose(plain.mean, LINE_Y, atol=0.5)
    for scale in (1e6, 1e-4):
        scaled = fitted(scale * LINE_Y)
        np.testing.assert_allclose(scaled.mean / scale, plain.mean, rtol=1e-5)
        np.testing.assert_allclose(scaled.variance / scale**2, plain.variance, rtol=2e-2)
    for level in (7.0, 0.0):
        flat = fitted(np.full(10, level))
        np.testing.assert_allclose(flat.mean, level, atol=1e-3)
        assert np.isfinite(flat.variance).all()


def test_weights_count_repeats(x64):
    weighted = jlr.tune(LINE, LINE_X, LINE_Y, sample_weight=np.full(10, 20)).model
    expected = bayesian_ridge(np.vander(np.repeat(LINE_X, 20), 2), np.repeat(LINE_Y, 20))
    np.testing.assert_allclose([weighted.alpha, weighted.beta], expected, rtol=1e-3)


@pytest.mark.slow
def test_a_width_ten_times_off_finds_the_same_fit(dtype, rng):
    x, y = sine(rng, dtype)
    results = [jlr.tune(bumps(width), x, y) for width in (0.12, 1.2, 0.012)]
    for result in results:
        assert result.converged
        assert float(result.model.beta) ** -0.5 == pytest.approx(0.1, rel=0.25)
        assert result.log_evidence == pytest.approx(float(results[0].log_evidence), abs=0.05)
    with pytest.warns(jlr.ConvergenceWarning, match="without converging"):
        assert not jlr.tune(bumps(0.05), x, y, max_steps=1).converged


@pytest.mark.slow
def test_adam_trains_only_the_named_paths(x64, rng):
    x, y = sine(rng, float)
    model = jlr.Model(bumps(0.1).basis, alpha=3.0)
    result = jlr.tune(model, x, y, trainable=("beta", "basis.width"), optimizer=optax.adam(0.02), max_steps=2000)
    slopes = jax.grad(jlr.log_evidence)(result.model, x, y)
    assert result.model.alpha == 3.0
    assert abs(slopes.beta * result.model.beta) < 0.05
    assert abs(slopes.basis.width * result.model.basis.width) < 0.05
    assert abs(slopes.alpha * result.model.alpha) > 0.1


def test_one_alpha_per_feature_switches_off_useless_features(x64, rng):
    x = rng.normal(size=(200, 4))
    alpha = jlr.tune(jlr.Model(Identity(), alpha=np.ones(4)), x, 2 * x[:, 0] + 0.1 * rng.normal(size=200)).model.alpha
    assert alpha[0] == pytest.approx(0.25, rel=0.05)
    assert alpha[1:].min() > 1e3


def test_a_first_gradient_of_nan_is_an_error():
    model = jlr.Model(Function(lambda p, x: x + jnp.sqrt(p), jnp.zeros(())))
    with pytest.raises(jlr.NumericalError, match="starting values"):
        jlr.tune(model, LINE_X, LINE_Y, trainable=["basis.params"])


def test_an_unknown_path_lists_the_known_ones():
    with pytest.raises(ValueError, match="no parameter 'width'.*basis.width"):
        jlr.tune(bumps(0.1), LINE_X, LINE_Y, trainable=["width"])


@pytest.mark.slow
def test_fewer_rows_than_features_with_weights_a_prior_and_a_spread_of_widths(dtype, rng):
    x, centers, counts = np.tile(rng.random((14, 3)), (2, 1)), rng.random((40, 3)), rng.integers(0, 3, 28)
    y = np.sin(4 * x[:, :1]) * [1, -1] + 0.1 * rng.normal(size=(28, 2))
    prior, spread = jlr.gaussian.Gaussian(np.full(40, 0.01), np.eye(40) + 0.2), np.array([0.5, 0.5, 0.1])
    model = jlr.Model(RBF(centers, [0.5, 0.5, 0.5]), prior=prior)
    result = jlr.tune(model, x.astype(dtype), y.astype(dtype), sample_weight=counts, width_spread=spread)

    def dense(logs):
        (alpha, beta), rows = np.exp(logs[:2]), np.repeat(np.arange(28), counts)
        phi = np.exp(-0.5 * np.square((x[rows, None] - centers) / np.exp(logs[2:])).sum(2))
        covariance = np.eye(len(rows)) / beta + phi @ (np.eye(40) + 0.2) @ phi.T / alpha
        return stats.multivariate_normal(0.01 * phi.sum(1), covariance).logpdf(y[rows].T).sum()

    def penalised(logs):
        return dense(logs) - np.square((logs[2:] - logs[2:].mean()) / spread).sum() / 2

    best = np.log([result.model.alpha, result.model.beta, *result.model.basis.width]).astype(float)
    assert result.converged
    np.testing.assert_allclose(result.log_evidence, dense(best), atol=1e-3)
    assert -optimize.minimize(lambda logs: -penalised(logs), best).fun - penalised(best) < 1e-2


@pytest.mark.slow
def test_tuned_precisions_have_the_derivatives_of_finite_differences(x64, rng):
    x = rng.uniform(-1, 1, 30)
    y = np.sin(3 * x) + 0.1 * rng.normal(size=30)

    def tuned(point):
        width, shift, label = point
        centers = jnp.linspace(-1, 1, 8)
        # The function captures one value, and the model holds another.
        bumps = Function(lambda width, x: jnp.exp(-jnp.square((x - shift - centers) / width) / 2), width)
        result = jlr.tune(jlr.Model(bumps), x, y + label * (np.arange(30) == 3))
        return jnp.stack([jnp.log(result.model.alpha), jnp.log(result.model.beta), result.log_evidence])

    point = np.array([0.4, 0.0, 0.0])
    expected = reference.finite_differences(jax.jit(tuned), point, 1e-3).T
    np.testing.assert_allclose(jax.jit(jax.jacrev(tuned))(point), expected, rtol=2e-2, atol=2e-3)


def test_labels_whose_squares_leave_float32_are_refused_by_name(rng):
    x = rng.normal(size=(50, 3)).astype(np.float32)
    y = (x @ [1, 2, 3] + 0.1 * rng.normal(size=50)).astype(np.float32)
    model = jlr.Model(jlr.basis.Identity())
    for size, cause in ((1e21, "overflow"), (1e-21, "labels are so small")):
        with pytest.raises(jlr.NumericalError, match=cause):
            jlr.tune(model, x, y * np.float32(size))
    small = jlr.tune(model, x, y * np.float32(1e-13))
    assert float(small.model.beta) * 1e-26 == pytest.approx(float(jlr.tune(model, x, y).model.beta), rel=0.01)


class RationalQuadratic(Kernel):
    positive = tuned = ("width", "shape")
    widths = ("width",)

    def __init__(self, width, shape):
        self.width, self.shape = width, shape

    def covariance(self, a, b):
        return (1 + jnp.square((a[:, None] - b) / self.width).sum(-1) / (2 * self.shape)) ** -self.shape


def wave_and_slope(x):
    return np.sin(4 * x[:, 0]) + x[:, 1]


def of_column(position):
    return Columns(Identity(), [position])


ONES = np.ones(2)
WITH_WIDTHS = {
    "kernel": lambda x: Matern(ONES),
    "a user's kernel": lambda x: RationalQuadratic(ONES, 1.0),
    "columns swapped": lambda x: Composed(Matern(ONES), Columns(Identity(), [1, 0])),
    "a term for each column": lambda x: Composed(Matern(1.0), of_column(0)) + Composed(Matern(1.0), of_column(1)),
    "a line and a curve": lambda x: 1.0 * Features(Polynomial(1)) + Matern(ONES),
    "RBF": lambda x: RBF(x[:20], ONES),
    "RandomFourier": lambda x: RandomFourier(jax.random.key(0), 2, 30, ONES),
    "rescaled Nystrom": lambda x: Concat(Constant(), Rescaled(Nystrom(x[:20] * [1e3, 1], ONES), 0.0, [1e-3, 1.0])),
}


@pytest.mark.parametrize("name", WITH_WIDTHS)
@pytest.mark.slow
def test_widths_start_from_the_spread_of_the_inputs_that_they_see(x64, rng, name):
    x, asked = rng.random((40, 2)), rng.random((200, 2))
    y = wave_and_slope(x) + 0.05 * rng.normal(size=40)
    for units in ([1, 1e3], [1e-4, 1e5]):
        model = jlr.tune(jlr.Model(WITH_WIDTHS[name](x * units)), x * units, y, tolerance=0.01).model
        errors = jlr.predict_mean(jlr.condition(model, x * units, y), asked * units) - wave_and_slope(asked)
        assert np.sqrt(np.mean(np.square(errors))) < 0.07


@pytest.mark.slow
def test_the_spread_leaves_out_codes_constant_columns_and_rows_of_no_weight(x64, rng):
    plain = np.column_stack([rng.random((40, 2)), rng.integers(3, size=40), np.zeros(40)])
    y = wave_and_slope(plain) + 0.3 * plain[:, 2] + 0.05 * rng.normal(size=40)
    x, weight = plain * [1, 1e3, 1e6, 1] + [0, 0, 0, 0.1], np.arange(40) > 1
    x[0], x[1, 0] = np.nan, 1e9
    model = jlr.Model(Matern(np.ones(4), categorical=[2]))
    expected, result = (jlr.tune(model, inputs, y, sample_weight=weight) for inputs in (plain, x))
    assert result.log_evidence == pytest.approx(float(expected.log_evidence), abs=0.01)


@pytest.mark.slow
def test_width_spread_is_about_the_given_proportions_whatever_the_inputs(x64, rng):
    x = rng.random((40, 2))
    y = wave_and_slope(x) + 0.05 * rng.normal(size=40)
    width = jlr.tune(jlr.Model(Matern([1.0, 2.0])), x * [1, 1e3], y, width_spread=0.01).model.kernel.width
    assert width[1] / width[0] == pytest.approx(2, rel=0.02)


def mauna_loa():
    """Rasmussen and Williams's model (section 5.4.3), and the monthly means."""
    monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    years = np.asarray(monthly.index.year + (monthly.index.month - 1) / 12)
    trend, drift, weather = (Matern(width, nu=np.inf) for width in (50.0, 100.0, 0.1))
    kernel = 2500.0 * trend + 4.0 * drift * Periodic(1.0, 1.0) + 0.25 * RationalQuadratic(1.0, 1.0) + 0.01 * weather
    return jlr.Model(kernel, beta=100.0), years, monthly.to_numpy() - monthly.mean()


@pytest.mark.long
def test_a_tolerance_reaches_scikit_learns_evidence_on_mauna_loa():
    _, years, level = mauna_loa()
    kernel = (
        2500.0 * peer.RBF(50.0)
        + 4.0 * peer.RBF(100.0) * peer.ExpSineSquared(1.0, 1.0, periodicity_bounds="fixed")
        + 0.25 * peer.RationalQuadratic(1.0, 1.0)
        + 0.01 * peer.RBF(0.1)
        + peer.WhiteKernel(0.01)
    )
    theirs = GaussianProcessRegressor(kernel).fit(years[:, None], level)
    # Float32 cannot carry this model, so the result is the same whether or not float64 is on.
    for has_float64 in (False, True):
        with jax.enable_x64(has_float64):
            ours = jlr.tune(mauna_loa()[0], years, level, tolerance=0.01)
            assert ours.converged and ours.log_evidence > theirs.log_marginal_likelihood_value_ - 1
            means = jlr.predict_mean(jlr.condition(ours.model, years, level), years)
        assert means.dtype == ours.log_evidence.dtype == (np.float64 if has_float64 else np.float32)
        np.testing.assert_allclose(np.asarray(means), theirs.predict(years[:, None]), atol=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The noise has collapsed")
@pytest.mark.parametrize("deviation", [1e-3, 1e-4, 1e-5, 0])
def test_float32_gives_way_to_float64_for_a_small_noise(rng, deviation):
    x, unseen = rng.random((100, 1)), rng.random((50, 1))
    y = np.sin(3 * x[:, 0]) + deviation * rng.normal(size=100)
    model = jlr.tune(jlr.Model(SquaredExponential(1.0)), x, y).model
    assert model.beta.item() ** -0.5 == pytest.approx(deviation, rel=0.3, abs=1e-6)
    predicted = jlr.predict_mean(jlr.condition(model, x, y), unseen)
    np.testing.assert_allclose(predicted, np.sin(3 * unseen[:, 0]), atol=2 * deviation + 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("as_weights", [False, True])
def test_rows_that_repeat_do_not_drive_the_noise_to_zero(dtype, rng, as_weights):
    x = rng.random((60, 2)).astype(dtype)
    y = (wave_and_slope(x) + 0.2 * rng.normal(size=60)).astype(dtype)
    counts = rng.integers(2, 4, 60)
    rows = np.arange(60) if as_weights else np.repeat(np.arange(60), counts)
    model = jlr.Model(Matern(np.ones(2)))
    with pytest.warns(jlr.AssumptionWarning, match="count once"):
        repeated = jlr.tune(model, x[rows], y[rows], sample_weight=counts if as_weights else None)
    kernel = peer.ConstantKernel() * peer.Matern(np.ones(2), nu=2.5) + peer.WhiteKernel(0.1)
    expected = GaussianProcessRegressor(kernel).fit(x.astype(float), y.astype(float))
    assert 1 / repeated.model.beta.item() == pytest.approx(expected.kernel_.k2.noise_level, rel=0.03)
    assert repeated.log_evidence.item() == pytest.approx(expected.log_marginal_likelihood_value_, abs=0.05)


@pytest.mark.slow
def test_under_jit_rows_that_drive_the_noise_to_zero_are_not_converged(dtype, rng):
    x = rng.random((60, 2)).astype(dtype)
    y = (wave_and_slope(x) + 0.2 * rng.normal(size=60)).astype(dtype)
    converges = jax.jit(lambda weight: jlr.tune(jlr.Model(Matern(np.ones(2))), x, y, sample_weight=weight).converged)
    assert converges(np.ones(60, dtype)) and not converges(np.full(60, 3, dtype))


@pytest.mark.slow
def test_float32_cannot_give_way_under_jit_and_says_so(rng):
    x = rng.random((100, 2))
    y = wave_and_slope(x) + 1e-3 * rng.normal(size=100)
    assert not jax.jit(lambda y: jlr.tune(jlr.Model(Matern(np.ones(2))), x, y).converged)(y)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.slow
def test_a_tolerance_keeps_a_season_in_years_from_1990(dtype, rng, is_compiled):
    years = 1990 + np.arange(72) / 12
    truth = 0.5 * (years - 1990) + np.sin(2 * np.pi * years)
    model = jlr.Model(Features(Polynomial(1)) + 4.0 * Matern(30.0) * Periodic(period=1.0, width=1.0), beta=25.0)
    season = 4.0 * peer.Matern(30.0, nu=2.5) * peer.ExpSineSquared(1.0, 1.0, periodicity_bounds="fixed")
    kernel = peer.ConstantKernel(1e-6, (1e-12, 1e5)) * peer.DotProduct(1.0, "fixed") + season + peer.WhiteKernel(0.04)

    def tuned(y):
        return jlr.tune(model, years[:60].astype(dtype), y, tolerance=0.01)

    tuned = jax.jit(tuned) if is_compiled else tuned
    for _ in range(3):
        y = (truth[:60] + 0.1 * rng.normal(size=60)).astype(dtype)
        theirs = GaussianProcessRegressor(kernel).fit(years[:60, None], y.astype(float))
        ours = tuned(y)
        assert ours.log_evidence > theirs.log_marginal_likelihood_value_ - 1
        forecast = jlr.predict_mean(jlr.condition(ours.model, years[:60].astype(dtype), y), years[60:].astype(dtype))
        assert np.sqrt(np.mean(np.square(forecast - truth[60:]))) < 0.25


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.slow
def test_a_step_to_where_the_evidence_is_nan_is_taken_back(x64, rng, is_compiled):
    x = np.linspace(0, 1, 30)
    y = np.log(x + 0.05) + 0.01 * rng.normal(size=30)
    model = jlr.Model(Function(lambda shift, x: jnp.log(x + shift), 0.3))

    def tuned(y):
        return jlr.tune(model, x, y, trainable=["alpha", "beta", "basis.params"])

    result = jax.jit(tuned)(y) if is_compiled else tuned(y)
    assert result.converged and result.model.basis.params == pytest.approx(0.05, rel=0.05)


def test_labels_are_checked_where_no_start_is_searched_for():
    model, x = jlr.Model(Periodic(1.0, 1.0)), np.linspace(0, 1, 10)
    for y, weight, message in (
        (np.where(np.arange(10) == 3, np.nan, x), np.ones(10), "Row 3"),
        (x, np.zeros(10), "at least one row"),
        (1e-21 * x, np.ones(10), "labels are so small"),
    ):
        with pytest.raises((ValueError, jlr.NumericalError), match=message):
            jlr.tune(model, x, y, sample_weight=weight, trainable=["kernel.period"])


@pytest.mark.parametrize(
    "component", [Matern(ONES), RBF(np.mgrid[:1:4j, :1000:3j].reshape(2, -1).T, ONES)], ids=["kernel", "basis"]
)
@pytest.mark.long
def test_every_driver_finds_the_same_optimum_on_sharded_rows(x64, rng, component):
    x = rng.random((48, 2))
    y = wave_and_slope(x) + 0.05 * rng.normal(size=48)
    rows = x * [1, 1e3], y
    sharded = jax.device_put(
        rows, NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), PartitionSpec("rows"))
    )
    model = jlr.Model(component)
    expected = float(jlr.tune(model, *rows).log_evidence)
    for result in (
        jlr.tune(model, *sharded),
        jax.jit(jlr.tune)(model, *sharded),
        jlr.tune(model, *sharded, optimizer=optax.adam(0.05), max_steps=3000, tolerance=1e-3),
    ):
        assert result.converged and result.log_evidence == pytest.approx(expected, abs=0.05)
