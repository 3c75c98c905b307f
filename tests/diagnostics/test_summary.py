"""Tests of what `summary` says that a model learnt, and of its pictures."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxlinreg as jlr
from jaxlinreg.basis import RBF, Identity, Rescaled
from jaxlinreg.kernels import Composed, Coregion, Features, Matern, Periodic

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::jaxlinreg.diagnostics.ColumnWarning")]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


class Cauchy(jlr.kernels.Kernel):
    positive = tuned = widths = ("scale",)

    def __init__(self, scale):
        self.scale = scale

    def covariance(self, a, b):
        return 1 / (1 + jnp.square((a[:, None] - b) / self.scale).sum(-1))


def line(weights, **options):
    """A prior whose mean is x · weights."""
    return jlr.Model(Identity(), prior_mean=np.array(weights, float), **options)


def reactions(rng, n=40):
    table = pd.DataFrame({"heat": 100 * rng.random(n), "base": rng.choice(["K", "Na"], n), "junk": rng.random(n)})
    return table, 3 * np.sin(table.heat / 15) + 2 * (table.base == "K") + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize(
    ("component", "expected"),
    [
        (Matern([0.3, 2.0]), {"0": 0.3, "1": 2.0}),
        (Cauchy(np.array([0.3, 2.0])), {"0": 0.3, "1": 2.0}),
        (Matern([0.3, 2.0]) + 4.0 * Matern(0.7), {"0": 0.3, "1": 0.7}),
        (Matern(0.5).on(2) + Features(Identity()).on(1), {"0": np.inf, "1": np.nan, "2": 0.5}),
        (Matern(0.5).on("a") * Periodic(1.0, 1.0).on("b"), {"a": 0.5, "b": np.nan}),
        (Matern([1.0, 3.0], categorical=[0]), {"0": np.nan, "1": 3.0}),
        (Rescaled(RBF(np.zeros((3, 2)), 0.5), 7.0, [4.0, -8.0]), {"0": 2.0, "1": 4.0}),
    ],
)
def test_a_prior_gives_the_widths_that_it_was_written_with(component, expected):
    found = jlr.summary(jlr.Model(component, beta=4.0))
    np.testing.assert_equal(found.widths, expected)
    assert found.noise == 0.5 and "x=" in str(found)


@pytest.mark.parametrize("is_double", [False, True])
def test_widths_follow_a_users_transform(rng, is_double):
    x = np.column_stack([rng.lognormal(size=31), rng.normal(size=(31, 3))])
    kernel = Composed(Matern([0.5, 2.0, 1.0]), lambda x: jnp.stack([jnp.log(x[:, 0]), 6 * x[:, 1], 4 * x[:, 1]], 1))
    with jax.enable_x64(is_double):
        widths = jlr.summary(jlr.Model(kernel, prior_mean=lambda x: x[:, 2]), x).widths
    expected = [0.5 * np.median(x[:, 0]), 1 / np.hypot(3, 4), np.nan, np.inf]
    np.testing.assert_allclose(list(widths.values()), expected, rtol=1e-12 if is_double else 1e-5)


def test_the_importance_of_a_line_is_its_slope_times_the_spread(rng):
    x = rng.normal(size=(500, 3)) * [1, 10, 1]
    found = jlr.summary(line([2, 0.5, 0]), x)
    np.testing.assert_allclose(list(found.importance.values()), [2, 5, 0], rtol=0.15, atol=1e-5)
    assert found.ranking == ["1", "0", "2"]
    assert jlr.diagnostics.importance(line([2, 0.5, 0]), x).tolist() == list(found.importance.values())


def test_many_sparse_bits_are_shuffled_in_batches(rng):
    bits = (rng.random((400, 300)) < 0.1).astype(np.uint8)
    weights = rng.normal(size=300)
    found = jlr.summary(line(weights), bits)
    ratios = np.array(list(found.importance.values())) / (np.abs(weights) * bits.std(0))
    assert np.abs(ratios - 1).max() < 0.3 and abs(ratios.mean() - 1) < 0.02
    assert "260 more" in str(found)
    assert "25 most important of 300" in jlr.plot.importance(line(weights), bits).get_title()


def test_names_stay_text_and_the_table_is_aligned(rng):
    x = pd.DataFrame({"a$\\b$": rng.normal(size=50), "<script>": rng.normal(size=50)})
    found = jlr.summary(line([1, 3000]), x)
    header, first, second, _ = str(found).splitlines()
    assert first.startswith("<script>") and first.endswith(" -") and len(header) == len(first) == len(second)
    assert "<script>" not in found._repr_html_() and "&lt;script&gt;" in found._repr_html_()
    jlr.plot.importance(line([1, 3000]), x).figure.canvas.draw()  # As mathematics, the first name would raise.


def test_the_pictures_show_the_importance_and_95_percent_intervals(rng):
    x = np.column_stack([np.linspace(-1, 1, 50), rng.permutation(np.linspace(0, 4, 50))])
    model = line([1, -3], alpha=4.0)
    bars = [bar.get_width() for bar in jlr.plot.importance(model, x).patches]
    assert bars == sorted(jlr.summary(model, x).importance.values(), reverse=True)
    panels = jlr.plot.effects(model, x)
    assert [ax.get_xlabel() for ax in panels] == ["1", "0"]
    grid, mean = panels[1].lines[0].get_data()
    np.testing.assert_allclose(mean, grid - 6, atol=1e-5)
    across, up = panels[1].collections[0].get_paths()[0].vertices.T
    np.testing.assert_allclose(np.abs(up - (across - 6)), 1.96 * np.hypot(across, 2) / 2, rtol=1e-3)


def test_what_cannot_be_done_is_refused(rng):
    x, model = rng.normal(size=(9, 2)), line([1, 2])
    for draw in (jlr.plot.importance, jlr.plot.effects, lambda belief: jlr.summary(belief).curves()):
        with pytest.raises(ValueError, match="keeps no rows.*x="):
            draw(jlr.condition(model, x, x[:, 0]))
    with pytest.raises(ValueError, match="at least one row"):
        jlr.summary(model, x[:0])
    with pytest.raises(ValueError, match=r"no curve for \['heat'\]"):
        jlr.plot.effects(model, x, inputs=["heat"])
    with pytest.raises(ValueError, match="Row 7"):
        jlr.summary(model, np.where(np.arange(9)[:, None] == 7, np.nan, x))
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(jlr.summary)(model)


def test_the_codes_of_tasks_are_levels(rng):
    x = np.column_stack([rng.random(12), np.arange(12) % 2])
    found = jlr.summary(jlr.condition(jlr.Model(Matern(0.5).on(0) * Coregion(2).on(1)), x, x.sum(1)))
    np.testing.assert_equal(found.widths, {"0": 0.5, "1": np.nan})
    assert found.curves("1")[0].levels == ["0", "1"]


@pytest.mark.long
def test_a_fit_is_summarised_in_the_datas_units(rng, tmp_path):
    table, y = reactions(rng)
    belief = jlr.fit(table, y)
    found = jlr.summary(belief)
    assert found.ranking == ["heat", "base", "junk"] and np.isnan(found.widths["base"])
    assert 0.05 < found.noise < 0.2 and found.importance["base"] == pytest.approx(1, rel=0.2)
    assert jlr.diagnostics.findings(belief, table, y).ranking == [
        (name, pytest.approx(jlr.summary(belief, table).importance[name])) for name in found.ranking
    ]
    # With an offset, float32 would erase the column, so this belief computes in float64.
    for offset in (0, 1e13):
        scaled = jlr.summary(jlr.fit(table.assign(heat=1000 * table.heat + offset), 10 * y))
        assert scaled.widths["heat"] == pytest.approx(1000 * found.widths["heat"], rel=0.02)
        assert scaled.importance["heat"] == pytest.approx(10 * found.importance["heat"], rel=0.02)
        assert scaled.noise == pytest.approx(10 * found.noise, rel=0.02)
    jlr.save(tmp_path / "belief.npz", belief)
    assert str(jlr.summary(jlr.load(tmp_path / "belief.npz"))) == str(found)
    assert jlr.summary(belief.to_weights()).widths["heat"] == pytest.approx(found.widths["heat"], rel=0.2)

    both = jlr.fit(table, {"yield": y, "cost": table.junk.where(table.index > 4)})
    together, cost = jlr.summary(both), jlr.summary(both, output="cost")
    assert together.outputs == ("yield", "cost") and cost.ranking[0] == "junk"
    assert together.importance["junk"][1] == cost.importance["junk"] and together.noise[1] == cost.noise
    assert [ax.get_ylabel() for ax in jlr.plot.effects(both)[::3]] == ["yield", "cost"]


@pytest.mark.long
def test_gaps_embeddings_additive_columns_and_classes(rng):
    table, y = reactions(rng, 60)
    vectors = rng.normal(size=(60, 9))
    table = table.assign(heat=table.heat.where(table.index % 9 > 0), text=list(vectors), day=rng.random(60), fixed=1.0)
    with pytest.warns(jlr.diagnostics.ColumnWarning, match="never vary"):
        belief = jlr.fit(table, y + 4 * table.day, missing="fill", additive=["day"])
    found = jlr.summary(belief)
    assert list(found.widths) == list(table) and found.widths["fixed"] == np.inf and np.isnan(found.widths["day"])
    assert found.widths["heat"] < 200 and np.isfinite(found.widths["text"]) and found.ranking[0] == "heat"
    assert {curve.name for curve in found.curves()} == set(table) - {"text"}

    table, _ = reactions(rng)
    classes = jlr.summary(jlr.fit(table, np.where(table.heat > 50, "hot", "cold")))
    (curve,) = classes.curves(limit=1)
    assert (
        curve.name == "heat" and curve.classes == ["cold", "hot"] and curve.mean[0, 1] < 0.1 < 0.9 < curve.mean[-1, 1]
    )


@pytest.mark.long
def test_a_search_is_summarised_by_its_parameters(rng):
    parameters = {"rate": jlr.Range(1e-5, 1, log=True), "kind": ["sgd", "adam"], "momentum": jlr.Range(0, 1)}
    space = jlr.Space(parameters | {"unused": jlr.Range(0, 10)}, when={"momentum": {"kind": ["sgd"]}})
    runs = [{"rate": 10 ** rng.uniform(-5, 0), "kind": "adam", "unused": 10 * rng.random()} for _ in range(36)]
    runs[:14] = [run | {"kind": "sgd", "momentum": rng.random()} for run in runs[:14]]
    y = [(np.log10(run["rate"]) + 3) ** 2 + 3 * run.get("momentum", 0) for run in runs]
    found = jlr.summary(jlr.suggest(runs, y, space, 1, aim="minimize").belief)
    assert found.ranking[0] == "rate" and found.ranking[-1] == "unused"
    rate, momentum = found.curves(["rate", "momentum"])
    assert rate.is_log and 5e-4 < rate.grid[rate.mean.argmin()] < 2e-3
    assert np.isfinite(momentum.x).sum() == 14 and momentum.mean[-1] > momentum.mean[0] + 1


def test_a_summary_imports_no_extra():
    code = """
import sys, jaxlinreg as jlr
found = jlr.summary(jlr.Model(jlr.basis.Identity()), [[1.0], [2.0]])
str(found), found._repr_html_()
assert not {"pandas", "matplotlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
