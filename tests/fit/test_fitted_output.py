"""The precision and the calibration of a fitted belief."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxlinreg as jlr
from benchmarks import campaigns, sweeps, workloads

from .. import reference
from ..problems import bowl, suggested, wavy

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


def error_and_coverage(posterior, x, y):
    found = jlr.predict(posterior, x)
    miss = np.asarray(found.mean) - y
    return np.sqrt(np.mean(miss**2)), np.mean(np.abs(miss) < 1.96 * np.sqrt(found.variance))


@pytest.mark.numerical
@pytest.mark.slow
def test_intervals_stay_honest_where_labels_are_not_centres(rng):
    x = rng.random((2000, 4), np.float32)
    y = (wavy(x) + np.sin(6 * x[:, 2] * x[:, 3]) + 0.05 * rng.normal(size=2000)).astype(np.float32)
    first = jlr.fit(x[:100], y[:100], pool=x)
    more = jlr.condition(first, x[100:1000], y[100:1000])
    few_centres = jlr.fit(x[:250], y[:250], pool=x, n_centers=180)
    found = [error_and_coverage(own, x[1000:], y[1000:]) for own in (first, more, few_centres)]
    (error, *others), coverages = zip(*found, strict=True)
    assert max(others) < 0.85 * error and min(coverages) > 0.9


@pytest.mark.long
def test_past_the_rows_that_are_factored_the_mean_is_still_the_exact_one(rng):
    x = rng.random((1700, 3))
    y = wavy(x) + 0.1 * rng.normal(size=1700)
    exact, solved = (jlr.fit(x[:700], y[:700], n_centers=count) for count in (700, 200))
    difference = jlr.predict_mean(solved, x[700:]) - jlr.predict_mean(exact, x[700:])
    assert np.abs(difference).max() < 0.01
    assert 0.9 < error_and_coverage(solved, x[700:], y[700:])[1] < 0.99


@pytest.mark.long
def test_intervals_allow_for_many_widths_that_were_tuned_on_few_labels():
    table, pool, test = sweeps.split(reference.shared("data/large/pol.csv.gz"), 0)
    fits = [jlr.fit(table.x[rows], table.y[rows], pool=table.x[test]) for rows in pool[:1200].reshape(8, 150)]
    coverages = [error_and_coverage(fit, table.x[test], table.y[test])[1] for fit in fits]
    assert 0.93 < np.mean(coverages) < 0.97


@pytest.mark.slow
def test_intervals_narrow_where_the_errors_are_far_less_than_the_kernel_expects():
    table, pool, test = sweeps.split(reference.shared("data/large/bike.csv.gz"), 23)
    belief = jlr.fit(table.x[pool[:480]], table.y[pool[:480]], pool=table.x[test])
    assert 0.9 < error_and_coverage(belief, table.x[test], table.y[test])[1] < 0.99


@pytest.mark.long
def test_data_with_next_to_no_noise_are_fitted_in_float64_whatever_the_setting():
    table = campaigns.load("naval", reference.shared("data"))
    order = np.random.default_rng(0).permutation(len(table.y))
    table = campaigns.Table(table.x[order], table.y[order])
    by_default = jlr.predict_mean(jlr.fit(table.x[:130], table.y[:130], pool=table.x), table.x[-200:])
    with jax.enable_x64(True):
        wide = jlr.predict(jlr.fit(table.x[:130], table.y[:130], pool=table.x), table.x[-200:])
        assert (np.abs(np.asarray(by_default, float) - wide.mean) < 0.1 * np.sqrt(wide.variance)).all()
    losses = []
    for rows in np.arange(120).reshape(4, 30):
        with jax.enable_x64(True):
            found = jlr.predict(jlr.fit(table.x[rows], table.y[rows], pool=table.x), table.x[-200:])
        ours = np.asarray(found.mean), np.sqrt(np.asarray(found.variance))
        exact = campaigns.ReferenceGP(table, rows).predict(np.arange(-200, 0))
        losses.append([-stats.norm.logpdf(table.y[-200:], *each).mean() for each in (ours, exact)])
    assert np.subtract(*np.mean(losses, axis=0)) < 0.5


def test_it_runs_where_a_tpu_is_the_only_device(monkeypatch):
    expected = suggested(aim="maximize")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(jax, "devices", None)
    assert bowl(suggested(aim="maximize").x).max() == pytest.approx(bowl(expected.x).max(), abs=0.01)


@pytest.mark.numerical
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("n", "input_offset", "label_offset"), [(1200, 0, 0), (100, 1.7e9, 0), (100, 0, 1.7e9)])
@pytest.mark.slow
def test_jaxs_defaults_give_float64s_answer(n, input_offset, label_offset):
    x, y = (own.astype(float) for own in workloads.make_inputs(n + 200))
    x, y = x + input_offset, y + label_offset
    with jax.enable_x64(True):
        precise = jax.tree.map(np.asarray, jlr.predict(jlr.fit(x[:n], y[:n]), x[n:]))
    found = jlr.predict(jlr.fit(x[:n], y[:n]), x[n:])
    assert (np.abs(np.asarray(found.mean) - precise.mean) < 0.1 * np.sqrt(precise.latent_variance)).all()
    np.testing.assert_allclose(found.variance, precise.variance, rtol=0.02)


def test_a_fit_learns_far_from_its_first_labels_and_says_when_tracing_needs_float64():
    x, far = np.linspace(0, 3, 40), np.linspace(5, 8, 60)
    belief = jlr.condition(jlr.fit(x, np.sin(2 * x)), far, np.sin(2 * far))
    assert np.abs(jlr.predict_mean(belief, far) - np.sin(2 * far)).max() < 0.01
    with pytest.raises(TypeError, match="needs float64.*jax_enable_x64"):
        jax.jit(lambda at: jlr.predict_mean(belief, at))(far)


@pytest.mark.slow
def test_labels_past_the_factored_ones_do_no_harm_where_there_is_next_to_no_noise(rng, monkeypatch):
    monkeypatch.setattr("jaxlinreg._inference.process.iterative._FACTORED_ROWS", 256)
    x, asked = rng.random((700, 2)), rng.random((500, 2))
    some, many = (jlr.fit(x[:n], wavy(x[:n]), n_centers=256) for n in (256, 700))
    errors = [np.std(jlr.predict_mean(belief, asked) - wavy(asked)) for belief in (some, many)]
    assert errors[1] < errors[0] / 2
