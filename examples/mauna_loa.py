"""Forecast the carbon dioxide at Mauna Loa with a kernel built from parts, and tune it beside scikit-learn.

The kernel is that of Rasmussen and Williams (2006, section 5.4.3). The measurements are Keeling and Whorf's, from the
Scripps Institution of Oceanography, in the copy that comes with statsmodels. It needs statsmodels, scikit-learn and
matplotlib.

The intervals are only as good as the kernel. This one lets the trend level off, whereas the true rise quickened, and
had passed 410 parts per million by 2020.
"""

import argparse
import time

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ExpSineSquared, RationalQuadratic, WhiteKernel
from statsmodels.datasets import co2

import jaxlinreg as jlr
from jaxlinreg import kernels

LAST_YEAR = 2020


def monthly_means():
    """Return the middle of each month that has measurements, in years, and their mean in parts per million."""
    ppm = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    return np.asarray(ppm.index.year + (ppm.index.month - 0.5) / 12), ppm.to_numpy()


def tune(x, y):
    trend = 50.0**2 * kernels.SquaredExponential(50.0)
    seasons = 2.0**2 * kernels.SquaredExponential(100.0) * kernels.Periodic(period=1.0, width=1.0)
    irregularities = 0.5**2 * kernels.RationalQuadratic(1.0)
    weather = 0.1**2 * kernels.SquaredExponential(0.1)
    # The period is known to be a year. Each term has its own variance, so alpha, which scales them all, is not needed.
    model = jlr.Model(
        trend + seasons + irregularities + weather, beta=1 / 0.1**2, prior_mean=y.mean(), fixed=["period", "alpha"]
    )
    return jax.block_until_ready(jlr.tune(model, x, y))


def tune_by_scikit_learn(x, y):
    """Tune the same model from the same values."""
    trend = 50.0**2 * RBF(50.0)
    seasons = 2.0**2 * RBF(100.0) * ExpSineSquared(1.0, periodicity=1.0, periodicity_bounds="fixed")
    irregularities = 0.5**2 * RationalQuadratic(1.0)
    weather = 0.1**2 * RBF(0.1)
    kernel = trend + seasons + irregularities + weather + WhiteKernel(0.1**2)
    return GaussianProcessRegressor(kernel).fit(x[:, None], y - y.mean())


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def draw(posterior, x, y):
    figure, (whole, close) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    whole.plot(x, y, "k.", markersize=1.5, label="monthly means")
    for ax, first_year in ((whole, x[-1]), (close, LAST_YEAR - 3)):
        years = np.linspace(first_year, LAST_YEAR, 600)
        forecast = jlr.predict(posterior, years)
        margin = 1.96 * np.sqrt(forecast.variance)
        ax.plot(years, forecast.mean, lw=1, label="forecast")
        ax.fill_between(years, forecast.mean - margin, forecast.mean + margin, alpha=0.25, lw=0, label="95% interval")
        ax.set(xlabel="year", ylabel="CO₂ (ppm)")

    functions = jlr.sample_functions(jax.random.key(0), posterior, 4)
    close.plot(years, functions(years).T, color="C1", lw=0.7)
    close.set(title="Four function draws, in the last three years", xticks=range(LAST_YEAR - 3, LAST_YEAR + 1))
    whole.set(title="Carbon dioxide at Mauna Loa")
    whole.legend()
    return figure


def main(picture):
    x, y = monthly_means()
    tuned, first_seconds = timed(tune, x, y)
    _, seconds = timed(tune, x, y)
    peer, peer_seconds = timed(tune_by_scikit_learn, x, y)

    posterior = jlr.condition(tuned.model, x, y)
    forecast = jlr.predict(posterior, np.array([LAST_YEAR], float))
    peer_mean, peer_deviation = peer.predict([[LAST_YEAR]], return_std=True)

    print(f"{f'Tuned on {len(x)} months':<44}{'jaxlinreg':>10}{'scikit-learn':>14}")
    for name, ours, theirs in (
        ("Log evidence", tuned.log_evidence, peer.log_marginal_likelihood_value_),
        ("Seconds to tune, with compiling", first_seconds, peer_seconds),
        ("Seconds to tune, once compiled", seconds, peer_seconds),
        (f"Forecast for the start of {LAST_YEAR}, in ppm", forecast.mean[0], y.mean() + peer_mean[0]),
        ("Its standard deviation", np.sqrt(forecast.variance[0]), peer_deviation[0]),
    ):
        print(f"{name:<44}{ours:>10.2f}{theirs:>14.2f}")
    draw(posterior, x, y).savefig(picture, dpi=90)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # The trend's variance is too large beside the noise's for float32.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="mauna_loa.png", help="where to write the picture")
    main(parser.parse_args().picture)
