"""Greedy picks from a continuous region, by `propose`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import RBF, Identity, Polynomial
from jaxlinreg.criteria import (
    Constrained,
    Coverage,
    ExpectedImprovement,
    IOptimal,
    Requirement,
    Thompson,
    UpperBound,
    Variance,
)


@pytest.mark.parametrize(
    "criterion",
    [
        Variance(),
        ExpectedImprovement(0.9),
        IOptimal(np.linspace(0, 2, 30)),
        Thompson(jax.random.key(2)),
        lambda p, x: jlr.predict(p, x).variance,
    ],
    ids=lambda criterion: type(criterion).__name__,
)
@pytest.mark.long
def test_proposals_match_picks_from_a_fine_grid(criterion):
    x, grid = np.array([0.1, 0.7, 0.9, 1.6]), np.linspace(0, 2, 2001)
    posterior = jlr.condition(jlr.Model(RBF(np.linspace(-0.1, 2.2, 9), 0.3), beta=100.0), x, np.sin(3 * x))
    proposal = jlr.propose(posterior, [[0, 2]], 3, criterion=criterion, pending=[1.2])
    selection = jlr.select(posterior, grid, 3, criterion=criterion, pending=[1.2], replace=True)
    np.testing.assert_allclose(proposal.points[:, 0], grid[np.asarray(selection.indices)], atol=5e-3)
    np.testing.assert_allclose(proposal.scores, selection.scores, rtol=2e-2)


def test_proposals_keep_to_a_region_under_jit():
    region = jlr.design.Region([[0, 1]] * 3, limits=([[1, 0, 0]], [0.6]), mixture=[0, 1, 2])
    posterior = jlr.condition(jlr.Model(Identity(), beta=1e3), np.eye(3), [3.0, 2.0, 1.0])
    proposal = jax.jit(lambda region: jlr.propose(posterior, region, 1, criterion=UpperBound(0.0)))(region)
    np.testing.assert_allclose(proposal.points, [[0.6, 0.4, 0]], atol=1e-4)
    spread = jlr.propose(jlr.Model(Polynomial(1)), region, 5, criterion=Coverage()).points
    assert region.contains(spread, tolerance=1e-5).all() and len(np.unique(spread, axis=0)) == 5
    with pytest.raises(ValueError, match="NaN somewhere inside the bounds"):
        jlr.propose(jlr.Model(jnp.sqrt), [[-1, 1]], 1, criterion=Variance())


def test_proposals_for_a_search_are_distinct_and_inside_the_bounds_as_given():
    model, bounds = jlr.Model(Identity(), alpha=1e4, prior_mean=[1.0, 1.0]), [[0.1, 0.6]] * 2
    points = np.asarray(jlr.propose(model, bounds, 5, criterion=UpperBound(), pending=[[0.6, 0.6]]).points, float)
    assert len(np.unique(np.vstack([points, [0.6, 0.6]]).round(4), axis=0)) == 6
    assert 0.59 < points.min() <= points.max() <= 0.6
    with pytest.raises(jlr.NumericalError, match="too narrow for float32"):
        jlr.propose(model, [[1.7e9 + 10, 1.7e9 + 50]] * 2, 1, criterion=UpperBound())


def test_a_proposal_has_at_least_half_the_greatest_chance_of_meeting_a_requirement():
    line = jlr.condition(jlr.Model(Polynomial(1), beta=100.0), [0.0, 1.0], [0.0, 1.0])
    criterion = Constrained(ExpectedImprovement(0.9), [Requirement(line, below=0.5)])
    # The improvement rises with x, and the chance falls from about 1 to ½ where the mean reaches 0.5.
    point = jlr.propose(line, [[0, 1]], 1, criterion=criterion).points
    np.testing.assert_allclose(jlr.predict_mean(line, point), 0.5, atol=2e-3)


class Indefinite(jlr.kernels.Kernel):
    def covariance(self, a, b):
        return 1 - 3 * jnp.square(a - b.T)  # at 0 and 1, the matrix has the eigenvalue −1


@pytest.mark.parametrize("criterion", [Variance(), pytest.param(lambda _, x: x[:, 0], marks=pytest.mark.slow)])
def test_a_kernel_that_is_not_positive_definite_is_reported(criterion):
    with pytest.raises(jlr.NumericalError, match="not positive definite"):
        jlr.propose(jlr.Model(Indefinite()), [[0, 1]], 3, criterion=criterion, pending=[0.1])


def test_a_bad_key_is_refused_at_once():
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        jlr.propose(jlr.Model(Identity()), [[0, 1]], 1, criterion=Variance(), key=0)
