"""The sketch of a process, by which a large pool is screened."""

import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg._suggest.screening.sketch import Sketch


@pytest.mark.slow
def test_the_exact_mean_has_labels_that_came_after_a_fit_to_many(x64, rng):
    x, later, pool = rng.random((200, 2)), 1 + rng.random((20, 2)), 2 * rng.random((300, 2))
    fitted = jlr.fit(x, np.sin(4 * x).sum(1) + 0.1 * rng.normal(size=200), n_centers=64)
    for belief in (fitted, jlr.condition(fitted, later, np.full(20, 5.0))):
        means, _ = Sketch.of(belief, pool, seed=0).with_exact_mean().moments(pool)
        np.testing.assert_allclose(means, jlr.predict_mean(belief, pool), atol=1e-6)
