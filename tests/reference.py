"""Dense float64 formulas that share no code with the library, and access to the published reference data."""

import os
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import blas
from scipy.spatial.distance import cdist

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

LINE_X = np.arange(100.0, 110.0)
LINE_Y = 2 * LINE_X + np.array([0.3, -0.2, 0.1, -0.4, 0.2, 0.3, -0.1, -0.3, 0.2, -0.1])


def shared(name):
    """A path in the reference folder. Its files belong to others, so they are not part of this repository."""
    if not (SHARED / name).exists():
        missing = pytest.fail if os.environ.get("JAXLINREG_REQUIRE_SHARED") else pytest.skip
        missing(f"needs ../shared/{name}")
    return SHARED / name


def table(name):
    data = np.loadtxt(shared(f"data/{name}.csv"), delimiter=",", skiprows=1)
    return data[:, :-1], data[:, -1]


def close(actual, expected, slack=1.0):
    """Equal to the precision of `actual`, relative to the largest expected entry."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    tolerance = slack * (2e-5 if actual.dtype == np.float32 else 1e-11)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def posterior(phi, y, prior_precision, beta, prior_mean=None):
    phi, y = np.asarray(phi, float), np.asarray(y, float)
    covariance = np.linalg.inv(prior_precision + beta * phi.T @ phi)
    pull = beta * phi.T @ y
    return covariance @ (pull if prior_mean is None else pull + prior_precision @ prior_mean), covariance


def variances(phi, precision):
    phi = np.asarray(phi, float)
    return np.einsum("ij,ji->i", phi, np.linalg.solve(precision, phi.T))


def trace_drops(phi, precision, beta, weighting):
    """How much each row would lower trace(weighting · covariance), by inverting once per row."""
    after = np.linalg.inv(precision + beta * phi[:, :, None] * phi[:, None, :])
    return np.einsum("ij,nji->n", weighting, np.linalg.inv(precision) - after)


def replay(phi, picks, precision, beta, scorer=variances, eligible=None, replace=False):
    """The score of each pick when it was made, and the best score that was on offer then."""
    phi, precision = np.asarray(phi, float), np.array(precision, float)
    free = np.ones(len(phi), bool) if eligible is None else np.array(eligible)
    chosen, best = [], []
    for pick in np.asarray(picks):
        assert free[pick]
        scores = scorer(phi, precision)
        chosen.append(scores[pick])
        best.append(scores[free].max())
        precision += beta * np.outer(phi[pick], phi[pick])
        free[pick] = replace
    return np.array(chosen), np.array(best)


def assert_greedy(selection, *args, tolerance=None, **options):
    chosen, best = replay(args[0], selection.indices, *args[1:], **options)
    tolerance = tolerance or (1e-3 if selection.scores.dtype == np.float32 else 1e-7)
    assert selection.ok
    np.testing.assert_allclose(chosen, best, rtol=tolerance)
    np.testing.assert_allclose(selection.scores, chosen, rtol=tolerance)


def process(kernel, x, y, noise, asked):
    """A Gaussian process's mean and covariance, for a kernel that is a NumPy function of two sets of rows."""
    x, y, asked = (np.asarray(own, float) for own in (x, y, asked))
    gain = np.linalg.solve(kernel(x, x) + noise * np.eye(len(x)), kernel(x, asked)).T
    return gain @ y, kernel(asked, asked) - gain @ kernel(x, asked)


def default_kernel(model, x):
    """The prior covariance of numeric inputs that the hyperparameters of `fit`'s model describe."""
    scaling, (constant, line, smooth) = model.kernel.kernel.basis, model.kernel.kernel.kernel.kernels
    z = (np.asarray(x, float) - np.asarray(scaling.shift)) / np.asarray(scaling.scale) / np.asarray(smooth.kernel.width)
    r = 5**0.5 * cdist(z, z)
    terms = float(line.variance) * z @ z.T, float(smooth.variance) * (1 + r + r * r / 3) * np.exp(-r)
    return (float(constant.variance) + sum(terms)) / float(model.alpha)


def assert_greedy_by_covariance(selection, mean, covariance, noise, scorer, eligible=None):
    """scorer(mean, covariance, noise) scores every row, and each pick is then observed."""
    covariance = covariance.copy()
    free = np.ones(len(mean), bool) if eligible is None else np.array(eligible)
    tolerance = 2e-3 if selection.scores.dtype == np.float32 else 1e-7
    for pick, score in zip(np.asarray(selection.indices), np.asarray(selection.scores), strict=True):
        scores = scorer(mean, covariance, noise)
        assert free[pick]
        np.testing.assert_allclose([score, scores[pick]], scores[free].max(), rtol=tolerance)
        column = covariance[pick] / np.sqrt(covariance[pick, pick] + noise)
        covariance = blas.dger(-1.0, column, column, a=covariance.T, overwrite_a=True).T
        free[pick] = False


def lcmd(phi, centres, k):
    """Largest cluster, maximum distance, from its definition."""
    phi, centres, picks, scores = np.asarray(phi, float), list(np.asarray(centres, float)), [], []
    for _ in range(k):
        free = np.setdiff1d(np.arange(len(phi)), picks)
        distances = np.square(phi[free, None] - np.array(centres or [0 * phi[0]])).sum(2)
        nearest, distance = distances.argmin(1), distances.min(1)
        farthest = np.where(nearest == np.bincount(nearest, distance).argmax(), distance, -1).argmax()
        picks.append(free[farthest])
        scores.append(distance[farthest])
        centres.append(phi[free[farthest]])
    return picks, scores


def finite_differences(fn, point, step=1e-6):
    point = np.asarray(point, float)
    moves = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = np.array([(np.asarray(fn(point + move)) - np.asarray(fn(point - move))) / (2 * step) for move in moves])
    return slopes.reshape(point.shape + slopes.shape[1:])
