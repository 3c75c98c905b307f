"""Users' own criteria and functions: what they get, and that compiled programs never outlive their values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import Function, Identity
from jaxlinreg.criteria import Criterion

from .. import reference
from ..reference import assert_greedy, close

MODEL = jlr.Model(Identity(), alpha=1.0, beta=100.0)


class NearOrigin(Criterion):
    """The deviation, discounted by the first input and by every pick so far."""

    scores_can_rise = False

    def __init__(self, discount):
        self.discount, self.factor = discount, 1.0

    def describe(self, belief, x):
        return 1 / (1 + x[:, 0] ** 2)

    def score(self, rows):
        return self.factor * rows.details * jnp.sqrt(rows.variance)

    def after_pick(self, row):
        return self.replace(factor=self.factor * self.discount)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.slow
def test_a_criterion_whose_scores_never_rise_gets_shortlists(rng, on_disk):
    pool, counts = rng.normal(size=(20_011, 6)).astype(np.float32), []
    if on_disk:
        selection = jlr.stream.select(
            MODEL, pool, 100, criterion=NearOrigin(0.99), chunk_size=512, progress=counts.append
        )
        assert counts[-1].passes < 12
    else:
        selection = jlr.select(MODEL, pool, 100, criterion=NearOrigin(0.99))
    factors = iter(0.99 ** np.arange(100))

    def dense(phi, precision):
        return next(factors) * np.sqrt(reference.variances(phi, precision)) / (1 + phi[:, 0] ** 2)

    assert_greedy(selection, pool, np.eye(6), 100, scorer=dense)


def test_a_criterion_whose_scores_can_rise(rng):
    class Surest(Criterion):
        def score(self, rows):
            return -rows.variance

    pool = rng.normal(size=(6000, 3)).astype(np.float32) + 3
    selection = jlr.select(MODEL, pool, 12, criterion=Surest())
    assert_greedy(selection, pool, np.eye(3), 100, scorer=lambda *both: -reference.variances(*both))


def test_new_attributes_do_not_compile_again_and_can_be_mapped(rng, compilations):
    pool = rng.normal(size=(40, 3)).astype(np.float32)
    slow = jlr.select(MODEL, pool, 3, criterion=NearOrigin(0.9)).scores
    compilations.clear()
    fast = jlr.select(MODEL, pool, 3, criterion=NearOrigin(0.3)).scores
    assert not compilations
    close(slow, np.asarray(fast) * [1, 3, 9])
    both = jax.vmap(lambda rate: jlr.select(MODEL, pool, 3, criterion=NearOrigin(rate)).scores)(jnp.array([0.9, 0.3]))
    close(both, np.stack([slow, fast]))
    assert repr(NearOrigin(np.ones(3, np.float32))) == "NearOrigin(discount=[1.0, 1.0, 1.0], factor=1.0)"


def test_a_nan_that_appears_after_a_pick_names_its_row():
    class Fragile(Criterion):
        def score(self, rows):
            return jnp.sqrt(rows.variance - 0.5)

    with pytest.raises(ValueError, match="NaN for row 0"):
        jlr.select(MODEL, [1.0, 2.0], 2, criterion=Fragile())


@pytest.mark.parametrize("kind", ["number", "array", "criterion", "class", "basis class"])
def test_captured_values_are_read_again_at_each_call(kind, compilations):
    held = {"scale": 1.0 if kind != "array" else np.ones(300, np.float32)}

    class Scaled(Criterion):
        def score(self, rows):
            return held["scale"] ** 2 * rows.variance

    class Stretched(jlr.basis.Basis):
        def features(self, x):
            return held["scale"] * x

    basis = {"number": Function(lambda x: held["scale"] * x), "basis class": Stretched()}.get(kind, Identity())
    basis = Function(lambda x: jax.nn.relu(held["scale"] * x)) if kind == "array" else basis
    plain = lambda posterior, x: held["scale"] ** 2 * jlr.predict(posterior, x).latent_variance  # noqa: E731
    criterion = {"criterion": plain, "class": Scaled()}.get(kind, jlr.criteria.Variance())
    model, pool = jlr.Model(basis), np.ones((2, 300), np.float32)
    close(jlr.score(model, pool, criterion=criterion), [300, 300])
    compilations.clear()
    jlr.score(model, pool, criterion=criterion)
    assert not compilations
    held["scale"] *= 10
    close(jlr.score(model, pool, criterion=criterion), [30_000, 30_000])


def test_a_captured_value_that_only_one_shape_of_input_reads_is_read_again():
    units = np.ones(2, np.float32)
    scaled = Function(lambda x: x / units[: x.shape[1]].copy())
    model = jlr.Model(jlr.basis.Concat(jlr.basis.Columns(scaled, [0, 1]), jlr.basis.Columns(scaled, [0])))
    for units[1] in (1.0, 0.5):
        close(jlr.predict(model, np.ones((1, 2), np.float32)).latent_variance, [2 + 1 / units[1] ** 2])


def test_objects_print_as_short_summaries(rng):
    x = rng.normal(size=(300, 2)).astype(np.float32)
    posterior = jlr.condition(jlr.Model(jlr.basis.RBF(x[:256], 0.5), beta=4.0), x, x[:, 0])
    assert repr(posterior) == (
        "Posterior(model=Model(basis=RBF(centers=f32[256,2], width=0.5), alpha=1.0, beta=4.0, prior=None, "
        "prior_mean=None, fixed=()), "
        "mean=f32[256], factor=f32[256,256], ok=True)"
    )


def test_a_function_may_close_over_what_is_mapped_or_differentiated():
    pool = jnp.array([[1.0], [2.0]])

    def variances(gain):
        return jlr.predict(jlr.Model(lambda x: gain * x), pool).latent_variance

    close(jax.vmap(variances)(jnp.array([1.0, 3.0])), [[1, 4], [9, 36]])
    close(jax.grad(lambda gain: variances(gain).sum())(3.0), 30)


def test_a_value_that_a_rule_for_the_derivative_captures_is_read_again():
    held = {"slope": 1.0}
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda primals, tangents: (primals[0], held["slope"] * tangents[0]))
    model = jlr.Model(Function(fn), prior_mean=[1.0])
    for held["slope"] in (1.0, 10.0):
        close(jax.grad(lambda x: jlr.predict(model, x).mean.sum())(jnp.ones(1)), [held["slope"]])


def test_what_a_subclass_overrides_is_used_or_refused():
    for base in (jlr.criteria.AOptimal, jlr.criteria.Coverage, jlr.criteria.Thompson):
        with pytest.raises(TypeError, match="defines score, which .* never calls"):
            type("Own", (base,), {"score": lambda self, rows: rows.variance})
    for base, arguments in ((jlr.criteria.DOptimal, ()), (jlr.criteria.ExpectedImprovement, (0.0,))):
        own = type("Own", (base,), {"score": lambda self, rows: -rows.variance, "scores_can_rise": True})(*arguments)
        assert jlr.select(MODEL, [3.0, 1.0, 2.0], 1, criterion=own).indices.tolist() == [1]

    class Doubled(jlr.basis.Nystrom):
        def features(self, x):
            return 2 * super().features(x)

    close(Doubled([0.0], 1.0)([0.0]), [[2]])


@pytest.mark.slow
def test_a_criterion_sees_the_same_shapes_from_fit_as_from_condition(rng):
    x = rng.normal(size=(20, 2)).astype(np.float32)
    y = x @ np.array([[1, 0, 2], [0, 1, 1]], np.float32) + 0.1 * rng.normal(size=(20, 3)).astype(np.float32)

    class LastMean(Criterion):
        def __init__(self, output=None):
            self.output = output

        def score(self, rows):
            assert rows.mean.shape == rows.variance.shape + (3,) * (self.output is None)
            return rows.mean.reshape(len(rows.mean), -1)[:, -1]

    for belief in (jlr.condition(MODEL, x, y), jlr.fit(x, y, model="linear")):
        means = jlr.predict(belief, x).mean
        close(jlr.score(belief, x, criterion=LastMean()), means[:, 2], 100)
        close(jlr.score(belief, x, criterion=LastMean(1)), means[:, 1], 100)
        assert jlr.select(belief, x, 1, criterion=LastMean()).indices[0] == means[:, 2].argmax()


def test_a_whole_number_as_a_tuned_parameter_says_to_write_a_float():
    class Bump(jlr.basis.Basis):
        tuned = ("width",)

        def __init__(self, width):
            self.width = width

        def features(self, x):
            return jnp.exp(-x / self.width)

    with pytest.raises((TypeError, ValueError), match=r"2\.0"):
        jlr.tune(jlr.Model(Bump(2)), [0.0, 1.0, 2.0], [1.0, 0.5, 0.2])


def test_a_users_wrapper_of_our_function_is_still_watched():
    sign = [1.0]

    @functools.wraps(jlr.predict_mean)
    def signed(belief, x):
        return sign[0] * jlr.predict_mean(belief, x)

    belief = jlr.condition(jlr.Model(Identity()), [1.0], [1.0])
    first = jlr.score(belief, [1.0, 2.0], criterion=signed)
    sign[0] = -1.0
    close(jlr.score(belief, [1.0, 2.0], criterion=signed), -first)
