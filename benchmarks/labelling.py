"""The scorecard's jobs on classes, all on the embeddings of Banking77's sentences.

Picks are judged by a logistic regression that is trained on them. The baseline picks by that regression too.
"""

import functools

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

import jaxlinreg as jlr

from .campaigns import Suggested
from .measure import data_file
from .sweeps import not_in


@functools.cache
def sentences():
    """Returns embeddings of about unit length, and each sentence's intent as text."""
    with np.load(data_file("large/banking77.npz")) as file:
        return file["x"].astype(np.float32) / 400, file["names"][file["label"]]


def trained(x, y):
    return LogisticRegression(C=100, max_iter=300).fit(x, y)


def campaign(learner, x, y, rows, k, aim):
    """Returns the labelled rows after three more batches. The baseline takes the least margins, or the likeliest."""
    for _ in range(3):
        is_free = not_in(rows, len(x))
        if learner is Suggested:
            picks = jlr.suggest(x[rows], y[rows], x, k, aim=aim, mask=is_free).indices
        else:
            chances = trained(x[rows], y[rows]).predict_proba(x)
            costs = np.diff(np.sort(chances)[:, -2:])[:, 0] if aim == "classify" else -chances[:, 1]
            picks = np.argsort(np.where(is_free, costs, np.inf))[:k]
        rows = np.append(rows, picks)
    return rows


def shuffled(seed, is_one_class):
    """Returns the pool's inputs and labels, those of the test rows, and 200 random rows with two of any one class."""
    x, y = sentences()
    rng = np.random.default_rng(seed)
    if is_one_class:
        y = y == rng.choice(np.unique(y))
    test, pool = np.split(rng.permutation(len(y)), [len(y) // 3])
    first = np.union1d(np.arange(200), np.flatnonzero(y[pool])[:2]) if is_one_class else np.arange(200)
    return x[pool], y[pool], x[test], y[test], first


def many_classes(learner, seed):
    x, y, test_x, test_y, first = shuffled(seed, is_one_class=False)
    rows = campaign(learner, x, y, first, 200, "classify")
    return {"accuracy": trained(x[rows], y[rows]).score(test_x, test_y)}


def one_class(learner, seed):
    x, y, test_x, test_y, first = shuffled(seed, is_one_class=True)
    rows = campaign(learner, x, y, first, 50, "classify")
    return {"F1": f1_score(test_y, trained(x[rows], y[rows]).predict(test_x))}


def hunt(learner, seed):
    x, y, _, _, first = shuffled(seed, is_one_class=True)
    return {"hits": y[campaign(learner, x, y, first, 25, aim=True)[len(first) :]].sum()}


def new_classes(learner, seed):
    """Counts the classes in 100 picks, of six that 400 random labels lack. The baseline picks at random."""
    x, y = sentences()
    rng = np.random.default_rng(seed)
    is_new = np.isin(y, rng.choice(np.unique(y), 6, replace=False))
    rows = rng.permutation(np.flatnonzero(~is_new))[:400]
    picks = jlr.suggest(x[rows], y[rows], x, 100).indices if learner is Suggested else rng.permutation(len(y))[:100]
    return {"classes found": len(np.unique(y[picks][is_new[picks]]))}
