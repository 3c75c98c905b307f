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
