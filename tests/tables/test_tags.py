"""Several labels on a row, in each form that people hold them."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

import jaxlinreg as jlr

X = np.random.default_rng(0).random((40, 2))
POOL = np.random.default_rng(1).random((60, 2))
TAGS = [["right"] * bool(u > 0.5) + ["high"] * bool(v > 0.5) + ["corner"] * bool(u + v > 1.3) for u, v in X]
BINARIZER = MultiLabelBinarizer().fit(TAGS)
FLAGS = BINARIZER.transform(TAGS)
FORMS = {
    "lists": TAGS,
    "tuples": tuple(map(tuple, TAGS)),
    "sets": list(map(set, TAGS)),
    "pandas": pd.Series(TAGS),
    "pandas in another order": pd.Series(map(frozenset, TAGS))[::-1],
    "frame": pd.DataFrame({"tags": TAGS}),
    "dict": {"tags": TAGS},
    "arrow": pa.array(TAGS),
    "polars": pl.Series(TAGS, dtype=pl.List(pl.String)),
}
NUMBERED = {
    "sparse matrix": sparse.csr_matrix(FLAGS),
    "sparse array": sparse.coo_array(FLAGS.astype(bool)),
    "positions": [np.flatnonzero(row).tolist() for row in FLAGS],
}


def probabilities(belief):
    return np.asarray(jlr.classify(belief, POOL).probabilities)


@pytest.mark.slow
def test_every_form_of_tags_fits_as_scikit_learns_indicators_do():
    expected = probabilities(jlr.fit(X, FLAGS, classes=True))
    for name, y in FORMS.items():
        belief = jlr.fit(pd.DataFrame(X), y)
        np.testing.assert_array_equal(probabilities(belief), expected, name)
        assert list(jlr.classify(belief, POOL).classes) == list(BINARIZER.classes_)
    for name, y in NUMBERED.items():
        np.testing.assert_array_equal(probabilities(jlr.fit(X, y, classes=True)), expected, name)


@pytest.mark.slow
def test_tags_are_searched_for_and_update_a_belief():
    table = pd.DataFrame(FLAGS, columns=BINARIZER.classes_)
    for aim in ("classify", "corner"):
        picks, expected = (jlr.suggest(X, y, POOL, 3, aim=aim).indices for y in (TAGS, table))
        np.testing.assert_array_equal(picks, expected)
    belief = jlr.fit(X, TAGS)
    expected = probabilities(jlr.condition(belief, X, FLAGS))
    for y in (TAGS, FORMS["sets"], FORMS["pandas"], NUMBERED["sparse matrix"]):
        np.testing.assert_array_equal(probabilities(jlr.condition(belief, X, y)), expected)
    with pytest.raises(jlr.diagnostics.RowError, match="Row 1 of y has the class 'low', which was not fitted"):
        jlr.condition(belief, X[:2], [{"high"}, {"low"}])


@pytest.mark.slow
def test_nested_lists_of_one_class_each_are_a_column_and_not_tags():
    sides = np.where(X[:, 0] > 0.5, "right", "left")
    assert jlr.classify(jlr.fit(X, sides[:, None].tolist()), X).label.shape == (40,)


@pytest.mark.parametrize(
    ("y", "classes", "message"),
    [
        ([["a"], None, ["b"]], None, "Row 1 of y is None, where other rows have a list"),
        ([set(), set(), set()], True, "No row of y has a tag"),
        ([[1, 2], [3], [1]], None, "If y holds each row's tags, pass classes=True"),
        ([[1.5, 2.5], [3.5, "n/a"], [4.5, 5.5]], None, "Row 1 of y is the text 'n/a'"),
        (pd.Series([[0, 1], [1, 0], [1, 1]]), True, "vector of true and false.*np.stack"),
    ],
)
def test_what_only_looks_like_tags_is_refused(y, classes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jlr.fit(X[:3], y, classes=classes)


def test_a_backtest_does_not_keep_just_the_first_tag_of_each_row():
    with pytest.raises(ValueError, match="one class for each row"):
        jlr.diagnostics.backtest(jax.random.key(0), jlr.fit, X, TAGS, initial=10, batch_size=2)
