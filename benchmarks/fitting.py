"""Fitting and tuning: 200,000 × 256, well conditioned, in float64."""

import resource
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import cholesky, solve_triangular

import jaxlinreg as jlr

from .measure import (
    Row,
    Run,
    Unavailable,
    compile_for,
    compiled,
    first_call,
    in_new_process,
    peer,
    run,
    slow_down,
    speed_up,
    timed,
)
from .sweeps import rms

M = 256


def weights_and_errors(x, y):
    fit = jlr.least_squares(jlr.basis.Identity(), x, y)
    return fit.weights, fit.standard_errors


def our_evidence(width, centers, x, y):
    return jlr.log_evidence(jlr.Model(jlr.basis.RBF(centers, width), beta=25.0), x, y)


def textbook_evidence(width, centers, x, y):
    x, centers = x / width, centers / width
    phi = jnp.exp(x @ centers.T - (x * x).sum(1)[:, None] / 2 - (centers * centers).sum(1) / 2)
    lower = jnp.linalg.cholesky(jnp.eye(M) + 25 * phi.T @ phi)
    mean = 25 * jax.scipy.linalg.cho_solve((lower, True), phi.T @ y)
    misfit = 25 * jnp.square(y - phi @ mean).sum() + mean @ mean
    return (len(y) * jnp.log(25 / (2 * jnp.pi)) - misfit) / 2 - jnp.log(jnp.diagonal(lower)).sum()


def linear_rows(n, rng):
    x = rng.normal(size=(n, M))
    y = x @ rng.normal(size=M) + rng.normal(size=n)
    ours = run(weights_and_errors, x, y, repeats=5)
    name = "`least_squares` with standard errors"
    seconds, solution = timed(lambda: np.linalg.lstsq(x, y)[0])
    np.testing.assert_allclose(ours.result[0], solution, atol=1e-9)
    yield speed_up(name, ours, "`numpy.linalg.lstsq`", seconds, 4)
    models = peer("sklearn.linear_model", "scikit-learn")
    yield speed_up(name, ours, "`Ridge`, weights only", timed(lambda: models.Ridge(fit_intercept=False).fit(x, y))[0])
    try:
        ols = peer("statsmodels.api", "statsmodels").OLS
        yield speed_up(name, ours, "statsmodels `OLS`", timed(lambda: ols(y, x).fit().bse, 1)[0])
    except Unavailable as reason:
        yield Row(name, ours, f"statsmodels: {reason}", 0, "")
    tuning = run(lambda x, y: jlr.tune(jlr.Model(jlr.basis.Identity()), x, y), x, y, repeats=5)
    seconds, other = timed(lambda: models.BayesianRidge(fit_intercept=False).fit(x, y), 2)
    np.testing.assert_allclose(tuning.result.model.beta, other.alpha_, rtol=1e-3)
    yield speed_up("`tune` α and β", tuning, "`BayesianRidge`", seconds, 8)


def evidence_rows(n, rng):
    x = rng.random((n, 8))
    arguments = np.full(8, 0.5), rng.random((M, 8)), x, np.sin(3 * x).sum(1) + 0.2 * rng.normal(size=n)
    ours, plain = (run(jax.value_and_grad(fn), *arguments) for fn in (our_evidence, textbook_evidence))
    np.testing.assert_allclose(ours.result[1], plain.result[1], rtol=1e-5)
    yield speed_up("evidence and its gradient in 8 RBF widths", ours, "plain autodiff", plain.seconds, 1)
    against = f"plain autodiff {plain.scratch_gb:.2f} GB"
    yield Row("its temporaries", None, against, ours.scratch_gb, "{:.3f} GB", at_most=0.2)
    taller = [jax.ShapeDtypeStruct((10 * n, *array.shape[1:]), float) for array in arguments[2:]]
    scratch = compile_for(jax.value_and_grad(our_evidence), *arguments[:2], *taller)[2]
    yield Row("its temporaries at ten times the rows", None, "", scratch, "{:.3f} GB", at_most=0.2)


def large_fit(n):
    """Run in a new process, so that its peak of memory is its own."""
    x = np.random.default_rng(0).random((n + 4000, 8), dtype=np.float32)
    y = np.sin(3 * x).prod(1) + 0.02 * np.random.default_rng(1).normal(size=len(x))
    run = first_call(lambda: jlr.fit(x[:n], y[:n]))
    run.scratch_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    one_row = compiled(lambda: jlr.predict(run.result, x[-1:]), 5)
    errors = [rms(jlr.predict_mean(belief, x[n:]) - y[n:]) for belief in (run.result, jlr.fit(x[:4000], y[:4000]))]
    run.result = errors
    one_row.result = None
    return run, one_row


def fit_rows(shrink):
    ours, one_row = in_new_process(large_fit, n := 4000 // shrink)
    matrix = np.eye(n) + 1
    seconds, lower = timed(lambda: cholesky(matrix, lower=True))
    whole = Run(ours.seconds + ours.compile_seconds, 0, 0, None)
    yield slow_down("`fit`, 4,000 × 8, with compiling", whole, "SciPy's Cholesky factor", seconds, 25)
    seconds = timed(lambda: solve_triangular(lower, matrix[0], lower=True))[0]
    yield slow_down("one row's prediction from it", one_row, "SciPy's triangular solve", seconds, 5)
    ours = in_new_process(large_fit, 100_000 // shrink)[0]
    yield Row("`fit`, 100,000 × 8", ours, "", ours.seconds, "{:.1f} s", at_most=600)
    yield Row("its process's peak of memory", None, "", ours.scratch_gb, "{:.2f} GB", at_most=4)
    yield Row("its error", None, f"4,000 labels {ours.result[1]:.4f}", ours.result[0], "{:.4f}", at_most=ours.result[1])
    for n, d in ((130, 8), (100, 4096)):
        x = np.random.default_rng(0).random((n, d), dtype=np.float32)
        y = np.sin(3 * x[:, :8]).sum(1)
        seconds = timed(lambda x=x, y=y: jlr.fit(x, y))[0]
        yield Row(f"`fit`, {n} × {d:,}, float32", None, "", seconds, "{:.2f} s", at_most=1)
    with tempfile.TemporaryDirectory() as folder:
        jlr.save(path := Path(folder) / "belief", jlr.fit(x, y))
        yield Row("its file", None, "", path.stat().st_size / 1e6, "{:.1f} MB", at_most=10)


def rows(shrink):
    yield from fit_rows(shrink)
    with jax.enable_x64(True):
        yield from evidence_rows(200_000 // shrink, np.random.default_rng(0))
        yield from linear_rows(200_000 // shrink, np.random.default_rng(0))
