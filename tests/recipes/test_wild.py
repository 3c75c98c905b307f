"""Labels that the inputs cannot explain are left out, and those that they can are kept."""

import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.diagnostics import LabelWarning, suspect_labels

from ..problems import problem, truth

pytestmark = pytest.mark.filterwarnings("error::jaxlinreg.diagnostics.LabelWarning")


def error(belief, asked):
    return np.sqrt(np.mean(np.square(np.asarray(jlr.predict_mean(belief, asked)) - truth(asked))))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("wild", [[-999], [-999] * 6, [1e27], [8], [1e6, 300, -20]], ids=str)
def test_wild_labels_are_named_and_do_little_harm(wild, seed):
    x, y, asked = problem(seed)
    rows = 3 * np.arange(len(wild)) + 2
    clean = error(jlr.fit(np.delete(x, rows, 0), np.delete(y, rows)), asked)
    y[rows] = wild
    with pytest.warns(LabelWarning, match="cannot explain") as caught:
        belief = jlr.fit(x, y)
    assert caught[0].message.rows == rows.tolist() and error(belief, asked) < 1.2 * clean


def test_one_is_found_among_more_labels_than_are_factored_and_by_a_polynomial():
    x, y, asked = problem(n=250)
    y[[7, 200]] = -999
    for options in ({"n_centers": 100}, {"model": "quadratic"}):
        with pytest.warns(LabelWarning, match=r"Rows \[7, 200\]"):
            assert error(jlr.fit(x, y, **options), asked) < 0.2


@pytest.mark.parametrize("seed", range(4))
def test_jumps_and_true_extremes_are_kept(seed):
    x, _, _ = problem(seed)
    for y in (30 + 60 * (x[:, 0] > 0.7) + 5 * x[:, 1], 1 + 99 * (x[:, 0] > 0.85), np.exp(4 * x.sum(1))):
        assert np.abs(jlr.predict_mean(jlr.fit(x, y), x) - y)[y.argmax()] < 0.5 * y.max()


def test_both_sides_of_a_jump_get_picks():
    x, _, pool = problem()
    is_high = x[:, 0] > 0.7
    y = {"gain": 30 + 60 * is_high + 5 * x[:, 1], "loss": 1 + 99 * is_high + x[:, 1]}
    new = jlr.suggest(x, y, pool, 8, aim={"gain": "maximize", "loss": "minimize"})
    assert 0 < (new.x[:, 0] > 0.7).sum() < 8 and "failed" not in str(new.strategy)


def test_a_search_doubts_a_wild_best_unless_its_noise_is_given():
    x, y, pool = problem()
    y[3] = 100
    np.testing.assert_array_equal(jlr.suggest(x, y, pool, 4, aim="maximize", noise=0.05).best.x, x[3])
    with pytest.warns(LabelWarning, match=r"Rows \[3\]"):
        assert jlr.suggest(x, y, pool, 4, aim="maximize").best.prediction < 2.2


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
