"""The examples for researchers run as a reader would run them, and what they print holds."""

import re

import jax
import numpy as np
import pytest
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern

from examples import compare_acquisitions

from . import test_docs
from .reference import ROOT

script = test_docs.script


def numbers_after(name, output):
    """Return the numbers in the row of a printed table that begins with this name."""
    (row,) = (line.removeprefix(name) for line in output.splitlines() if line.startswith(name))
    return np.array(re.findall(r"-?\d+\.\d+", row), float)


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG") and path.stat().st_size > 10_000


@pytest.mark.long
def test_mauna_loa_has_the_evidence_and_the_forecast_of_scikit_learn(script, tmp_path):
    output = script(ROOT / "examples" / "mauna_loa.py")
    for name, tolerance in (("Log evidence", 1.0), ("Forecast", 0.5), ("Its standard deviation", 0.2)):
        ours, theirs = numbers_after(name, output)
        assert abs(ours - theirs) < tolerance, name
    assert is_picture(tmp_path / "mauna_loa.png")


@pytest.mark.long
def test_cheap_labels_lower_the_error_for_the_same_cost(script, tmp_path):
    output = script(ROOT / "examples" / "two_fidelities.py", tmp_path / "given.png", "--seeds", "1")
    with_both, dear_alone = (numbers_after(f"{name}, median", output) for name in ("both fidelities", "dear alone"))
    assert with_both[-1] < dear_alone[-1] / 2
    assert dear_alone[-1] < dear_alone[0]
    assert is_picture(tmp_path / "given.png")


@pytest.mark.long
def test_every_acquisition_function_beats_random_rows(script, tmp_path):
    output = script(ROOT / "examples" / "compare_acquisitions.py", "--seeds", "100")
    # Each of these draws from the prior is shuffled, so its first rows are a random search.
    rng = np.random.default_rng(0)
    root = np.linalg.cholesky(Matern(0.2, nu=2.5)(np.asarray(compare_acquisitions.POOL, float)))
    truths = rng.permuted(rng.normal(size=(2000, len(root))) @ root.T, axis=1)
    at_first, at_random = (truths.max(1) - truths[:, :count].max(1) for count in (3, 33))

    for name in compare_acquisitions.CRITERIA:
        means, errors = numbers_after(name, output).reshape(-1, 2).T
        assert errors[0] == pytest.approx(at_first.std() / 100**0.5, rel=0.3)
        assert abs(means[0] - at_first.mean()) < 4 * errors[0]
        assert (np.diff(means) <= 0).all() and 0 <= means[-1] < at_random.mean() / 3
    assert is_picture(tmp_path / "compare_acquisitions.png")


@pytest.mark.slow
def test_a_search_by_the_users_criterion_picks_as_a_loop_over_scikit_learn_does(rng):
    pool = np.asarray(compare_acquisitions.POOL, float)
    labels = np.cos(pool @ rng.normal(0, 5, (2, 8)) + rng.uniform(0, 7, 8)).sum(1) / 2
    first_rows = rng.choice(len(pool), compare_acquisitions.N_FIRST, replace=False)
    picks = jax.jit(compare_acquisitions.search, static_argnums=0)(
        compare_acquisitions.ProbabilityOfImprovement, first_rows, labels
    )

    process = GaussianProcessRegressor(Matern(0.2, nu=2.5), alpha=compare_acquisitions.NOISE**2, optimizer=None)
    rows = first_rows.tolist()
    for pick in picks.tolist():
        mean, deviation = process.fit(pool[rows], labels[rows]).predict(pool, return_std=True)
        scores = norm.logcdf(mean, mean[rows].max(), deviation)
        scores[rows] = -np.inf
        # Rows of a grid can tie, so the scores are compared and not the positions.
        assert scores[pick] == pytest.approx(scores.max(), rel=1e-2, abs=1e-3)
        rows.append(pick)
    assert len(rows) == compare_acquisitions.N_FIRST + compare_acquisitions.N_STEPS
