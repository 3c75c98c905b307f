"""fit and suggest, with a Model of the caller's own."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxlinreg as jlr
from jaxlinreg.kernels import Kernel, Matern

MODEL = jlr.Model(Matern(np.ones(2)))


def wave_and_slope(x):
    return np.sin(4 * x[:, 0]) + x[:, 1]


@pytest.mark.slow
def test_the_inputs_units_do_not_matter(rng):
    x, asked = rng.random((40, 2)), rng.random((500, 2))
    y = wave_and_slope(x) + 0.05 * rng.normal(size=40)
    expected = jlr.predict_mean(jlr.fit(x, y, model=MODEL), asked)
    assert np.sqrt(np.mean(np.square(expected - wave_and_slope(asked)))) < 0.05
    for units in ([1, 1e3], [1e-4, 1e4]):
        belief = jlr.fit(x * units, y, model=MODEL)
        np.testing.assert_allclose(jlr.predict_mean(belief, asked * units), expected, atol=0.01)


SPACE = jlr.Space({"rate": jlr.Range(1e-5, 1, log=True), "share": jlr.Range(0, 1)})


def random_runs(rng, count):
    return pd.DataFrame({"rate": 10 ** rng.uniform(-5, 0, count), "share": rng.random(count)})


def loss(runs):
    return np.asarray(np.square(np.log10(runs["rate"]) + 3.5) + 4 * np.square(runs["share"] - 0.5))


@pytest.mark.slow
def test_the_model_sees_the_logarithm_of_a_log_range_and_the_belief_takes_runs(rng, tmp_path):
    runs, asked = random_runs(rng, 25), random_runs(rng, 50)
    y = loss(runs) + 0.1 * rng.normal(size=25)
    new = jlr.suggest(runs, y, SPACE, 2, aim="minimize", model=MODEL)
    assert loss(pd.DataFrame(new.x)).max() < 0.3

    def with_logarithm(runs):
        return np.column_stack([np.log(runs["rate"]), runs["share"]])

    expected = jlr.predict_mean(jlr.fit(with_logarithm(runs), y, model=MODEL), with_logarithm(asked))
    np.testing.assert_allclose(jlr.predict_mean(new.belief, asked), expected, atol=0.02)
    np.testing.assert_allclose(jlr.predict_mean(new.belief, new.x), new.prediction, atol=0.02)
    jlr.save(tmp_path / "belief.npz", new.belief)
    np.testing.assert_allclose(jlr.predict_mean(jlr.load(tmp_path / "belief.npz"), asked), expected, atol=0.02)


@pytest.mark.slow
def test_a_basis_and_a_criterion_of_the_callers_see_the_logarithm_too(rng):
    runs, asked = random_runs(rng, 25), random_runs(rng, 50)
    y = -loss(runs) + 0.01 * rng.normal(size=25)
    model = jlr.Model(jlr.basis.Polynomial(2))
    new = jlr.suggest(runs, y, SPACE, 1, aim=jlr.criteria.UpperBound(), model=model)
    assert loss(pd.DataFrame(new.x)).max() < 0.05
    np.testing.assert_allclose(jlr.predict_mean(new.belief, asked), -loss(asked), atol=0.05)


class Exponential(Kernel):
    positive = tuned = widths = ("width",)

    def __init__(self, width, distance):
        self.width, self.distance = width, distance

    def covariance(self, a, b):
        return jnp.exp(-self.distance((a[:, None] - b) / self.width))


def by_norm(difference):
    return jnp.linalg.norm(difference, axis=-1)


def as_advised(difference):
    return jnp.sqrt(jnp.square(difference).sum(-1) + 1e-12)


@pytest.mark.slow
def test_a_square_root_at_zero_distance_is_named_and_its_remedy_works(rng):
    x = rng.random((40, 2))
    y = wave_and_slope(x) + 0.05 * rng.normal(size=40)
    model = jlr.Model(Exponential(1.0, by_norm))
    for call in (
        lambda: jlr.tune(model, x, y),
        lambda: jlr.fit(x, y, model=model),
        lambda: jlr.suggest(x, y, rng.random((50, 2)), 1, model=model),
    ):
        with pytest.raises(jlr.NumericalError, match=r"square root at zero distance.*\+ 1e-12") as raised:
            call()
        assert "trainable" not in str(raised.value)
    ours, built_in = (jlr.fit(x, y, model=jlr.Model(k)) for k in (Exponential(1.0, as_advised), Matern(1.0, nu=0.5)))
    np.testing.assert_allclose(jlr.predict_mean(ours, x + 0.01), jlr.predict_mean(built_in, x + 0.01), atol=1e-3)
