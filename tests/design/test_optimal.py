import itertools

import jax
import numpy as np
import pytest
from numpy.polynomial import Legendre

import jaxlinreg as jlr
from jaxlinreg import design
from jaxlinreg.basis import RBF, Identity, Polynomial
from jaxlinreg.criteria import AOptimal, Coverage, DOptimal, IOptimal

from ..reference import close

LINE, QUADRATIC = np.linspace(-1, 1, 21), Polynomial(2)


def grid(levels, d):
    return np.array(list(itertools.product(levels, repeat=d)), float)


def information(basis, points):
    phi = np.asarray(basis(points), float)
    return phi.T @ phi


def test_nine_runs_for_a_quadratic(dtype):
    result = design.exact(QUADRATIC, LINE, 9)
    assert result.points.tolist() == [-1] * 3 + [0] * 3 + [1] * 3
    assert result.indices.tolist() == [0] * 3 + [10] * 3 + [20] * 3
    close(result.value, 108 ** (1 / 3) / 9)
    assert 0.999 < result.efficiency_bound <= 1


def test_the_lectures_four_runs():
    assert np.linalg.det(information(QUADRATIC, design.exact(QUADRATIC, LINE, 4).points)) == pytest.approx(8)
    for criterion in (AOptimal(), IOptimal()):
        assert design.exact(QUADRATIC, LINE, 4, criterion=criterion).points.tolist() == [-1, 0, 0, 1]


@pytest.mark.parametrize(
    ("levels", "n", "criterion", "value"),
    [
        ((-1, 0, 1), 14, DOptimal(), 0.4630447),
        (range(-2, 3), 15, DOptimal(), 3.675919),
        (range(-2, 3), 15, IOptimal(), 7.877930),
    ],
)
@pytest.mark.long
def test_reference_quadratics_in_three_factors_from_any_key(levels, n, criterion, value):
    for key in (None, *jax.random.split(jax.random.key(1), 3)):
        assert design.exact(QUADRATIC, grid(levels, 3), n, criterion=criterion, key=key).value == pytest.approx(
            value, 1e-5
        )


@pytest.mark.parametrize(("n", "determinant"), [(7, 576), (8, 4096), (11, 327680), (12, 2985984)])
@pytest.mark.long
def test_maximal_determinants(n, determinant):
    points = design.exact(Polynomial(1), grid((-1, 1), n - 1), n).points
    assert np.linalg.det(information(Polynomial(1), points)) ** 0.5 == pytest.approx(determinant)


def test_more_runs_than_candidates_repeat_them():
    assert set(design.exact(QUADRATIC, grid((-1, 0, 1), 2), 20).indices.tolist()) == set(range(9))


@pytest.mark.parametrize("criterion", [DOptimal(), AOptimal()])
def test_bayesian_designs_with_existing_runs_equal_enumeration_under_vmap(x64, rng, criterion):
    candidates, existing = rng.normal(size=(2, 9, 4)), rng.normal(size=(2, 4))
    model = jlr.Model(Identity(), alpha=3.0, beta=2.0)

    def choose(candidates):
        return design.exact(model, candidates, 3, criterion=criterion, existing=existing, replace=False)

    results = jax.jit(jax.vmap(choose))(candidates)
    for i, rows in enumerate(candidates):
        subsets = [list(subset) for subset in itertools.combinations(range(9), 3)]
        moments = np.array([1.5 * np.eye(4) + existing.T @ existing + rows[s].T @ rows[s] for s in subsets]) / 5
        if isinstance(criterion, DOptimal):
            values = np.linalg.det(moments) ** 0.25
            best = values.argmax()
        else:
            values = np.linalg.inv(moments).trace(axis1=1, axis2=2) / 4
            best = values.argmin()
        assert results.indices[i].tolist() == subsets[best]
        close(results.value[i], values[best])
        assert 0.5 < results.efficiency_bound[i] <= 1


def test_the_bound_is_efficiency_against_the_published_optimal_weights():
    result = design.exact(QUADRATIC, grid((-1, 0, 1), 3), 14)
    assert 0.999 * 0.4630447 / 0.474478 < result.efficiency_bound <= 0.4630447 / 0.474478


@pytest.mark.slow
def test_six_runs_in_a_square(dtype):
    result = design.continuous(QUADRATIC, [[-1, 1]] * 2, 6)
    assert np.linalg.det(information(QUADRATIC, result.points)) == pytest.approx(267.7372, rel=1e-5)
    assert 0.998 < result.efficiency_bound / (result.value / 0.474594) <= 1 + 1e-6


@pytest.mark.parametrize(("d", "n", "value"), [(6, 40, 0.4974), (8, 60, 0.5115)])
@pytest.mark.long
def test_large_quadratics_reach_the_reference(d, n, value):
    points = design.continuous(QUADRATIC, [[-1, 1]] * d, n).points
    assert np.abs(points).max() <= 1
    assert np.exp(np.log(np.linalg.eigvalsh(information(QUADRATIC, points) / n)).mean()) >= value


def test_one_more_run_is_where_the_variance_is_largest(x64):
    model, existing = jlr.Model(RBF(np.linspace(2, 8, 7), 0.8), beta=25.0), np.array([2.0, 3.1, 6.2, 8.0])
    result = jax.jit(lambda box: design.continuous(model, box, 1, existing=existing))(np.array([[2.0, 8.0]]))
    fine = np.linspace(2, 8, 60_001)
    assert result.points[0, 0] == pytest.approx(fine[jlr.score(model, fine, pending=existing).argmax()], abs=2e-4)


def test_continuous_i_design_in_real_units():
    points = design.continuous(QUADRATIC, [[60, 100]], 4, criterion=IOptimal()).points
    np.testing.assert_allclose(np.sort(points[:, 0]), [60, 80, 80, 100], atol=0.1)


def test_an_i_design_averages_over_the_whole_box(x64):
    result = design.continuous(QUADRATIC, [[-1, 1]] * 3, 14, criterion=IOptimal())
    nodes, weights = np.polynomial.legendre.leggauss(3)  # exact for these quartics
    phi, shares = np.asarray(QUADRATIC(grid(nodes, 3))), grid(weights / 2, 3).prod(1)
    variances = (phi @ np.linalg.inv(information(QUADRATIC, result.points) / 14) * phi).sum(1)
    assert result.value == pytest.approx(shares @ variances, rel=2e-4)


def test_approximate_design_for_a_quartic_sits_on_the_legendre_roots(dtype):
    roots = np.concatenate([[-1, 1], Legendre.basis(4).deriv().roots().real])
    result = design.approximate(Polynomial(4), np.concatenate([roots, np.linspace(-1, 1, 1000)]))
    near = np.abs(np.asarray(result.points) - roots[:, None]) < 0.03
    np.testing.assert_allclose(near @ np.asarray(result.weights), 0.2, atol=2e-3)
    efficiency = result.value / np.linalg.det(information(Polynomial(4), roots) / 5) ** 0.2
    assert 1 - 1e-4 <= result.efficiency_bound <= efficiency + 1e-6


def test_approximate_reference_weights(x64):
    square = design.approximate(QUADRATIC, grid((-1, 0, 1), 2), tol=1e-9)
    corner, edge, centre = 0.145791, 0.080161, 0.096193
    np.testing.assert_allclose(
        square.weights, [corner, edge, corner, edge, centre, edge, corner, edge, corner], atol=1e-6
    )
    assert square.value == pytest.approx(0.474594, abs=1e-6)
    assert design.approximate(QUADRATIC, grid((-1, 0, 1), 3), tol=1e-7).value == pytest.approx(0.474478, abs=1e-6)
    line = design.approximate(QUADRATIC, LINE, criterion=AOptimal(), tol=1e-9)
    np.testing.assert_allclose(line.weights[::10], [0.25, 0.5, 0.25], atol=1e-6)
    assert line.value == pytest.approx(8 / 3)


def test_the_certificate_is_the_equivalence_theorem_on_more_rows_than_are_held(rng):
    candidates = rng.normal(size=(500_000, 9)).astype(np.float32)
    result, phi = design.approximate(Identity(), candidates, tol=1e-3), candidates.astype(float)
    moments = phi.T @ (phi * np.asarray(result.weights)[:, None])
    assert result.efficiency_bound == pytest.approx(9 / (phi @ np.linalg.inv(moments) * phi).sum(1).max(), abs=1e-5)
    assert result.efficiency_bound >= 0.999


def test_a_tolerance_beyond_float32_warns():
    with pytest.warns(jlr.ConvergenceWarning, match="certified only"):
        design.approximate(QUADRATIC, LINE, tol=1e-12)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: design.exact(QUADRATIC, LINE, 2), ValueError, "2 runs cannot determine 3 weights"),
        (lambda: design.continuous(QUADRATIC, [[0, 1]], 1, existing=[0.5]), ValueError, "2 runs cannot determine 3"),
        (lambda: design.exact(QUADRATIC, LINE, 22, replace=False), ValueError, "22 distinct runs from 21"),
        (lambda: design.exact(QUADRATIC, np.sign(LINE + 0.05), 9), jlr.NumericalError, "feature column 2"),
        (lambda: design.exact(QUADRATIC, np.append(LINE[1:], np.nan), 9), ValueError, "Row 20 of candidates"),
        (lambda: design.exact(QUADRATIC, LINE, 1, existing=[0, 0]), jlr.NumericalError, "does not determine"),
        (lambda: design.exact(QUADRATIC, LINE, 1, existing=[0, np.nan]), ValueError, "Row 1 of existing"),
        (lambda: design.exact(QUADRATIC, [], 3), ValueError, "got none"),
        (lambda: design.exact(QUADRATIC, LINE, 9, criterion=Coverage()), TypeError, "DOptimal"),
        (lambda: design.continuous(QUADRATIC, [[1, 0]], 3), ValueError, "low <= high"),
        (lambda: design.continuous(QUADRATIC, [0, 1], 3), ValueError, r"shape \(d, 2\)"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("ratio", [0.5, 10])
def test_a_split_plot_equals_the_best_found_by_brute_force(dtype, ratio):
    grid = np.array(list(itertools.product([-1.0, 0, 1], repeat=2)))
    phi = np.column_stack([np.ones(9), grid, grid**2, grid.prod(1)])
    precision = np.linalg.inv(np.eye(2) + ratio)
    plots = [phi[[a, b]].T @ precision @ phi[[a, b]] for a in range(9) for b in range(a, 9) if a // 3 == b // 3]
    best = np.linalg.det([sum(four) / 8 for four in itertools.combinations_with_replacement(plots, 4)]).max() ** (1 / 6)
    design = jlr.design.split_plot(jlr.basis.Polynomial(2), grid, 8, hard=[0], plots=4, ratio=ratio)
    pairs = phi[np.asarray(design.indices).reshape(4, 2)]
    assert (pairs[:, 0, 1] == pairs[:, 1, 1]).all() and design.plots.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    found = np.linalg.det((pairs.mT @ precision @ pairs).sum(0) / 8) ** (1 / 6)
    np.testing.assert_allclose([design.value, found], best, rtol=1e-4)


def test_a_plan_takes_its_targets_as_inputs():
    x, targets = np.linspace(0, 4, 5), np.array([3.0, 3.5, 4.0])
    plan = design.plan(x, 4, criterion=IOptimal(targets))

    def mean_variance(runs):
        phi, at = np.vander(x[list(runs)], 3), np.vander(targets, 3)
        return np.trace(at @ np.linalg.solve(phi.T @ phi, at.T)) / len(targets)

    designs = [runs for runs in itertools.combinations_with_replacement(range(5), 4) if len(set(runs)) > 2]
    best = min(map(mean_variance, designs))
    np.testing.assert_allclose([mean_variance(plan.indices), plan.value / 4], best, rtol=1e-4)  # value is per run
    with pytest.raises(ValueError, match="targets with 1 columns"):
        design.plan(x, 4, criterion=IOptimal(np.eye(3)))
