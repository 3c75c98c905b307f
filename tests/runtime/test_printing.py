"""Results show their numbers if they are few, and their shapes if they are many or are being traced."""

import jax
import numpy as np
import pandas as pd

import jaxlinreg as jlr


def test_a_prediction_prints_and_has_a_deviation_under_jit_too(dtype):
    model, x = jlr.Model(jlr.basis.Identity(), beta=1 / 9), np.array([0, 4], dtype)
    prediction = jlr.predict(model, x)
    assert repr(prediction) == "Prediction(mean=[0.0, 0.0], variance=[9.0, 25.0], latent_variance=[0.0, 16.0])"
    seen = []

    def deviation(x):
        seen.append(jlr.predict(model, x))
        return seen[0].std

    for std in (prediction.std, jax.jit(deviation)(x)):
        assert std.dtype == dtype
        np.testing.assert_allclose(std, [3, 5], 1e-6)
    assert repr(seen[0]).startswith(f"Prediction(mean=f{8 * dtype.itemsize}[2], ")


def test_a_deviation_stays_in_float64_while_jax_has_that_off():
    variance = np.array([1e-100])
    np.testing.assert_allclose(jlr.Prediction(np.zeros(1), variance, variance).std, [1e-50], 1e-15)


def test_classes_and_the_best_run_print_on_one_line():
    classes = np.array(["no", "yes"])
    few, many = (jlr.Classified(np.resize(classes, n), np.full((n, 2), 0.5), classes) for n in (1, 400))
    assert repr(few) == "Classified(label=['no'], probabilities=[[0.5, 0.5]], classes=['no', 'yes'])"
    assert repr(many) == "Classified(label=str[400], probabilities=f64[400,2], classes=['no', 'yes'])"
    best = jlr.Best(pd.Series({"heat": 60.5, "base": "K"}), 1 / 3, 0.0, 1.0)
    assert repr(best) == "Best(x={'heat': 60.5, 'base': 'K'}, prediction=0.333333, low=0.0, high=1.0)"


def test_a_belief_about_many_outputs_prints_the_first_few():
    outputs = tuple(jlr.Model(jlr.basis.Identity(), beta=beta) for beta in range(1, 31))
    first, *lines, last = repr(jlr.Separate(outputs, (), 0)).splitlines()
    assert first == "Separate(names=(), lead=0, outputs=(" and last == "  and 26 more))"
    assert lines == [f"  {output!r}," for output in outputs[:4]]
