"""The mean of more labels than are factored, against the dense formula."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxlinreg as jlr
from jaxlinreg._arrays.inputs import LabelledRows
from jaxlinreg._inference.process import iterative, preconditioner
from jaxlinreg.kernels import Matern

N_ROWS, N_HELD_OUT = 1500, 100


def kernel(a, b):
    r = 5**0.5 * cdist(a, b)
    return (1 + r + r * r / 3) * np.exp(-r)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, x64):
    monkeypatch.setattr(iterative, "_FACTORED_ROWS", 64)
    for module in (iterative, preconditioner):
        monkeypatch.setattr(module, "BLOCK_ROWS", 128)


def solved(rng, noise):
    """Two outputs, whose rows differ in their noise. Also returns the steps that it took."""
    x, scale = rng.random((N_ROWS, 3)), rng.uniform(0.5, 2, N_ROWS)
    y = np.sin(4 * x[:, :2] + 3 * x[:, 2:]) + noise * scale[:, None] ** 0.5 * rng.normal(size=(N_ROWS, 2))
    steps = []
    with jlr.diagnostics.listening(lambda *_: steps.append(1)):
        means = iterative.solve_posterior_means(
            jlr.Model(Matern(1.0), beta=noise**-2), LabelledRows(x, y, None, scale), N_HELD_OUT
        )
    return x, y, scale, means, len(steps)


@pytest.mark.parametrize("noise", [0.1, 1e-3])
def test_both_means_are_the_dense_ones_after_a_few_steps(rng, noise):
    x, y, scale, means, n_steps = solved(rng, noise)
    asked = rng.random((300, 3))
    truth = np.sin(4 * asked[:, :2] + 3 * asked[:, 2:])
    for mean, n in zip(means, (N_ROWS, N_ROWS - N_HELD_OUT), strict=True):
        exact = kernel(asked, x[:n]) @ np.linalg.solve(kernel(x[:n], x[:n]) + noise**2 * np.diag(scale[:n]), y[:n])
        error = np.hypot(np.std(exact - truth), noise)
        assert np.std(kernel(asked, x) @ mean.dual - exact) < 0.2 * error
        assert not mean.dual[n:].any()
    # With no preconditioner, the smaller noise takes over a hundred.
    assert n_steps < 30


def test_it_warns_where_the_steps_run_out(rng, monkeypatch):
    monkeypatch.setattr(iterative, "_MOST_STEPS", 1)
    with pytest.warns(jlr.ConvergenceWarning, match="may still be off"):
        solved(rng, 1e-3)
