"""Compiled programs are bounded in number, and those in use are kept."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlinreg as jlr
from jaxlinreg._runtime import program_cache

X = np.linspace(0, 1, 5, dtype=np.float32)


def live_programs():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.long
def test_a_function_written_in_a_loop_does_not_fill_memory_or_push_out_other_programs(compilations):
    ordinary = jlr.Model(jlr.basis.Polynomial(2))
    jlr.predict_mean(ordinary, X)
    before = live_programs()
    for _ in range(160):
        jlr.predict_mean(jlr.Model(lambda x: jnp.sqrt(x)), X)
    assert live_programs() - before < 135
    compilations.clear()
    jlr.predict_mean(ordinary, X)
    assert not compilations


def test_a_captured_value_that_keeps_changing_leaves_one_program():
    captured = {"scale": 1.0}
    model = jlr.Model(lambda x: captured["scale"] * x, prior_mean=[1.0])
    jlr.predict_mean(model, X)
    before = live_programs()
    for captured["scale"] in (2.0, 3.0, 4.0, 5.0):
        np.testing.assert_allclose(jlr.predict_mean(model, X), captured["scale"] * X)
    assert live_programs() <= before


def test_new_shapes_push_out_only_the_programs_that_are_not_in_use(monkeypatch, compilations):
    monkeypatch.setattr(program_cache, "_entries", type(program_cache._entries)())
    monkeypatch.setattr(program_cache, "MAX_PROGRAMS", 3)
    model = jlr.Model(jlr.basis.Identity())
    before = live_programs()
    jlr.predict_mean(model, X)
    for n_columns in range(2, 8):
        jlr.predict_mean(model, np.ones((5, n_columns), np.float32))
        compilations.clear()
        jlr.predict_mean(model, X)
        assert not compilations
    assert live_programs() - before <= 3
