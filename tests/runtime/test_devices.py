import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxlinreg as jlr
from benchmarks import workloads
from jaxlinreg.basis import RBF, Identity
from jaxlinreg.criteria import Coverage, IOptimal, Variance

from .. import reference
from ..reference import assert_greedy, close

MODEL = jlr.Model(Identity(), alpha=1.0, beta=100.0)
COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def by_rows(kind, shape=(4,)):
    names = ("rows", "more")[: len(shape)]
    mesh = jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu")[: np.prod(shape)])
    return NamedSharding(mesh, PartitionSpec(names))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def split(request):
    return lambda *arrays: jax.device_put(arrays if len(arrays) > 1 else arrays[0], by_rows(request.param))


@pytest.fixture
def data(rng):
    x = rng.normal(size=(400, 5)).astype(np.float32)
    return x, (x @ rng.normal(size=5) + 0.1 * rng.normal(size=400)).astype(np.float32)


def test_fits_match_dense_formulas(split, data):
    x, y = data
    posterior = jlr.condition(MODEL, *split(x, y))
    mean, covariance = reference.posterior(x, y, np.eye(5), 100)
    close(posterior.mean, mean)
    close(posterior.covariance, covariance)
    close(jlr.least_squares(Identity(), *split(x, y)).weights, np.linalg.lstsq(x.astype(float), y)[0])
    scores = jlr.score(posterior, split(x))
    close(scores, reference.variances(x, np.linalg.inv(covariance)))
    assert scores.addressable_shards[0].data.shape == (100,)
    close(jlr.predict(posterior, split(x)).mean, x @ mean)


def test_evidence_and_its_gradient_under_jit(split, x64, rng):
    x, y, centers = rng.random(40), rng.normal(size=40), np.linspace(0, 1, 5)

    def dense(width):
        phi = np.exp(-0.5 * np.square((x[:, None] - centers) / width))
        covariance = np.eye(40) + phi @ phi.T
        return -(y @ np.linalg.solve(covariance, y) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    evidence = jax.jit(jax.value_and_grad(lambda width, x, y: jlr.log_evidence(jlr.Model(RBF(centers, width)), x, y)))
    value, slope = evidence(0.3, *split(x, y))
    close(value, dense(0.3))
    np.testing.assert_allclose(slope, reference.finite_differences(dense, 0.3), rtol=1e-6)


def test_tuned_widths_maximise_the_evidence(x64, rng):
    x = rng.random(80)
    y = np.sin(12 * x) + 0.1 * rng.normal(size=80)
    result = jlr.tune(jlr.Model(RBF(np.linspace(0, 1, 15), 0.2)), *jax.device_put((x, y), by_rows(AxisType.Explicit)))

    def dense(logs):
        alpha, beta, width = np.exp(logs)
        phi = np.exp(-0.5 * np.square((x[:, None] - np.linspace(0, 1, 15)) / width))
        covariance = np.eye(80) / beta + phi @ phi.T / alpha
        return -(y @ np.linalg.solve(covariance, y) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2

    best = np.log([result.model.alpha, result.model.beta, result.model.basis.width])
    np.testing.assert_allclose(result.log_evidence, dense(best), rtol=1e-8)
    np.testing.assert_allclose(reference.finite_differences(dense, best, 1e-4), 0, atol=1e-2)


def test_tuned_precisions_match_one_device(split, data):
    whole, parts = (jlr.tune(MODEL, *arrays).model for arrays in (data, split(*data)))
    np.testing.assert_allclose([parts.alpha, parts.beta], [whole.alpha, whole.beta], rtol=1e-3)


@pytest.mark.slow
def test_a_padded_pool_is_picked_greedily(split):
    pool = workloads.make_pool("relu", 80_001, 32)
    padded = np.pad(pool, ((0, 3), (0, 0)), constant_values=np.nan)
    posterior = jlr.condition(MODEL, pool[:200], np.zeros(200))
    picks = jlr.select(posterior, split(padded), 300, mask=split(np.arange(80_004) < 80_001)).indices
    assert workloads.greedy_shortfall(pool, picks, pool[:200]) <= 1e-3
    with pytest.raises(ValueError, match="Row 80001 of the pool"):
        jlr.select(posterior, split(padded), 300, mask=split(np.ones(80_004, bool)))


def test_the_other_criteria_on_a_mesh_of_two_axes(data):
    x = data[0].astype(float)
    pool = jax.device_put(data[0], by_rows(AxisType.Explicit, (2, 2)))

    def drops(phi, precision):
        return reference.trace_drops(phi, precision, 100, x.T @ x / len(x))

    assert_greedy(jlr.select(MODEL, pool, 20, criterion=IOptimal()), x, np.eye(5), 100, scorer=drops)
    assert jlr.select(MODEL, pool, 20, criterion=Coverage(x[:3])).indices.tolist() == reference.lcmd(x, x[:3], 20)[0]
    own = jlr.select(MODEL, pool, 20, criterion=lambda posterior, x: jlr.predict(posterior, x).latent_variance)
    assert_greedy(own, x, np.eye(5), 100)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_one_device(data, kind):
    pool, mask = jax.device_put((data[0], np.arange(400) > 4), by_rows(kind, (1,)))
    assert_greedy(jlr.select(MODEL, pool, 10, mask=mask), data[0], np.eye(5), 100, eligible=mask)


def test_a_pool_that_is_also_split_by_columns(data):
    pool = data[0][:, :4]
    sharding = NamedSharding(by_rows(AxisType.Auto, (2, 2)).mesh, PartitionSpec("rows", "more"))
    assert_greedy(jlr.select(MODEL, jax.device_put(pool, sharding), 10), pool, np.eye(4), 100)


PROGRAMS = {
    "condition": lambda x: jlr.condition(MODEL, x, x[:, 0]).mean,
    "least_squares": lambda x: jlr.least_squares(Identity(), x, x[:, 0]).weights,
    "evidence": lambda x: jax.grad(lambda beta: jlr.log_evidence(jlr.Model(Identity(), beta=beta), x, x[:, 0]))(1.0),
    "tune": lambda x: jlr.tune(MODEL, x, x[:, 0]).log_evidence,
    "score": lambda x: jlr.score(MODEL, x),
    "variance": lambda x: jlr.select(MODEL, x, 9, criterion=Variance()),
    "i-optimal": lambda x: jlr.select(MODEL, x, 9, criterion=IOptimal()),
    "coverage": lambda x: jlr.select(MODEL, x, 9, criterion=Coverage()),
}


def largest_exchange(program, n_rows, kind):
    """The most entries in any array that a collective of the compiled program returns."""
    pool = jax.ShapeDtypeStruct((n_rows, 8), jnp.float32, sharding=by_rows(kind))
    results = [match[0] for match in COLLECTIVE.findall(jax.jit(program).lower(pool).compile().as_text())]
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    return max(np.prod([int(size) for size in shape.split(",") if size]) for shape in shapes)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.long
def test_no_collective_grows_with_the_rows(name):
    # Auto axes are where the compiler would be free to gather.
    few, many = (largest_exchange(PROGRAMS[name], n_rows, AxisType.Auto) for n_rows in (2**14, 2**17))
    assert few == many < 2**14 * 8


def test_the_check_on_collectives_notices_a_gather():
    def gathering(x):
        return jax.sharding.reshard(x, NamedSharding(by_rows(AxisType.Explicit).mesh, PartitionSpec()))

    assert largest_exchange(gathering, 2**14, AxisType.Explicit) == 2**14 * 8
    assert largest_exchange(PROGRAMS["variance"], 2**17, AxisType.Explicit) == 4 * 512 * 8
