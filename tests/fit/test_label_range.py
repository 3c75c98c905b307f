"""fit(label_range=): which results are clipped, and which are not."""

import pickle

import jax
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.criteria import Requirement, UpperBound

X = np.linspace(1, 5, 20)
Y = (105 - 22 * X + np.random.default_rng(0).normal(size=20)).clip(0, 100)
# The line is above 100 at the first of these, and below 0 at the last.
ASKED = np.array([-1.0, 3.0, 7.0])


@pytest.fixture(scope="module")
def free():
    return jlr.fit(X, Y, model="linear")


@pytest.fixture(scope="module")
def bounded():
    return jlr.fit(X, Y, model="linear", label_range=(0, 100))


def assert_is_clipped(actual, unclipped):
    assert unclipped[0] > 100 and unclipped[-1] < 0
    np.testing.assert_allclose(actual, np.clip(unclipped, 0, 100), 1e-5)


@pytest.mark.long
def test_a_process_keeps_its_range_wherever_it_goes(dtype, tmp_path):
    y = 105 - 20 * X + np.random.default_rng(0).normal(size=20)
    free, bounded = (jlr.fit(X, y, label_range=ends) for ends in (None, (0, 100)))
    expected, actual = (jlr.predict(belief, ASKED) for belief in (free, bounded))
    assert_is_clipped(actual.mean, expected.mean)
    np.testing.assert_array_equal(actual.variance, expected.variance)
    np.testing.assert_array_equal(actual.latent_variance, expected.latent_variance)

    def loaded(belief):
        jlr.save(tmp_path / "fit", belief)
        return jlr.load(tmp_path / "fit")

    changes = [
        loaded,
        lambda belief: pickle.loads(pickle.dumps(belief)),
        lambda belief: jlr.condition(belief, [2.0, 4.0], [66.0, 24.0]),
        lambda belief: loaded(belief.to_weights()),
    ]
    for change in changes:
        assert_is_clipped(jlr.predict_mean(change(bounded), ASKED), jlr.predict_mean(change(free), ASKED))


def test_means_are_clipped_under_jit_and_a_fault_is_not_hidden(free, bounded):
    for mean in (jlr.predict_mean, lambda belief, x: jlr.predict(belief, x).mean):
        assert_is_clipped(jax.jit(mean)(bounded, ASKED), mean(free, ASKED))
        assert np.isnan(jax.jit(mean)(bounded, np.array([1.0, 2.0, np.inf]))).all()
    slopes = jax.grad(lambda x: jlr.predict_mean(bounded, x).sum())(ASKED)
    np.testing.assert_allclose(slopes, [0, np.polyfit(X, Y, 1)[0], 0], 0.01)


def test_a_left_out_mean_is_clipped_as_a_prediction_is(free, bounded):
    unclipped = jlr.leave_one_out(free.model, X, Y).mean
    assert unclipped.min() < 0
    np.testing.assert_allclose(jlr.leave_one_out(bounded.model, X, Y).mean, unclipped.clip(0), 1e-5)


@pytest.mark.slow
def test_joint_gaussians_draws_and_criteria_are_not_clipped(free, bounded):
    def results(belief):
        draws = jlr.sample_functions(jax.random.key(0), belief, 2)(ASKED)
        return jlr.predict_joint(belief, ASKED).mean, draws, jlr.score(belief, ASKED, criterion=UpperBound(1.0))

    for actual, expected in zip(results(bounded), results(free), strict=True):
        assert actual.min() < 0
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_fresh_labels_are_not_taken_for_seen_ones_where_every_mean_is_clipped(bounded):
    x = np.array([6.0, 7.0, 8.0])
    posterior = jlr.condition(bounded.model, x, [-20.0, -40.0, -60.0])
    assert np.isfinite(jlr.log_evidence(posterior, x, [-25.0, -45.0, -65.0]))
    with pytest.raises(ValueError, match="these rows already"):
        jlr.log_evidence(posterior, x, [-20.0, -40.0, -60.0])


def test_the_chance_of_a_requirement_comes_from_the_unclipped_mean(free, bounded):
    expected, actual = (Requirement(belief, above=0.5).log_chance(ASKED) for belief in (free, bounded))
    assert expected[-1] < -10
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_a_backtest_that_centres_the_labels_does_not_clip_them(free, bounded):
    plan = {"initial": 8, "batch_size": 2, "rounds": 1, "repeats": 2, "criteria": [UpperBound(1.0)], "center": True}
    expected, actual = (
        jlr.diagnostics.backtest(jax.random.key(0), belief.model, X, Y, **plan) for belief in (free, bounded)
    )
    np.testing.assert_array_equal(actual.errors["random"], expected.errors["random"])


def test_each_output_has_its_own_range_with_an_open_side():
    y = {"free": Y, "floor": Y, "ceiling": Y}
    belief = jlr.fit(X, y, model="linear", label_range={"floor": (0, None), 2: (None, 100)})
    free, floor, ceiling = np.asarray(jlr.predict(belief, ASKED).mean).T
    assert free.min() < 0 and free.max() > 100
    np.testing.assert_allclose([floor, ceiling], [free.clip(0), free.clip(None, 100)], 1e-5)


@pytest.mark.slow
def test_a_model_that_is_fitted_again_does_not_bring_its_range(bounded):
    assert jlr.predict_mean(jlr.fit(X, Y - 50, model=bounded.model), [5.0])[0] < -40
    assert jlr.suggest(X, Y - 50, [5.5], 1, model=bounded.model).prediction[0] < -40


def test_labels_outside_the_range_and_wrong_ranges_are_refused():
    with pytest.raises(jlr.diagnostics.RowError, match="outside 0 to 75") as caught:
        jlr.fit(X, Y, label_range=(0, 75))
    assert caught.value.rows == np.flatnonzero(Y > 75).tolist()
    for ends in [(100, 0), (None, None), 100, {"yield": (0, 100)}]:
        with pytest.raises(ValueError, match="label_range"):
            jlr.fit(X, Y, label_range=ends)
    with pytest.raises(ValueError, match="these labels are classes"):
        jlr.fit(X, ["a", "b"] * 10, label_range=(0, 1))
