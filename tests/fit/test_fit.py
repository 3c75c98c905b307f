"""jlr.fit, from raw inputs to a belief in the user's units."""

import re
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from sklearn.linear_model import BayesianRidge

import jaxlinreg as jlr
from benchmarks import campaigns
from jaxlinreg.criteria import Coverage, IOptimal, UpperBound

from .. import reference
from ..reference import close


def wavy(x):
    return 5000 + 40 * np.sin(x[:, 0] / 20) * np.cos(x[:, 1] * 3e3)


@pytest.fixture
def pool(rng):
    return rng.random((200, 2)) * [100, 1e-3] + [300, 0]


def test_it_is_the_gaussian_process_with_its_own_hyperparameters(dtype, rng, pool):
    y = wavy(pool[:50]) + rng.normal(size=50)
    belief = jlr.fit(pool[:50], y, pool=pool)
    asked = np.concatenate([pool, [[900, 0.5]]])
    kernel, noise = reference.default_kernel(belief.model, asked), 1 / float(belief.model.beta)
    gain = np.linalg.solve(kernel[:50, :50] + noise * np.eye(50), kernel[:50])
    prediction = jlr.predict(belief, asked)
    np.testing.assert_allclose(prediction.mean[:200], y.mean() + ((y - y.mean()) @ gain)[:200], atol=0.1)
    np.testing.assert_allclose(prediction.latent_variance, kernel.diagonal() - (gain * kernel[:50]).sum(0), rtol=0.05)
    assert np.sqrt(np.mean(np.square(prediction.mean[:200] - wavy(pool)))) < 3
    np.testing.assert_array_equal(jlr.predict(jlr.fit(pool[:50], y, pool=pool), asked).mean, prediction.mean)


def test_the_tuned_process_is_at_the_peak_of_a_dense_formula(rng):
    z = np.column_stack([rng.normal(size=30), rng.integers(3, size=30)])
    y = np.sin(2 * z[:, 0]) + 0.3 * z[:, 1] + 0.1 * rng.normal(size=30)
    y = (y - y.mean()) / y.std()
    model = jlr.fit(z, y, categorical=[1]).model
    _, line, smooth = model.kernel.kernel.kernel.kernels
    levels = np.eye(3)[z[:, 1].astype(int)]
    indicators = np.column_stack([stats.zscore(z[:, 0]), levels - levels.mean(0)])
    centre = np.append([0.2 + np.log(indicators.var(0).sum()) / 2] * 2, [0, -0.5, -3])
    covariance = np.diag(np.square([0.8, 0.8, 1.5, 1.5, 2])) + 0.49 * np.outer(*[[1, 1, 0, 0, 0]] * 2)

    def dense(logs):
        u, (signal, linear, noise) = indicators / np.exp(logs[[0, 1, 1, 1]]), np.exp(logs[2:])
        r = 5**0.5 * cdist(u, u)
        kernel = 1 + linear * u @ u.T + signal * (1 + r + r * r / 3) * np.exp(-r) + noise * np.eye(30)
        prior = (logs - centre) @ np.linalg.solve(covariance, logs - centre)
        return stats.multivariate_normal.logpdf(y, cov=kernel) - prior / 2

    best = np.log([*smooth.kernel.width, smooth.variance, line.variance, model.alpha / model.beta])
    assert dense(best) > -optimize.minimize(lambda logs: -dense(logs), centre).fun - 0.1 > dense(centre) + 5


@pytest.mark.slow
def test_frames_are_matched_by_name_and_text_is_a_category(rng, tmp_path):
    frame = pd.DataFrame({"heat": rng.uniform(60, 100, 200), "solvent": rng.choice(["water", "ethanol", "oil"], 200)})
    y = 0.5 * frame.heat + 10 * (frame.solvent == "oil") + 0.1 * rng.normal(size=200)
    belief = jlr.fit(frame[:40], y[:40], pool=frame)
    jlr.save(tmp_path / "belief", belief)
    shuffled = frame.assign(note="x")[["note", "solvent", "heat"]]
    np.testing.assert_allclose(jlr.predict(jlr.load(tmp_path / "belief"), shuffled).mean, y, atol=0.5)
    more = jlr.condition(belief, shuffled[40:60], y[40:60])
    for criterion in (IOptimal(shuffled[:9]), Coverage(shuffled[:60])):
        picks = jlr.select(more, shuffled, 3, criterion=criterion, pending=frame[60:62]).indices
        assert (
            picks.tolist()
            == jlr.stream.select(more, frame, 3, criterion=criterion, pending=frame[60:62]).indices.tolist()
        )
    with pytest.warns(jlr.AssumptionWarning, match="'solvent' has the levels \\['brine'\\]"):
        spread = jlr.predict(belief, pd.DataFrame({"heat": 80, "solvent": ["brine", "oil"]})).latent_variance
    assert spread[0] > 100 * spread[1]
    with pytest.raises(ValueError, match=r"lacks the columns \['heat'\]"):
        jlr.predict(belief, frame[["solvent"]])
    codes = np.column_stack([frame.heat, 7 * pd.factorize(frame.solvent)[0]])
    close(
        jlr.predict(jlr.fit(codes[:40], y[:40], pool=codes, categorical=[1]), codes).mean,
        jlr.predict(belief, frame).mean,
        9,
    )


@pytest.mark.slow
def test_each_output_has_its_own_noise(rng, tmp_path):
    x = rng.uniform(-1, 1, (200, 2))
    y = pd.DataFrame({"clean": np.sin(3 * x[:, 0]), "noisy": 3 * np.sin(3 * x[:, 1])}) + rng.normal(size=(200, 2)) * [
        0.01,
        1,
    ]
    jlr.save(tmp_path / "both", jlr.fit(x[:150], y[:150], pool=x))
    belief = jlr.condition(jlr.load(tmp_path / "both"), x[150:], y[150:][["noisy", "clean"]])
    prediction = jlr.predict(belief, x)
    np.testing.assert_allclose(np.sqrt(prediction.variance - prediction.latent_variance)[0], [0.01, 1], rtol=0.3)
    close(jlr.predict_mean(jlr.stream.condition(belief.model, x, y.to_numpy()), x), prediction.mean, 100)
    assert (
        jlr.select(belief, x, 1, criterion=UpperBound(0, output="noisy")).indices[0] == prediction.mean[:, 1].argmax()
    )
    with pytest.raises(ValueError, match="2 outputs. Say which UpperBound is about with output="):
        jlr.select(belief, x, 1, criterion=UpperBound())


def test_a_line_is_carried_far_beyond_its_labels_and_many_rows_settle_the_noise(rng):
    x = rng.normal(size=(500, 3))
    line = jlr.fit(x, x @ [1, -2, 0] + 0.1 * rng.normal(size=500))
    assert float(line.model.beta) ** -0.5 == pytest.approx(0.1, rel=0.12)
    far = jlr.predict(line, [[30, 0, 0]])
    assert abs(far.mean[0] - 30) < min(0.6, far.variance[0] ** 0.5)


def test_thousands_of_inputs_give_a_small_file_and_skip_columns_that_never_vary(rng, tmp_path):
    bits = (rng.random((300, 4096)) < 0.05 * (np.arange(4096) % 2)).astype(np.uint8)
    belief = jlr.fit(bits[:100], bits[:100, 1:200].sum(1), pool=bits)
    jlr.save(tmp_path / "wide", belief)
    assert len(belief.model.kernel.kernel.basis.positions) == 2048 and (tmp_path / "wide").stat().st_size < 4e6
    close(jlr.predict(jlr.load(tmp_path / "wide"), bits).variance, jlr.predict(belief, bits).variance)


def test_few_labels_give_a_plausible_noise(rng):
    grid = np.array(
        [[a, b] for a in (-1, 0, 1) for b in (-1, 0, 1)]
        + [[0.5, 0.5], [-0.5, 0.5], [0.5, -0.5], [-0.5, -0.5], [0, 0], [0, 0]]
    )
    truth = 60 + 8 * grid[:, 0] - 5 * grid[:, 1] ** 2
    noises = [float(jlr.fit(grid, truth + 2 * rng.normal(size=15)).model.beta) ** -0.5 for _ in range(8)]
    assert min(noises) > 0.7 and max(noises) < 5


@pytest.mark.parametrize(
    ("x", "y", "message", "mean"),
    [
        ([[1.0, 2.0]], [7.0], "With 1 labels", 7),
        (np.arange(8.0), np.full(8, 7.0), "Every label is the same", 7),
        (np.c_[np.arange(8.0), [0.3, 0.1 + 0.2] * 4], np.arange(8.0), r"never vary in x.*\['1'\]", 0),
        (np.arange(30.0), np.append(np.linspace(0, 2, 29), 1e3), r"Rows \[29\].* such as 1000", 0),
        (np.arange(12.0) % 8, np.arange(12.0) % 8, "4 exact copies", 0),
    ],
)
def test_what_it_assumes_is_a_warning(x, y, message, mean):
    with warnings.catch_warnings(record=True, action="always", category=jlr.AssumptionWarning) as caught:
        belief = jlr.fit(x, y)
    assert any(pd.Series([str(warning.message) for warning in caught]).str.contains(message))
    prediction = jlr.predict(belief, np.asarray(x)[:1] + 0.01)
    assert prediction.mean[0] == pytest.approx(mean, abs=0.1)
    assert 0 < prediction.variance[0] < np.inf


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jlr.fit([1.0, np.nan], [1, 2]), ValueError, "Row 1 of x has a missing"),
        (lambda: jlr.fit(pd.DataFrame({"a": ["u", None]}), [1, 2]), ValueError, "Row 1 of x has a missing"),
        (lambda: jlr.fit([1, 2], [np.inf, 2]), ValueError, "Row 0 of y"),
        (lambda: jlr.fit([], []), ValueError, "at least one label"),
        (lambda: jlr.fit([1, 2], [1, 2], pool=[[1, 2]]), ValueError, "pool with 1 columns"),
        (lambda: jlr.fit([1, 2], [1, 2], categorical=["a"]), ValueError, "positions below 1 in categorical"),
        (lambda: jlr.fit([1, 2], ["yes", "no"], classes=False), TypeError, "Labels must be numbers"),
        (lambda: jlr.fit(np.arange(6), 1e81 * np.arange(6)), jlr.NumericalError, "labels vary by about 5.0e.81"),
        (lambda: jlr.fit(np.arange(6), 1e-81 * np.arange(6)), jlr.NumericalError, "labels vary by about 5.0e-81"),
        (lambda: jlr.fit([1, 2], {"a": [1, 2], "b": [None, None]}), ValueError, "'b' has none"),
        (lambda: jax.jit(jlr.fit)(np.ones(3), np.ones(3)), TypeError, "cannot be traced"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")
@pytest.mark.long
def test_a_real_campaign_does_as_well_as_an_exact_process():
    table = campaigns.load("concrete", reference.shared("data"))
    ours, exact = (
        campaigns.learning(table, learner, range(2)) for learner in (campaigns.Suggested, campaigns.ReferenceGP)
    )
    assert ours["error chosen"] < exact["error chosen"]
    assert min(ours[f"coverage {stage}"] for stage in ("12", "30", "130", "chosen")) > 0.8


@pytest.mark.slow
def test_a_loop_whose_rows_grow_compiles_in_few_of_its_rounds(rng, compilations):
    x, compiling = rng.random((700, 3)), 0
    y, free = np.sin(4 * x).prod(1) + 0.05 * rng.normal(size=700), np.arange(700) >= 30
    for _ in range(8):
        compilations.clear()
        belief = jlr.fit(x[~free], y[~free], pool=x)
        jlr.predict(belief, x[~free])
        free[
            np.flatnonzero(free)[np.asarray(jlr.select(belief, x[free], 20, pending=x[: free.sum() // 20]).indices)]
        ] = False
        compiling += bool(compilations)
    assert 0 < compiling <= 3


def test_a_small_selection_keeps_its_program_as_the_labels_grow(rng, compilations):
    x = rng.random((700, 3))
    y = np.sin(4 * x).prod(1) + 0.05 * rng.normal(size=700)
    few, more = (jlr.fit(x[:n], y[:n], pool=x) for n in (30, 100))
    jlr.select(few, x, 20)
    compilations.clear()
    picks = jlr.select(more, x, 20)
    assert not compilations
    assert picks.indices[0] == np.argmax(jlr.predict(more, x).latent_variance)


def test_its_model_is_made_of_public_parts_and_can_be_differentiated_mapped_and_tuned(x64, rng, pool):
    x, y = pool[:50], wavy(pool[:50]) + rng.normal(size=50)
    model, path = jlr.fit(x, y, pool=pool).model, "kernel.kernel.kernel.kernels.2.kernel.width"
    assert set(re.findall(r"(\w+)\(", repr(model.kernel))) - {"Schema"} <= {*jlr.basis.__all__, *jlr.kernels.__all__}

    def with_width(factor):
        name = lambda keys: jax.tree_util.keystr(keys, simple=True, separator=".")  # noqa: E731
        return jax.tree.map_with_path(lambda keys, leaf: leaf * factor if name(keys) == path else leaf, model)

    evidence = jax.vmap(lambda factor: jlr.log_evidence(with_width(factor), x, y))(np.array([2.9999, 3.0001]))
    kernel = jax.grad(jlr.log_evidence)(wrong := with_width(3.0), x, y).kernel.kernel.kernel.kernels[2].kernel
    width = model.kernel.kernel.kernel.kernels[2].kernel.width
    assert kernel.width @ width == pytest.approx(np.diff(evidence)[0] / 2e-4, rel=1e-4)
    tuned = jlr.tune(wrong, x, y, trainable=[path])
    assert tuned.log_evidence >= jlr.log_evidence(model, x, y) - 1e-3 > evidence[0]


def test_outputs_with_missing_labels_are_fitted_on_their_own_rows(rng, pool):
    y = np.column_stack([wavy(pool[:60]), pool[:60, 0]]) + rng.normal(size=(60, 2))
    y[:10, 0] = y[50:, 1] = np.nan
    close(
        jlr.predict(jlr.fit(pool[:60], y, pool=pool), pool).mean[:, 0],
        jlr.predict(jlr.fit(pool[10:60], y[10:, 0], pool=pool), pool).mean,
        20,
    )


def ridge_error(x, y):
    return np.std(BayesianRidge().fit(x[:100], y[:100]).predict(x[100:]) - y[100:])


@pytest.mark.parametrize("kind", ["falling scales", "counts", "dead unit"])
@pytest.mark.long
def test_wide_inputs_keep_their_geometry(rng, kind):
    x = rng.normal(size=(1000, 300)) / np.arange(1, 301)
    if kind == "counts":
        x = rng.poisson(3 / np.arange(1, 301), (1000, 300)).astype(float)
    if kind == "dead unit":
        x[:, -1] = np.where(np.arange(1000) < 995, 1e-33 * rng.random(1000), 0.1)
    y = x[:, :5].sum(1) + 0.1 * rng.normal(size=1000)
    with warnings.catch_warnings(action="ignore", category=jlr.AssumptionWarning):
        mean = jlr.predict(jlr.fit(x[:100], y[:100], pool=None if kind == "dead unit" else x), x[100:]).mean
    assert np.std(mean - y[100:]) < 1.1 * ridge_error(x, y)


def test_wide_inputs_that_bend_get_a_kernel(rng):
    hidden = rng.normal(size=(500, 3))
    x, y = hidden @ rng.normal(size=(3, 300)), np.sin(hidden).prod(1) + 0.02 * rng.normal(size=500)
    assert np.std(jlr.predict(jlr.fit(x[:250], y[:250], pool=x), x[250:]).mean - y[250:]) < 0.5 * ridge_error(x, y)


def test_one_sentinel_does_not_hide_that_float32_would_erase_a_column():
    times = np.append(0, 1.7e9 + np.arange(30.0))
    y = np.sin(np.arange(31) / 5)
    assert np.abs(jlr.predict_mean(jlr.fit(times, y), times[1:]) - y[1:]).max() < 0.05
