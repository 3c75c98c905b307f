"""Designs, in float64."""

import contextlib
import io

import jax
import numpy as np

import jaxlinreg as jlr

from .measure import Row, Unavailable, peer, run, speed_up, timed

QUADRATIC = jlr.basis.Polynomial(2)


@contextlib.contextmanager
def quietly():
    """pyoptex prints as it works, which would break up the table."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def d_value(points):
    phi = np.asarray(QUADRATIC(np.asarray(points, float)))
    return np.exp(np.linalg.slogdet(phi.T @ phi / len(phi))[1] / phi.shape[1])


def pyoptex_design(d, n):
    """The time of ten tries, after a call to warm it up, and the best design."""
    doe, terms = peer("pyoptex.doe.fixed_structure", "pyoptex"), peer("pyoptex.utils.model", "pyoptex")
    factors = [doe.Factor(f"x{j}") for j in range(d)]
    expand = terms.model2Y2X(terms.partial_rsm_names({factor.name: "quad" for factor in factors}), factors)
    metric = peer("pyoptex.doe.fixed_structure.metric", "pyoptex").Dopt()
    problem = doe.create_parameters(factors, doe.default_fn(factors, metric, expand), n)

    def search(tries):
        peer("pyoptex._seed", "pyoptex").set_seed(0)
        return doe.create_fixed_structure_design(problem, n_tries=tries)[0].to_numpy(float)

    with quietly():
        search(1)
        return timed(lambda: search(10))


def limited_and_blocked():
    """A quadratic in three factors and 18 runs: under x0 + x1 + x2 ≤ 1, and in three blocks of fixed effect."""
    doe, terms = peer("pyoptex.doe.fixed_structure", "pyoptex"), peer("pyoptex.utils.model", "pyoptex")
    metric = peer("pyoptex.doe.fixed_structure.metric", "pyoptex").Dopt
    box = [[-1.0, 1.0]] * 3
    factors = [doe.Factor(f"x{j}", levels=np.linspace(-1, 1, 21).tolist()) for j in range(3)]
    blocks = np.repeat(np.eye(3), 6, 0)
    expand = terms.model2Y2X(terms.partial_rsm_names({factor.name: "quad" for factor in factors}), factors)
    script = peer("pyoptex.doe.constraints", "pyoptex").parse_constraints_script
    with quietly():
        breaks = script("`x0` + `x1` + `x2` > 1.000001", factors, exclude=True)
    peer("pyoptex._seed", "pyoptex").set_seed(0)

    def theirs(expansion, **options):
        problem = doe.create_parameters(
            factors, doe.default_fn(factors, metric(**options.pop("metric", {})), expansion, **options), 18
        )
        with quietly():
            return doe.create_fixed_structure_design(problem, n_tries=10)[0].to_numpy(float)

    def with_blocks(runs, features, random=False, subset=None):
        return runs, np.column_stack([features, (blocks - 1 / 3)[slice(None) if subset is None else subset, 1:]])

    def blocked_d(points):
        phi = np.asarray(QUADRATIC(points))
        shifts = blocks - 1 / 3
        within = phi - shifts @ np.linalg.lstsq(shifts, phi)[0]
        return np.linalg.det(within.T @ within / 18) ** (1 / 10)

    ours = jlr.design.continuous(QUADRATIC, jlr.design.Region(box, limits=([[1, 1, 1]], [1])), 18)
    best = d_value(theirs(expand, constraints=breaks))
    yield Row("3 factors, 18 runs, one limit: D", None, f"pyoptex {best:.4f}", d_value(ours.points), "{:.4f}", best)
    ours = jlr.design.continuous(QUADRATIC, box, 18, blocks=3)
    best = blocked_d(theirs(expand, metric={"cov": with_blocks}))
    yield Row(
        "3 factors, 18 runs, three blocks: D", None, f"pyoptex {best:.4f}", blocked_d(ours.points), "{:.4f}", best
    )


def split_plots():
    """A quadratic, with the first factors hard to change, and as much variance between plots as within."""
    doe, terms = peer("pyoptex.doe.fixed_structure", "pyoptex"), peer("pyoptex.utils.model", "pyoptex")
    metric = peer("pyoptex.doe.fixed_structure.metric", "pyoptex").Dopt
    for d, n_hard, n_plots, size in ((3, 1, 5, 4), (5, 2, 8, 4)):
        plots = np.repeat(np.arange(n_plots), size)
        effect = doe.RandomEffect(plots, ratio=1.0)
        factors = [doe.Factor(f"x{j}", effect if j < n_hard else None) for j in range(d)]
        expand = terms.model2Y2X(terms.partial_rsm_names({factor.name: "quad" for factor in factors}), factors)
        problem = doe.create_parameters(factors, doe.default_fn(factors, metric(), expand), len(plots))
        peer("pyoptex._seed", "pyoptex").set_seed(0)
        with quietly():
            phi = np.asarray(QUADRATIC(doe.create_fixed_structure_design(problem, n_tries=10)[0].to_numpy(float)))
        information = phi.T @ np.linalg.solve(np.eye(len(plots)) + (plots[:, None] == plots), phi) / len(plots)
        best = np.linalg.det(information) ** (1 / phi.shape[1])
        grid = np.indices((5,) * d).reshape(d, -1).T / 2 - 1
        ours = jlr.design.split_plot(QUADRATIC, grid, len(plots), hard=range(n_hard), plots=n_plots)
        name = f"{d} factors, {n_hard} hard to change, {n_plots} plots of {size}: D"
        yield Row(name, None, f"pyoptex {best:.4f}", float(ours.value), "{:.4f}", best * (1 - 1e-9))


def rows(shrink):
    with jax.enable_x64(True):
        candidates = np.random.default_rng(0).normal(size=(100_000 // shrink, 50))
        ours = run(lambda x: jlr.design.approximate(jlr.basis.Identity(), x, tol=1e-3), candidates, repeats=1)
        bound = float(ours.result.efficiency_bound)
        yield Row("`approximate` D, 100,000 × 50", ours, "", bound, "certified to {:.4f}", 0.999)
        for d, n in ((6, 40), (8, 60)):
            name = f"`continuous`, quadratic in {d} factors, {n} runs"
            ours = run(lambda box, n=n: jlr.design.continuous(QUADRATIC, box, n), np.tile([-1.0, 1.0], (d, 1)))
            value = d_value(ours.result.points)
            try:
                seconds, points = pyoptex_design(d, n)
            except Unavailable as reason:
                yield Row(name, ours, f"pyoptex: {reason}", value, "D = {:.4f}")
                continue
            yield speed_up(name, ours, "pyoptex, 10 tries", seconds, 1)
            yield Row("its D", None, f"pyoptex {d_value(points):.4f}", value, "{:.4f}", d_value(points))
        yield from limited_and_blocked()
        yield from split_plots()
