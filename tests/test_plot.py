import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import jaxlinreg as jlr
from jaxlinreg.gaussian import Gaussian


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_predictive_bands_are_two_standard_deviations(ax):
    assert jlr.plot.predictive(jlr.Model(jlr.basis.Identity(), alpha=1 / 9, beta=1 / 16), [1.0, 0.0], ax=ax) is ax
    assert ax.lines[0].get_xdata().tolist() == [0, 1]
    np.testing.assert_allclose([band.get_paths()[0].vertices[:, 1].max() for band in ax.collections], [6, 10], 1e-5)
    with pytest.raises(ValueError, match="scalar inputs"):
        jlr.plot.predictive(jlr.Model(jlr.basis.Identity()), np.ones((3, 2)), ax=ax)


def test_ellipses_lie_at_whole_mahalanobis_distances(ax):
    covariance = np.array([[2.0, 1.0], [1.0, 1.0]])
    jlr.plot.weights(Gaussian([1.0, 2.0], covariance), ax=ax)
    assert len(ax.patches) == 3
    for radius, ellipse in enumerate(ax.patches, 1):
        offsets = ellipse.get_xy() - [1, 2]
        np.testing.assert_allclose((offsets @ np.linalg.inv(covariance) * offsets).sum(1), radius**2, 1e-4)


def test_other_numbers_of_weights_get_bars(ax):
    jlr.plot.weights(Gaussian([1.0, 2.0, 3.0], np.diag([1.0, 4.0, 9.0])), ax=ax)
    assert [bar[:, 1].tolist() for bar in ax.collections[0].get_segments()] == [[-1, 3], [-2, 6], [-3, 9]]


def test_selection_marks_the_picked_rows(ax, rng):
    pool = rng.random((9, 3))
    jlr.plot.selection(pool, [4, 1], labelled=pool[:2], columns=(2, 0), ax=ax)
    np.testing.assert_array_equal(ax.collections[-1].get_offsets(), pool[[4, 1]][:, [2, 0]])


@pytest.mark.parametrize("form", [None, "list", "records"])
def test_selection_reads_tables_by_name(ax, rng, form):
    pool = pd.DataFrame({"u": rng.random(9), "v": rng.random(9), "base": ["K", "Na", "Li"] * 3})
    tables = [table.to_dict(form) if form else table for table in (pool, pool.loc[1:2, ["base", "v", "u"]])]
    jlr.plot.selection(tables[0], [4, 1], labelled=tables[1], ax=ax)
    np.testing.assert_array_equal(ax.collections[1].get_offsets(), pool.loc[1:2, ["u", "v"]])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("u", "v")
    ax = jlr.plot.selection(tables[0], [4, 0], labelled=tables[1], columns=("v", "base"))
    ticks = [tick.get_text() for tick in ax.get_yticklabels()]
    drawn = [[ticks[int(height)] for _, height in dots.get_offsets()] for dots in ax.collections[1:]]
    assert drawn == [["Na", "Li"], ["Na", "K"]]


def test_backtest_draws_each_curve():
    curves = {"random": np.array([1.0, 1.0]), "Variance": np.array([1.0, 0.8])}
    errors = {name: np.stack([curve, 3 * curve]) for name, curve in curves.items()}
    intervals = {name: own.T for name, own in errors.items()}
    result = jlr.diagnostics.Backtest(np.array([5, 9]), errors, curves, intervals, {}, {}, {})
    for relative, last in ((True, 0.8), (False, 1.6)):
        ax = jlr.plot.backtest(result, relative=relative)
        assert (ax.lines[1].get_label(), ax.lines[1].get_ydata()[-1]) == ("Variance", pytest.approx(last))
    plt.close("all")


def test_a_front_and_a_searchs_progress():
    y = {"cost": [1, 2, 3, 0, 0.5], "time": [5, 2, 3, 9, np.nan], "heat": [0, 0, 0, 7, 0]}
    ax = jlr.plot.front(y, "minimize", require={"heat": (None, 1)})
    assert ax.lines[0].get_xydata().tolist() == [[1, 5], [2, 2]] and (ax.get_xlabel(), ax.get_ylabel()) == (
        "cost",
        "time",
    )
    ax = jlr.plot.progress([3, np.nan, 4, 1, 2], "minimize")
    assert ax.lines[0].get_ydata().tolist() == [3, 3, 3, 1, 1] and ax.lines[1].get_xdata().tolist() == [2]


def test_classes_are_not_drawn_as_quantities(ax):
    rates = {"random": np.full((2, 2), 0.25)}
    result = jlr.diagnostics.Backtest(np.array([5, 9]), rates, {}, {}, {}, {}, {"random": 1 - rates["random"]})
    assert jlr.plot.backtest(result, relative=False, ax=ax).get_ylabel() == "test error rate"
    with pytest.raises(ValueError, match="no best label"):
        jlr.plot.backtest(result, best=True, ax=ax)
    found = jlr.diagnostics.Findings("kind", {}, *np.ones((3, 4)), None, [], [], has_classes=True)
    with pytest.raises(ValueError, match="cannot draw classes"):
        jlr.plot.left_out(found, ax=ax)
