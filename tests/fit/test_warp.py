"""The scale on which a search's labels are modelled."""

import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg._fit.warp import LabelWarp

from ..problems import POOL, Y, bowl, suggested

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


@pytest.mark.slow
def test_the_evidence_bends_labels_that_span_decades_and_leaves_a_noisy_bowl_alone():
    for y, is_sharpened in ((-np.exp(-8 * Y), True), (Y, False)):
        chosen, forced, other = (
            jlr.predict(suggested(y=y, aim="maximize", sharpen=flag).belief, POOL).mean
            for flag in (None, is_sharpened, not is_sharpened)
        )
        assert np.std(chosen - forced) < 0.5 * np.std(chosen - other)


@pytest.mark.parametrize("strength", [-14, -2, 0, 2, 14])
def test_a_warp_rises_can_be_undone_and_has_the_slope_that_it_says(strength):
    warp, labels = LabelWarp(3.0, 10.0, strength), np.linspace(-5, 20, 52)
    assert (np.diff(values := warp.forward(labels)) > 0).all()
    np.testing.assert_allclose(warp.inverse(values), labels, rtol=1e-6)
    np.testing.assert_allclose(warp.slope(labels), (warp.forward(labels + 1e-6) - values) / 1e-6, rtol=1e-3)


@pytest.mark.long
def test_rare_good_runs_get_the_same_predictions_for_any_k_or_a_constant_column(rng):
    pool = np.indices((8,) * 4).reshape(4, -1).T[rng.permutation(4096)[:1000]]
    y = np.append([1, 1], 0.01 * rng.normal(size=98))
    wider = np.column_stack([pool, np.ones(1000)])
    found = [
        jlr.suggest(own[:100], y, own, k, aim="maximize", categorical=range(4)).prediction[:32]
        for own, k in ((pool, 32), (pool, 33), (wider, 33))
    ]
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=1e-4)


def test_intervals_cover_the_picks_of_a_log_normal_response():
    covered = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        y, rows = np.exp(bowl(POOL) + 0.3 * rng.normal(size=1000)), rng.permutation(1000)[:30]
        new = jlr.suggest(POOL[rows], y[rows], POOL, 4, aim="maximize", mask=~np.isin(np.arange(1000), rows))
        covered += list((new.low < y[new.indices]) & (y[new.indices] < new.high))
    assert np.mean(covered) >= 0.85
