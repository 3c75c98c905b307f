"""The labels that `suspect_labels` ranks first."""

import numpy as np

import jaxlinreg as jlr
from jaxlinreg.diagnostics import suspect_labels

from ..problems import problem


def test_the_most_doubtful_numbers_come_first_however_wild_another_is():
    x, y, _ = problem(n=100)
    belief = jlr.fit(x, y)
    y[[5, 50, 70]] += 1e4, 3, -0.6
    order = suspect_labels(belief, x, y)
    assert order[:3].tolist() == [5, 50, 70] and sorted(order) == list(range(100))


def test_labels_are_ranked_by_their_errors_over_their_known_noise(dtype, rng):
    x = rng.normal(size=(30, 2))
    noise_scale = rng.choice([0.01, 1, 100], 30)
    y = x @ [1, 2] + 0.5 * rng.uniform(-1, 1, 30) * noise_scale**0.5
    precision = np.linalg.inv(x @ x.T + np.diag(noise_scale))
    expected = np.abs(precision @ y) / precision.diagonal() ** 0.5
    model = jlr.Model(jlr.basis.Identity(), alpha=1.0, beta=1.0)
    order = suspect_labels(model, x.astype(dtype), y.astype(dtype), noise_scale=noise_scale)
    np.testing.assert_allclose(expected[order], np.sort(expected)[::-1], atol=1e-3)


def test_flipped_classes_come_first(rng):
    classes = rng.integers(4, size=200)
    x = 4 * np.eye(4)[classes] + rng.normal(size=(200, 4))
    classes[:8] = (classes[:8] + 1) % 4
    y = np.array(list("abcd"))[classes]
    assert (suspect_labels(jlr.fit(x, y), x, y)[:8] < 8).sum() >= 7


def test_several_outputs_count_by_their_most_doubtful_label():
    x, y, _ = problem()
    both = np.column_stack([y, -y])
    belief = jlr.fit(x, both)
    both[4, 1], both[9, 0] = both[4, 1] + 1, np.nan
    assert suspect_labels(belief, x, both)[0] == 4
