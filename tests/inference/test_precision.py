"""Variation that float32 would erase is refused where it matters, and a belief that needs float64 keeps it."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import kernels as peer

import jaxlinreg as jlr
from jaxlinreg import basis, criteria, kernels
from jaxlinreg._runtime import devices, float64

from ..reference import process

START = 1.7e9
_rng = np.random.default_rng(0)
UNIT, ASKED_UNIT = _rng.random((40, 2)), _rng.random((60, 2))
X, ASKED = (rows * [1, 1000] + [0, START] for rows in (UNIT, ASKED_UNIT))


def truth(unit):
    return unit[:, 0] + np.sin(4 * unit[:, 1])


Y = truth(UNIT) + 0.05 * _rng.normal(size=40)
BY_KERNEL = jlr.Model(kernels.Matern([1.0, 500.0]), beta=400.0)
SCALED = basis.Rescaled(basis.Polynomial(3), [0, START], [1, 1000])
BY_BASIS = jlr.Model(SCALED, beta=400.0)
allow_warnings = pytest.mark.filterwarnings("ignore::jaxlinreg.PrecisionWarning")


def error_of(belief, asked=ASKED, offset=0):
    return np.sqrt(np.mean(np.square(np.asarray(jlr.predict_mean(belief, asked), float) - offset - truth(ASKED_UNIT))))


CALLS = {
    "condition": lambda model: jlr.condition(model, X, Y),
    "one row": lambda model: jlr.condition(model, X[0], Y[0]),
    "integers": lambda model: jlr.condition(model, X.astype(np.int32), Y),
    "a gap": lambda model: jlr.condition(model, np.vstack([X, [0, np.nan]]), [*Y, 0], sample_weight=[1] * 40 + [0]),
    "evidence": lambda model: jlr.log_evidence(model, X, Y),
    "left out": lambda model: jlr.leave_one_out(model, X, Y),
    "tune": lambda model: jlr.tune(model, X, Y),
    "predict": lambda model: jlr.predict(model, X),
    "select": lambda model: jlr.select(model, X, 2),
    "pending": lambda model: jlr.score(model, np.float32(X), pending=X),
    "targets": lambda model: jlr.score(model, np.float32(X), criterion=criteria.IOptimal(X)),
    "stream": lambda model: jlr.stream.condition(model, X, Y),
    "batches": lambda model: jlr.stream.condition(model, [(X, Y)]),
    "pool on disk": lambda model: jlr.stream.select(model, X, 2),
    "jit": lambda model: jax.jit(lambda y: jlr.condition(model, X, y))(Y),
    "grad": lambda model: jax.grad(lambda model: jlr.log_evidence(model, X, Y))(model),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("model", [BY_KERNEL, BY_BASIS], ids=["kernel", "basis"])
def test_inputs_that_float32_would_erase_are_refused(name, model):
    with pytest.raises(jlr.NumericalError, match="Column 1 of .*float32.*jax_enable_x64"):
        CALLS[name](model)


def test_a_column_is_refused_if_float32_would_erase_its_only_few_changes():
    x = np.column_stack([UNIT[:, 0], 2.0**31 + 100 * (np.arange(40) < 2)])
    with pytest.raises(jlr.NumericalError, match="Column 1 of x"):
        jlr.condition(BY_KERNEL, x, Y)


def test_a_refused_column_of_a_table_is_named():
    frame = pd.DataFrame(X, columns=["dose", "time"])
    with pytest.raises(jlr.NumericalError, match="Column 'time' of x"):
        jlr.least_squares(basis.Encoded(SCALED, jlr.tables.Schema.of(frame)), frame, Y)


@allow_warnings
@pytest.mark.slow
def test_rounding_that_the_model_cannot_notice_does_no_harm():
    expected = process(peer.Matern(1.0, nu=2.5), UNIT[:, :1], Y, 0.01, ASKED_UNIT[:, :1])[0]
    ignoring = kernels.Composed(kernels.Matern(1.0), basis.Columns(basis.Identity(), [0]))
    nearly_constant = [rows * [1, 1e-8] + [0, 0.3] for rows in (UNIT, ASKED_UNIT)]
    for kernel, (x, asked) in (
        (ignoring, (X, ASKED)),
        (kernels.Matern([1.0, 1e9]), (X, ASKED)),
        (kernels.Matern([1.0, 1.0]), nearly_constant),
    ):
        belief = jlr.condition(jlr.Model(kernel, beta=100.0), x, Y)
        np.testing.assert_allclose(jlr.predict_mean(belief, asked), expected, atol=2e-3)
        if kernel is ignoring:
            np.testing.assert_allclose(jlr.predict_mean(belief.to_weights(), asked), expected, atol=0.01)
    picks = jlr.select(belief, asked, 3, cost=1 + 1e-9 * ASKED_UNIT[:, 0]).indices
    assert picks.tolist() == jlr.select(belief, asked, 3).indices.tolist()


@allow_warnings
def test_labels_that_float32_would_erase_are_refused_unless_the_noise_hides_that():
    line = basis.Polynomial(1)
    model = jlr.Model(line, alpha=0, beta=400.0)
    for verb in (jlr.condition, jlr.log_evidence, jlr.tune, jlr.stream.condition):
        with pytest.raises(jlr.NumericalError, match="Column 0 of y .*noise"):
            verb(model, UNIT, Y + 1e7)
    with pytest.raises(jlr.NumericalError, match="Column 0 of y"):
        jlr.least_squares(line, UNIT, Y + 1e7)
    np.testing.assert_allclose(jlr.condition(model, UNIT, 3 + 1e-7 * Y).mean, [3, 0, 0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: jlr.condition(jlr.Model(kernels.Matern([1.0, 500.0]), beta=400.0), X, Y),
        lambda: jlr.condition(jlr.Model(kernels.Matern(1.0), beta=400.0), UNIT, Y + 1e7),
        lambda: jlr.Model(basis.RBF(X[:10], [1.0, 500.0])),
        lambda: jlr.Model(basis.Rescaled(basis.Identity(), X.mean(0), X.std(0))),
        lambda: jlr.condition(jlr.Model(basis.Polynomial(1), alpha=0), X, Y),
        lambda: jlr.least_squares(basis.Polynomial(1), X, Y),
    ],
    ids=["inputs", "labels", "centres", "shift", "posterior", "fit"],
)
def test_a_file_that_float32_would_spoil_is_refused_until_float64_is_on(make, tmp_path):
    with jax.enable_x64(True):
        jlr.save(tmp_path / "saved.npz", make())
        jlr.load(tmp_path / "saved.npz")
    with pytest.raises(jlr.NumericalError, match="float32.*jax_enable_x64"):
        jlr.load(tmp_path / "saved.npz")


@pytest.mark.slow
def test_a_process_that_float32_would_spoil_is_refused_once_float64_is_off():
    with jax.enable_x64(True):
        belief = jlr.condition(BY_KERNEL, X, Y)
    with pytest.raises(jlr.NumericalError, match="Column 1 of the labelled inputs"):
        jlr.predict(belief, jnp.asarray(ASKED))


@pytest.fixture(scope="module", params=["smooth", "quadratic"])
def fitted(request):
    """A belief that needs float64 for its second column."""
    return jlr.fit(pd.DataFrame(X, columns=["dose", "time"]), Y, model=request.param)


@pytest.mark.slow
def test_a_belief_that_needs_a_column_in_float64_refuses_it_in_float32(fitted, tmp_path):
    jlr.save(tmp_path / "saved.npz", fitted)
    frame = pd.DataFrame({"time": np.float32(ASKED[:, 1]), "dose": ASKED[:, 0]})
    for belief in (fitted, jlr.load(tmp_path / "saved.npz")):
        for rounded in (jax.device_put(ASKED), np.float32(ASKED[:1]), frame):
            for verb in (
                jlr.predict,
                jlr.stream.score,
                lambda belief, x: jlr.select(belief, x, 1),
                lambda belief, x: jlr.score(belief, ASKED, pending=x),
                lambda belief, x: jlr.score(belief, ASKED, criterion=criteria.IOptimal(x)),
                lambda belief, x: jlr.condition(belief, x, Y[:1].repeat(len(x))),
            ):
                with pytest.raises(jlr.NumericalError, match="Column 'time' of .* is float32"):
                    verb(belief, rounded)
    assert error_of(fitted, pd.DataFrame({"time": ASKED[:, 1], "dose": np.float32(ASKED[:, 0])})) < 0.15


@pytest.mark.slow
def test_proposed_points_keep_the_digits_that_the_belief_needs(fitted):
    bounds = np.array([[0, 1], [START, START + 1000]])
    proposal = jlr.propose(fitted, bounds, 1, criterion=criteria.UpperBound(0.0))
    grid = np.column_stack([np.ones(1001), START + np.arange(1001)])
    best = grid[np.argmax(jlr.predict_mean(fitted, grid))]
    assert abs(proposal.points[0, 1] - best[1]) < 2


@pytest.mark.slow
def test_float32_is_taken_by_a_belief_that_needs_float64_for_another_reason():
    whole_numbers = np.float32(1e6 + np.arange(40))
    line = jlr.fit(whole_numbers, 0.5 * np.arange(40), model="linear")
    np.testing.assert_allclose(jlr.predict_mean(line, whole_numbers[3:4]), [1.5], atol=1e-3)
    assert error_of(jlr.fit(UNIT, Y + 1e7), jax.device_put(ASKED_UNIT), 1e7) < 0.06


@allow_warnings
@pytest.mark.slow
@pytest.mark.parametrize("model", ["smooth", "quadratic"])
def test_a_fit_predicts_at_close_times_whatever_span_it_was_fitted_on(model):
    noisy = truth(UNIT) + 0.3 * np.random.default_rng(1).normal(size=40)
    asked = np.column_stack([np.full(3, 0.5), [0.9, 0.91, 0.92]])
    expected = jlr.predict_mean(jlr.fit(UNIT, noisy, model=model), asked)
    for span in 3e4 * 1.5 ** np.arange(10):
        belief = jlr.fit(UNIT * [1, span] + [0, START], noisy, model=model)
        np.testing.assert_allclose(jlr.predict_mean(belief, asked * [1, span] + [0, START]), expected, atol=0.03)


@pytest.mark.slow
def test_a_belief_that_needs_float64_is_kept_whole_or_refused(fitted):
    expected = jlr.predict_mean(fitted, ASKED)
    for copied in (pickle.loads(pickle.dumps(fitted)), copy.deepcopy(fitted)):
        np.testing.assert_array_equal(jlr.predict_mean(jax.device_put(copied), ASKED), expected)
    for cut in (jax.device_put(jax.device_get(fitted)), jax.jit(lambda belief: belief)(jax.device_get(fitted))):
        with pytest.raises(jlr.NumericalError, match="needs float64.*have been cut"):
            jlr.predict(cut, ASKED)


@pytest.mark.long
@pytest.mark.parametrize("has_float64", [False, True])
def test_on_a_tpu_the_float64_work_is_done_on_the_cpu(has_float64, monkeypatch):
    if jax.device_count() < 2:
        pytest.skip("It needs a second device to stand for the TPU.")
    tpu = jax.devices()[1]
    monkeypatch.setattr(float64, "platform_of", lambda device: "tpu" if device == tpu else "cpu")
    devices_with_float64 = set()

    def noting(launch):
        def launched(*arguments):
            result = launch(*arguments)
            if any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(result)):
                devices_with_float64.update(jax.tree.leaves(result)[0].devices())
            return result

        return lambda *arguments: launch(*arguments) if devices.is_staging() else launched(*arguments)

    monkeypatch.setattr(devices, "_LAUNCHERS", list(map(noting, devices._LAUNCHERS)))
    with jax.default_device(tpu), jax.enable_x64(has_float64):
        pool = jax.device_put(np.float32(ASKED_UNIT), tpu)
        belief = jlr.fit(UNIT, Y + 1e7, pool=pool)
        assert error_of(pickle.loads(pickle.dumps(belief)), pool, 1e7) < 0.06
        new = jlr.suggest(UNIT, Y + 1e7, pool, 2, aim="maximize")
        assert truth(ASKED_UNIT)[new.indices].max() > truth(ASKED_UNIT).max() - 0.1
        np.testing.assert_allclose(new.prediction - 1e7, truth(ASKED_UNIT)[new.indices], atol=0.15)
        with pytest.raises(TypeError, match="default_device" if has_float64 else "jax_enable_x64"):
            jax.jit(lambda x: jlr.predict_mean(belief, x))(pool)
    assert devices_with_float64 == {jax.devices()[0]}
