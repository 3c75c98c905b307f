"""Class labels, in fit, classify and suggest."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import jaxlinreg as jlr

from ..problems import CLASSES, DISTANCES, NAMES, POOL, problem, suggested

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.long
def test_picks_for_a_rare_class_are_near_its_boundary():
    shares, distances = [], []
    for seed in range(100, 104):
        x = np.random.default_rng(seed).normal(size=(8000, 8))
        picks = jlr.suggest(x[:200], x[:200, 0] > 2, x, 20, aim="classify").x
        shares.append(np.mean(picks[:, 0] > 2))
        distances.append(np.abs(picks[:, 0] - 2))
    assert np.median(distances) < 0.5 and 0.3 < np.mean(shares) < 0.7


@pytest.mark.parametrize("n_classes", [30, 120])
@pytest.mark.slow
def test_probabilities_are_near_the_accuracy_with_one_label_for_each_class(n_classes, rng):
    centres = rng.normal(size=(n_classes, 32))
    x, asked = centres + 0.2 * rng.normal(size=(2, n_classes, 32))
    found = jlr.classify(jlr.fit(x, np.arange(n_classes), classes=True), asked)
    assert (found.label == np.arange(n_classes)).all() and found.probabilities.max(1).mean() > 0.8


def test_a_classifiers_findings_are_a_report():
    x, y, _ = problem()
    sides = np.where(y > 1, "high", "low")
    found = jlr.diagnostics.findings(jlr.fit(x, sides), x, sides)
    assert float(found.summary["Accuracy"].split("%")[0]) > 80
    assert "Accuracy" in jlr.diagnostics.report([found]) and "Accuracy" in jlr.diagnostics.as_text(found)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (CLASSES.tolist(), None),
        (pd.Series(pd.Categorical(7 * DISTANCES.argmin(1))), None),
        (DISTANCES.argmin(1), True),
        (pd.array(CLASSES == "ant", "boolean"), True),
    ],
    ids=["text", "categorical", "integers", "booleans"],
)
@pytest.mark.slow
def test_every_kind_of_label_is_classified_in_its_own_terms(labels, classes):
    found = jlr.classify(jlr.fit(POOL[:60], labels[:60], classes=classes), POOL)
    assert np.mean(found.label == np.asarray(labels)) > 0.88 and set(found.classes) == set(labels)
    np.testing.assert_allclose(found.probabilities.sum(1), 1, rtol=1e-5)


@pytest.mark.parametrize("model", ["smooth", jlr.Model(jlr.basis.Polynomial(2))], ids=["kernel", "basis"])
def test_probabilities_are_calibrated_on_noisy_classes(rng, model):
    labels = NAMES[(DISTANCES + 0.15 * rng.normal(size=(1000, 3))).argmin(1)]
    found = jlr.classify(jlr.fit(POOL[:500], labels[:500], model=model), POOL[500:])
    assert found.probabilities.max(1).mean() == pytest.approx(np.mean(found.label == labels[500:]), abs=0.05)


@pytest.mark.slow
def test_tags_are_calibrated_on_a_basis(dtype, rng):
    x = rng.normal(size=(1300, 3)).astype(dtype)
    tags = x + 0.3 * rng.normal(size=x.shape) > 0.8
    found = jlr.classify(jlr.fit(x[:300], tags[:300], classes=True, model=jlr.Model(jlr.basis.Linear())), x[300:])
    assert float(found.probabilities.mean()) == pytest.approx(tags.mean(), abs=0.03)
    assert np.mean(found.label == tags[300:]) > 0.9


def test_a_classifier_can_be_saved_conditioned_and_differentiated(tmp_path):
    jlr.save(tmp_path / "classes", jlr.fit(POOL[:60], CLASSES[:60]))
    first = jlr.load(tmp_path / "classes")
    more = jlr.condition(first, POOL[60:250], CLASSES[60:250])
    before, after = (np.mean(jlr.classify(own, POOL).label == CLASSES) for own in (first, more))
    assert before < after
    slope = jax.grad(lambda x: jlr.classify(more, x).probabilities[0, 1])(np.array([[0.5, 0.25]]))
    assert slope[0, 0] > 1
    with pytest.raises(ValueError, match="Row 1 of y has the class 'dog'.*fit again"):
        jlr.condition(first, POOL[:2], ["ant", "dog"])


def test_picks_are_unsure_and_apart_and_keep_their_limits():
    new = suggested(30, CLASSES, aim="classify")
    margins = np.diff(np.sort(DISTANCES)[:, :2]).ravel()
    assert np.median(margins[new.indices]) < 0.4 * np.median(margins)
    assert np.median(np.sort(cdist(new.x, new.x))[:, 1]) > 0.03
    assert (new.prediction == jlr.classify(new.belief, new.x).label).mean() > 0.9
    groups, cost = np.arange(1000) % 7, np.where(POOL[:, 0] > 0.6, 100, 1)
    limited = suggested(14, CLASSES, groups=groups, per_group=2, cost=cost, budget=20, pending=new.x)
    assert np.bincount(groups[limited.indices]).tolist() == [2] * 7 and cost[limited.indices].sum() == 14


@pytest.mark.slow
def test_one_class_or_none_gives_picks_that_spread_and_a_lone_label_is_kept():
    at_random = np.mean([cdist(POOL, rows).min(1).mean() for rows in np.split(POOL[:800], 50)])
    for x, y in ((POOL[:3], ["ant"] * 3), ([], [])):
        assert cdist(POOL, jlr.suggest(x, y, POOL, 16, aim="classify").x).min(1).mean() < 0.85 * at_random
    labels = pd.Categorical([*CLASSES[:59], "rare"], [*NAMES, "rare", "unseen"])
    found = jlr.classify(jlr.fit(np.vstack([POOL[:59], [2, 2]]), labels), [[2, 2], [0.2, 0.2]])
    assert found.label.tolist() == ["rare", "ant"] and found.probabilities[:, -1].max() < 0.1


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (["a", None, "b"], {}, "Row 1 of y has no class.*pending"),
        ([1, 2, 2.5], {"classes": True}, "Row 2 of y is 2.5, which is a quantity"),
        (["1.5", "n/a", "2.25"], {}, "Row 1 of y is the text 'n/a'"),
        (["a", "b", "a"], {"noise": 1}, "these are classes"),
        ([1, 2, 3], {"noise": [1, -1, 1]}, "Row 1 of noise"),
        ([1, 2, 3], {"missing": "drop"}, '"refuse" or "fill"'),
    ],
)
def test_bad_labels_name_the_row_and_the_way_forward(y, options, message):
    with pytest.raises(ValueError, match=message):
        jlr.fit([1.0, 2.0, 3.0], y, **options)


@pytest.mark.slow
def test_a_hunt_is_not_distracted_by_the_border_between_other_classes():
    hits = []
    for rng in map(np.random.default_rng, range(3)):
        x = rng.random((3000, 2))
        classes = np.where(x.sum(1) > 1.78, "hit", np.where(np.sin(12 * x[:, 0]) > 2 * x[:, 1] - 1, "a", "b"))
        new = jlr.suggest(x[:300], classes[:300], x[300:], 30, aim="hit")
        hits.append((classes[300:][new.indices] == "hit").sum())
    assert min(hits) >= 24 and set(jlr.classify(new.belief, x).label.tolist()) == {"a", "b", "hit"}
