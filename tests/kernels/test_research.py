"""SquaredExponential, RationalQuadratic, Coregion and `on`, and models with `fixed` or a function as their mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs

import jaxlinreg as jlr
from jaxlinreg import Model
from jaxlinreg.basis import Polynomial
from jaxlinreg.criteria import AOptimal, IOptimal, UpperBound
from jaxlinreg.kernels import Coregion, Features, Matern, Periodic, RationalQuadratic, SquaredExponential


def law(x):
    return 50 * x[:, 0] ** 2


def two_tasks(rng, n=40):
    """Return a table of two tasks, of which the second is minus twice the first."""
    table = pd.DataFrame({"task": rng.choice(["cheap", "dear"], n, p=[0.8, 0.2]), "u": rng.random(n)})
    return table, np.where(table.task == "dear", -2, 1) * np.sin(9 * table.u) + 0.02 * rng.normal(size=n)


def test_names_and_levels_reach_a_kernel_inside_another_on(rng):
    table, _ = two_tasks(rng, 12)
    inner = SquaredExponential(0.3).on("u") * Coregion(2).on("task")
    np.testing.assert_allclose(inner.on([1, 0])(table), inner(table), rtol=1e-6)
    with pytest.raises(ValueError, match="This Coregion has 3 tasks"):
        Coregion(3).on("task").on(["u", "task"])(table)


def test_the_stationary_kernels_equal_scikit_learns(dtype, rng):
    a, b = rng.random((6, 3)).astype(dtype), rng.random((4, 3)).astype(dtype)
    pairs = [
        (SquaredExponential([0.3, 1.0, 2.0]), theirs.RBF([0.3, 1.0, 2.0])),
        (RationalQuadratic(0.4, 0.7), theirs.RationalQuadratic(0.4, 0.7)),
    ]
    for ours, reference in pairs:
        assert ours(a, b).dtype == dtype
        np.testing.assert_allclose(ours(a, b), reference(a, b), atol=20 * np.finfo(dtype).eps)
    np.testing.assert_allclose(
        SquaredExponential([1.0, 2.0]).on([-1, 0])(a), theirs.RBF([1, 2])(a[:, [2, 0]]), atol=1e-6
    )


@pytest.mark.slow
def test_the_evidences_gradient_equals_scikit_learns_under_jit_and_vmap(x64, rng):
    x, y = rng.random((15, 2)), rng.normal(size=15)
    reference = GaussianProcessRegressor(theirs.RationalQuadratic() + theirs.RBF(), alpha=0.1, optimizer=None).fit(x, y)

    def evidence(logs):
        shape, width, other_width = jnp.exp(logs)
        kernel = RationalQuadratic(width, shape) + SquaredExponential(other_width)
        return jlr.log_evidence(Model(kernel=kernel, beta=10.0), x, y)

    logs = rng.normal(size=(2, 3))
    for at, value, gradient in zip(logs, *jax.jit(jax.vmap(jax.value_and_grad(evidence)))(logs), strict=True):
        expected = reference.log_marginal_likelihood(at, eval_gradient=True)
        np.testing.assert_allclose([value, *gradient], [expected[0], *expected[1]], rtol=1e-8)


def test_coregion_is_its_matrix_at_the_codes(dtype, rng):
    loadings, variances, codes = rng.normal(size=(4, 2)), rng.random(4), np.array([3, 0, 0, 2])
    matrix = loadings @ loadings.T + np.diag(variances)
    kernel = Coregion(4, 2, loadings=loadings, variances=variances)
    np.testing.assert_allclose(kernel(codes), matrix[np.ix_(codes, codes)], atol=50 * np.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["tune", "fit"])
def test_tasks_learn_a_negative_correlation_from_named_columns(rng, tmp_path, how):
    table, y = two_tasks(rng)
    model = Model(SquaredExponential(0.3).on("u") * Coregion(2).on("task"))
    belief = (
        jlr.fit(table, y, model=model) if how == "fit" else jlr.condition(jlr.tune(model, table, y).model, table, y)
    )
    jlr.save(tmp_path / "belief", belief)
    at = {"u": np.linspace(0.05, 0.95, 30), "task": ["dear"] * 30}
    for each in (belief, jlr.load(tmp_path / "belief")):
        np.testing.assert_allclose(jlr.predict_mean(each, at), -2 * np.sin(9 * at["u"]), atol=0.2)


@pytest.mark.slow
def test_named_columns_pass_through_suggest_for_a_pool_and_a_space(rng):
    table, y = two_tasks(rng)
    model = Model(SquaredExponential(0.3).on("u") * Coregion(2).on("task"))
    pool = pd.DataFrame({"u": np.tile(np.linspace(0, 1, 3000), 2), "task": np.repeat(["dear", "cheap"], 3000)})
    from_pool = pool.iloc[int(jlr.suggest(table, y, pool, 1, aim="maximize", model=model).indices[0])]
    space = jlr.Space({"u": jlr.Range(0, 1), "task": ["dear", "cheap"]})
    new = jlr.suggest(table, y, space, 1, aim="maximize", model=model)
    for run in (from_pool, new.x[0]):
        assert run["task"] == "dear" and abs(run["u"] - np.pi / 6) < 0.06
    assert abs(jlr.predict_mean(new.belief, new.x)[0] - 2) < 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matern(1.0).on("v")({"u": [1.0], "w": [2.0]}), r"names from \['u', 'w'\].*'v'"),
        (lambda: Matern(1.0).on(2)([[1.0, 2.0]]), "needs column 2; the inputs have columns 0 to 1"),
        (lambda: Matern(1.0).on("u")([[1.0, 2.0]]), "by name, and its inputs have no names"),
        (lambda: Matern(1.0).on([]), "one or more positions or names"),
        (lambda: Coregion(2)([[0, 1]]), r"one column of task codes; got 2.*\.on\(column\)"),
        (lambda: jlr.predict(Model(Matern(1.0) * Coregion(2).on(1)), [[0.5, 2]]), r"x has the task code 2.*\[0, 1\]"),
        (lambda: jlr.select(Model(Coregion(2)), [0, 0.5], 1), r"pool has the task code 0.5.*\[0, 1\]"),
        (lambda: Coregion(2).on("task")({"task": ["dear"]}), r"2 tasks, and its column has \['dear'\]"),
        (lambda: Coregion(2, 3), "rank <= n_tasks"),
        (lambda: Model(Periodic(1.0, 1.0), fixed=["perod"]), "no parameter 'perod'.*kernel.period, kernel.width"),
        (lambda: jlr.tune(Model(Matern(1.0), fixed="beta"), [0.0], [1.0], trainable=["beta"]), "nothing to tune"),
        (lambda: jlr.predict(Model(Matern(1.0), prior_mean=jnp.sin), [[0.0, 1.0]]), "one number for each row"),
        (lambda: jlr.predict(Model(Matern(1.0), prior_mean=jnp.log), [1.0, -1.0]), "Row 1 of x"),
        (lambda: Model(Polynomial(1), prior_mean=law), "needs a kernel"),
        (lambda: Model(Polynomial(1), kernel=Matern(1.0)), "not both"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_wrong_code_under_jit_is_not_ok():
    assert not jax.jit(lambda x: jlr.condition(Model(Coregion(2)), x, jnp.ones(2)).ok)(jnp.array([0.0, 2.0]))


def test_what_a_model_prints_can_be_typed_back(rng):
    kernel = 2.0 * Matern([0.5, 2.0], nu=np.inf) * Coregion(2).on(1) + RationalQuadratic(0.3).on([0]) + 1.0
    model = Model(kernel, beta=4.0, prior_mean=law, fixed=["shape"])
    typed = eval(repr(model), vars(jlr.basis) | vars(jlr.kernels) | {"Model": Model, "law": law})
    x = np.column_stack([rng.random(5), rng.integers(2, size=5)])
    assert typed.fixed == ("shape",)
    np.testing.assert_allclose(*(jax.tree.leaves(jlr.predict(each, x)) for each in (model, typed)), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["period", "kernel.kernels.1.period"])
def test_what_is_fixed_stays_through_tune_fit_suggest_and_a_file(rng, tmp_path, name):
    table = {"t": 3 * rng.random(30)}
    y = np.sin(2 * np.pi * table["t"] / 1.02) + 0.05 * rng.normal(size=30)
    model = Model(Matern(10.0) * Periodic(1.0, 1.0), beta=100.0, fixed=[name, "beta"])
    fitted = jlr.fit(table, y, model=model)
    jlr.save(tmp_path / "belief", fitted)
    earlier = [(table, y + 1)]
    for tuned in (
        jlr.tune(model, table["t"], y).model,
        fitted.model,
        jlr.tune(jlr.load(tmp_path / "belief").model, table, -y).model,
        jlr.suggest(
            table, y, {"t": np.linspace(0, 4, 50)}, 2, aim="maximize", model=model, earlier=earlier
        ).belief.model,
    ):
        leaves = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tuned)}
        (period_path,) = (path for path in leaves if path.endswith(".period"))
        assert leaves[period_path] == 1 and tuned.beta == 100
        assert abs(leaves[period_path.replace(".period", ".width")] - 1) > 0.01


def test_a_mean_function_equals_a_process_of_the_residuals(dtype, rng):
    x, at = rng.random((15, 2)).astype(dtype), 2 * rng.random((6, 2)).astype(dtype)
    y = law(x) + np.sin(4 * x[:, 1])
    reference = GaussianProcessRegressor(theirs.Matern(0.5, nu=2.5), alpha=0.01, optimizer=None).fit(x, y - law(x))
    model = Model(Matern(0.5), beta=100.0, prior_mean=law)
    belief = jlr.condition(jlr.condition(model, x[:9], y[:9]), x[9:], y[9:])
    tolerance = 2e-3 if dtype == np.float32 else 1e-8
    np.testing.assert_allclose(jlr.predict(belief, at).mean, law(at) + reference.predict(at), atol=tolerance)
    np.testing.assert_allclose(jlr.log_evidence(model, x, y), reference.log_marginal_likelihood(), atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("n", [200, 6000])
def test_a_mean_function_guides_picks_draws_and_weights(x64, rng, n):
    x, pool = 0.3 * rng.random((10, 2)), rng.random((n, 2))
    y = np.sin(4 * x[:, 1])
    belief = jlr.condition(Model(Matern(0.5), beta=100.0, prior_mean=law), x, y + law(x))
    plain = jlr.condition(Model(Matern(0.5), beta=100.0), x, y)
    prediction = jlr.predict(plain, pool)
    means = prediction.mean + law(pool)
    picks = jlr.select(belief, pool, 20, criterion=UpperBound(1.0))
    assert picks.indices[0] == np.argmax(means + np.sqrt(prediction.latent_variance))
    np.testing.assert_allclose(jlr.predict_mean(belief.to_weights(), pool), means, atol=1e-5)
    with_law, without = (jlr.sample_functions(jax.random.key(0), each, 2)(pool) for each in (belief, plain))
    np.testing.assert_allclose(with_law, without + law(pool), atol=1e-8)
    for criterion in (AOptimal(), IOptimal()):
        scores = (jlr.score(each, pool, criterion=criterion) for each in (belief, plain))
        np.testing.assert_allclose(*scores, rtol=1e-4)


@pytest.mark.slow
def test_a_mean_function_passes_through_fit_suggest_and_a_file(rng, tmp_path):
    table = pd.DataFrame({"u": 0.5 * rng.random(25), "v": rng.random(25)})
    pool = pd.DataFrame({"v": rng.random(20_000), "u": rng.random(20_000)})
    y = law(table.to_numpy()) + np.sin(4 * table.v) + 0.01 * rng.normal(size=25)
    model = Model(Matern(0.5).on(1), prior_mean=law)
    jlr.save(tmp_path / "belief", jlr.fit(table, y, model=model))
    with pytest.raises(ValueError, match="prior_mean, and no code"):
        jlr.load(tmp_path / "belief")
    truth = 50 * pool.u**2 + np.sin(4 * pool.v)
    assert np.abs(jlr.predict_mean(jlr.load(tmp_path / "belief", law), pool) - truth.to_numpy()).mean() < 0.05
    new = jlr.suggest(table, y, pool, 10, aim="maximize", model=model)
    assert truth[np.asarray(new.indices)].min() > truth.quantile(0.99)
    np.testing.assert_allclose(new.prediction, truth[np.asarray(new.indices)], atol=0.2)
    space = jlr.Space({"u": jlr.Range(0, 1), "v": jlr.Range(0, 1)})
    new = jlr.suggest(table, y, space, 1, aim="maximize", model=model)
    assert new.x[0]["u"] > 0.99 and abs(jlr.predict_mean(new.belief, new.x)[0] - 51) < 1


@pytest.mark.slow
def test_a_mean_functions_parameters_have_gradients_and_can_be_trained(x64, rng):
    x = rng.random((20, 1))
    y = 7 * x[:, 0] ** 2 + 0.01 * rng.normal(size=20)

    def model_with(size):
        mean = jlr.basis.Function(lambda size, x: size * x[:, 0] ** 2, size)
        return Model(Features(Polynomial(0)), beta=1e4, prior_mean=mean)

    covariance = 1 + np.eye(20) / 1e4
    expected = x[:, 0] ** 2 @ np.linalg.solve(covariance, y - 5 * x[:, 0] ** 2)
    assert jax.grad(lambda size: jlr.log_evidence(model_with(size), x, y))(5.0) == pytest.approx(expected)
    assert abs(jlr.tune(model_with(5.0), x, y, trainable=["prior_mean"]).model.prior_mean.params - 7) < 0.05


@pytest.mark.slow
def test_a_space_gives_a_tuned_kernel_its_named_column_and_a_mean_function_its_values(rng):
    table = {"a": rng.random(20), "b": np.exp(4 * rng.random(20))}
    y = np.sin(6 * table["a"]) + 0.01 * rng.normal(size=20)
    kernel = jlr.tune(Model(SquaredExponential(0.3).on("a").on(["b", "a"]), beta=100.0), table, y).model.kernel
    space = jlr.Space({"b": jlr.Range(1, 100, log=True), "a": jlr.Range(0, 1)})
    model = Model(kernel, prior_mean=lambda x: 3 * x[:, 0])
    belief = jlr.suggest(table, y + 3 * table["b"], space, 1, model=model).belief
    assert abs(jlr.predict_mean(belief, {"a": [0.25], "b": [90.0]})[0] - 270 - np.sin(1.5)) < 0.1


@pytest.mark.slow
def test_suggest_finds_a_wrong_code_or_an_undefined_mean_at_the_end_of_a_large_pool(rng):
    pool = np.column_stack([1 + rng.random(100_000), rng.integers(2, size=100_000)])
    pool[-1] = 0.5, 2
    models = {
        "the pool has the task code 2": Model(Matern(1.0).on(0) * Coregion(2).on(1)),
        "prior_mean is not finite": Model(Matern(1.0), prior_mean=lambda x: jnp.sqrt(x[:, 0] - 1)),
    }
    for message, model in models.items():
        with pytest.raises(ValueError, match=message):
            jlr.suggest(pool[:9], pool[:9, 0], pool, 1, model=model)


@pytest.mark.slow
def test_an_empty_start_needs_no_function_to_be_defined_at_zero(rng):
    x, y = 1 + rng.random((3, 1)), rng.normal(size=3)
    model = Model(jlr.kernels.Composed(Matern(1.0), jnp.log), prior_mean=lambda x: jnp.log(x[:, 0]))
    belief = jlr.condition(jlr.condition(model, x[:0], y[:0], capacity=5), x, y)
    reference = GaussianProcessRegressor(theirs.Matern(nu=2.5), alpha=1.0, optimizer=None)
    expected = reference.fit(np.log(x), y - np.log(x[:, 0])).predict(np.log(x + 1)) + np.log(x[:, 0] + 1)
    np.testing.assert_allclose(jlr.predict_mean(belief, x + 1), expected, atol=1e-5)
