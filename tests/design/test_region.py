"""Designs with limits, mixtures and blocks, against known optima."""

import itertools

import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import Mixture, Polynomial
from jaxlinreg.criteria import AOptimal
from jaxlinreg.design import Region, Terms, continuous, exact, linear_limits

CUBE = np.array(list(itertools.product([-1.0, 1.0], repeat=3)))


def as_set(points):
    return sorted(map(tuple, (np.round(np.asarray(points, float), 2) + 0.0).tolist()))


def corners_and_middles(corners):
    return as_set([(a + b) / 2 for a, b in itertools.combinations_with_replacement(np.asarray(corners, float), 2)])


@pytest.mark.parametrize("q", [3, 4])
@pytest.mark.slow
def test_a_quadratic_mixture_takes_the_vertices_and_edge_midpoints(q):
    design = continuous(Mixture(2), Region([[0, 1]] * q, mixture=range(q)), q * (q + 1) // 2)
    assert as_set(design.points) == corners_and_middles(np.eye(q))
    assert 0.99 < design.efficiency_bound <= 1


def test_so_does_a_triangle_cut_from_a_box(x64):
    region = Region([[0, 4], [0, 4]], limits=linear_limits(["2*u + v <= 4"], ["u", "v"]))
    points = np.asarray(continuous(Polynomial(2), region, 6).points)
    assert as_set(points) == corners_and_middles([[0, 0], [2, 0], [0, 4]])
    assert (points @ [2, 1] <= 4 + 1e-12).all()
    np.testing.assert_allclose(region.spread().mean(0), [2 / 3, 4 / 3], atol=0.05)


@pytest.mark.parametrize("kind", ["exact", "distinct", "continuous", "a-optimal"])
@pytest.mark.slow
def test_two_blocks_of_four_confound_the_three_way_interaction(kind):
    terms = Terms(CUBE, "interactions")
    if kind == "continuous":
        design = continuous(terms, [[-1, 1]] * 3, 8, blocks=[4, 4])
    else:
        options = {"distinct": {"replace": False}, "a-optimal": {"criterion": AOptimal()}}.get(kind, {})
        design = exact(terms, CUBE, 8, blocks=2, **options)
    assert as_set(design.points) == as_set(CUBE) and design.blocks.tolist() == [0] * 4 + [1] * 4
    assert abs(np.prod(design.points, axis=1) @ (2 * design.blocks - 1)) == pytest.approx(8, abs=0.01)
    np.testing.assert_allclose([design.value, design.efficiency_bound], 1, atol=2e-3)


def test_blocks_beside_existing_runs_match_brute_force(x64):
    levels, made = np.linspace(-1, 1, 5), np.array([-1.0, 0.5])
    design = exact(Polynomial(2), levels, 5, blocks=[2, 3], existing=made)

    def value(runs):
        groups, phi = np.eye(3)[[0, 0, 1, 1, 1, 2, 2]], np.vander(np.append(runs, made), 3, increasing=True)
        shifts = groups - groups.mean(0)
        within = phi - shifts @ np.linalg.lstsq(shifts, phi)[0]
        return max(np.linalg.det(within.T @ within / 7), 0) ** (1 / 3)

    best = max(map(value, itertools.product(levels, repeat=5)))
    np.testing.assert_allclose([design.value, value(design.points)], best)
    assert 0.5 < design.efficiency_bound < 1


def test_limits_are_parsed_and_never_run():
    a, b = linear_limits(["1 <= -(Temp (C) - 2*u)/4 <= u + 1e1"], ["u", "temp (c)"])
    assert (a.tolist(), b.tolist()) == ([[-0.5, 0.25], [-0.5, -0.25]], [-1, 10])
    assert [part.tolist() for part in linear_limits(["2*u = 1"], ["u"])] == [[[-2], [2]], [-1, 1]]
    for text, cause in (
        ("u*u<1", "linear"),
        ("w<1", "'w' is an unknown name"),
        ("u!1", "got '!'"),
        ("exit()<1", "unknown"),
    ):
        with pytest.raises(ValueError, match=cause):
            linear_limits([text], ["u"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Region([[0, 1]], limits=([[1]], [-1])), "region is empty"),
        (lambda: Region([[0, 10], [0, 20]], mixture=[0, 1], total=100), "sums from 0 to 30"),
        (lambda: Region([[0, 1]] * 2, mixture=[0, 5]), "positions below 2"),
        (lambda: exact(Polynomial(1), [0, 1], 4, blocks=[1, 2]), "add up to n=4"),
        (lambda: exact(Polynomial(2), [0, 1, 2], 4, blocks=3), "3 weights and 2 shifts between blocks"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_terms_give_the_same_features_on_the_host_and_the_device(rng, tmp_path):
    x = np.column_stack([rng.dirichlet(np.ones(3), 30) * 100, rng.integers(3, size=30), rng.random(30)])
    terms = Terms(x, levels={3: "abc"}, mixture=jlr.design.find_mixture(x))
    jlr.save(tmp_path / "terms", terms)
    np.testing.assert_allclose(jlr.load(tmp_path / "terms")(x), terms.matrix(x), atol=1e-5)
    assert (
        terms.mixture == (0, 1, 2) and np.linalg.matrix_rank(terms.matrix(x)) == terms.size() == 3 + 3 + 6 + 3 + 2 + 1
    )


def test_a_region_holds_its_own_corners_and_refuses_a_total_of_nan():
    bounds = np.array([[7.2, 7.4], [36.9, 37.1]])
    assert (
        Region(bounds.tolist()).contains(bounds.T).all() and Region(bounds).contains(bounds.T.astype(np.float32)).all()
    )
    with pytest.raises(ValueError, match="finite total"):
        Region([[0, 1]] * 2, mixture=[0, 1], total=np.nan)


def test_an_exact_name_wins_and_letter_case_is_otherwise_free():
    names = ["T", "t", "Maß", "pH", "PH"]
    a, b = linear_limits(["MASS + 2*t - 3*T <= 1E1", "maß + PH <= t"], names)
    assert a.tolist() == [[-3, 2, 1, 0, 0], [0, -1, 1, 0, 1]] and b.tolist() == [10, 0]
    with pytest.raises(ValueError, match=r"'ph' could be any of \['pH', 'PH'\]"):
        linear_limits(["ph <= 7"], names)
