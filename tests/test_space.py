"""Space, Range, and suggest with no pool."""

import itertools
from fractions import Fraction

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc

import jaxlinreg as jlr
from jaxlinreg import Range, Space

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")
SQUARE = Space({"u": Range(0, 1), "v": Range(0, 1)})
MIXED = Space(
    {
        "rate": Range(1e-5, 1, log=True),
        "depth": Range(1, 12, step=1),
        "drop": Range(0, 0.8, step=0.05),
        "kind": ["a", "b", None],
        "momentum": Range(0, 1),
        "size": [16, 64, 32],
        "fixed": "x",
    },
    where=["depth + 10*drop <= 12.5"],
    forbid=[{"kind": "a", "size": [32, 64]}],
    when={"momentum": {"kind": ["b"]}},
)


def loss(run):
    extra = 4 * (run["momentum"] - 0.8) ** 2 if run["kind"] == "b" else 0.5
    return np.log10(run["rate"] / 1e-3) ** 2 / 2 + ((run["depth"] - 7) / 5) ** 2 + (run["drop"] - 0.25) ** 2 + extra


def points(runs):
    return np.array([list(run.values()) for run in runs])


def assert_in_mixed(runs):
    assert len({tuple(run.items()) for run in runs}) == len(runs) and MIXED.contains(runs).all()
    for run in runs:
        assert [type(run[name]) for name in ("rate", "depth", "drop", "size")] == [float, int, float, int]
        assert 1e-5 <= run["rate"] <= 1 and run["drop"] == round(run["drop"], 2) and run["fixed"] == "x"
        assert run["depth"] + 10 * run["drop"] <= 12.5 and (run["kind"] != "a" or run["size"] == 16)
        assert ("momentum" in run) == (run["kind"] == "b")


@pytest.mark.slow
def test_a_mixed_search_keeps_every_rule_and_closes_in(tmp_path):
    runs = []
    for k in (15, 5, 5, 5, 5):
        new = jlr.suggest(runs, [loss(run) for run in runs], MIXED, k, aim="minimize")
        runs += new.x
    assert_in_mixed(runs)
    assert new.indices is None and min(map(loss, runs)) < 0.2 * min(map(loss, runs[:15])) + 0.1
    # The belief reads the parameters' own values, also once it is saved.
    jlr.save(tmp_path / "belief", new.belief)
    rows = [{**runs[-1], "kind": "b", "momentum": 0.8, "rate": rate} for rate in (1e-5, 1e-3, 0.5)]
    assert jlr.predict(jlr.load(tmp_path / "belief"), rows).mean.argmin() == 1
    assert_in_mixed(jlr.suggest(pd.DataFrame(runs), [loss(run) for run in runs], MIXED, 40, aim="minimize").x)


def test_with_no_labels_it_fills_the_space_evenly_and_goes_on_from_pending_runs(rng):
    first = jlr.suggest([], [], SQUARE, 16).x
    both = points(first + jlr.suggest([], {}, SQUARE, 16, aim={"y": "maximize"}, pending=first).x)
    assert qmc.discrepancy(both) < min(qmc.discrepancy(rng.random((32, 2))) for _ in range(20))
    assert jlr.suggest([], [], SQUARE, 16).x == first != jlr.suggest([], [], SQUARE, 16, key=jax.random.key(1)).x


def test_a_corner_is_returned_exactly_and_once():
    x = np.random.default_rng(0).random((12, 2))
    runs = points(jlr.suggest(x, x.sum(1), SQUARE, 5, aim="maximize").x)
    assert runs[0].tolist() == [1, 1] and len(np.unique(runs, axis=0)) == 5
    assert [1, 1] not in points(jlr.suggest(x, x.sum(1), SQUARE, 5, aim="maximize", pending=[[1, 1]]).x).tolist()


def test_runs_outside_a_narrowed_space_teach_but_do_not_set_the_value_to_beat():
    x = [[0.1, 0.1], [0.1, 0.3], [0.3, 0.1], [0.3, 0.3], [0.2, 0.2], [0.9, 0.9]]
    narrow = Space({"u": Range(0, 0.4), "v": Range(0, 0.4)})
    new = jlr.suggest(x, [0.41, 0.59, 1.01, 1.19, 0.8, 3.6], narrow, 2, aim="maximize")
    assert new.x[0] == {"u": 0.4, "v": 0.4} and new.prediction[0] == pytest.approx(1.6, abs=0.2)


def test_bounds_that_float32_cannot_tell_apart():
    space, t = Space({"t": Range(1.7e9 + 10, 1.7e9 + 50), "v": Range(0.1, 0.6)}), np.linspace(11, 49, 12)
    runs = [{"t": 1.7e9 + each, "v": 0.1 + each % 5 / 10} for each in t]
    best = jlr.suggest(runs, np.square(t - 31), space, 1, aim="minimize").x[0]
    assert abs(best["t"] - 1.7e9 - 31) < 2 and 0.1 <= best["v"] <= 0.6


def test_a_mixture_with_limits():
    parts = {"a": Range(0, 60), "b": Range(10, 100), "c": Range(0, 100, step=5)}
    space = Space(parts, mixture=(list(parts), 100), where=["a - c <= 20"])
    runs = jlr.suggest([], [], space, 10).x
    runs += jlr.suggest(runs, [run["a"] for run in runs], space, 4, aim="maximize").x
    a, b, c = points(runs).T
    np.testing.assert_allclose(a + b + c, 100, rtol=1e-14)
    assert (a - c <= 20).all() and (b >= 10).all() and (c % 5 == 0).all() and a.max() > 54


def test_a_finite_space_repeats_a_run_only_when_none_is_left():
    space = Space({"u": [0, 1, 2], "v": [0, 1]})
    every = [{"u": u, "v": v} for u, v in itertools.product([0, 1, 2], [0, 1])]
    new = jlr.suggest(every[:3], [1.0, 2.0, 0.5], space, 3, aim="maximize", pending=every[3:4]).x
    assert sorted(map(every.index, new[:2])) == [4, 5] and every.index(new[2]) < 4
    with pytest.raises(ValueError, match="7 distinct runs, but the space has only 6"):
        jlr.suggest([], [], space, 7)


def test_two_aims_and_a_limit():
    x = np.random.default_rng(0).random((20, 2))
    y = {"a": x[:, 0] + x[:, 1], "b": 1 - x[:, 0] + x[:, 1], "g": x[:, 0]}
    u, v = points(jlr.suggest(x, y, SQUARE, 4, aim="minimize", require={"g": (None, 0.7)}).x).T
    assert v.max() < 0.05 and u.max() < 0.72 and np.diff(np.sort(u)).min() > 0.08


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Space({}), "0 parameters"),
        (lambda: Space({f"x{i}": 1 for i in range(257)}), "257 parameters; expected 1 to 256"),
        (lambda: Space({"a": []}), "'a' has 0 levels"),
        (lambda: Space({"a": ["x", "x"]}), "'a' lists a level twice"),
        (lambda: Range(0, 1, log=True), "cannot touch zero"),
        (lambda: Range(0, 1, step=2), "step of .* fits no value"),
        (lambda: Range(1, 0), "low <= high"),
        (lambda: Space({"u": Range(0, 1)}, where=["w <= 1"]), "'w' is an unknown name"),
        (lambda: Space({"u": Range(0, 1)}, where=["u >= 2"]), "empty"),
        (lambda: Space({"a": ["x"]}, forbid=[{"a": "x"}]), "The space is empty"),
        (lambda: Space({"a": ["x", "y"]}, forbid=[{"a": "z"}]), "level 'z', which 'a' does not have"),
        (lambda: Space({"a": [1, 2]}, when={"b": {"a": 1}}), "when names 'b'"),
        (lambda: Space({"a": [1, 2], "b": [1, 2]}, when={"a": {"b": 1}, "b": {"a": 1}}), "depends on itself"),
        (lambda: jlr.suggest([{"u": 1}], [1], SQUARE, 1), "Row 0 of x has no finite value for 'v'"),
        (lambda: jlr.suggest([], [], SQUARE, 1, cost=[1]), "cost is about the rows of a pool"),
        (lambda: jlr.suggest([], [], SQUARE, 5000), "the limit is 4,096"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_rounding_keeps_the_ends_and_the_limits_as_decimals():
    parts = {"a": Range(0, 1.23), "b": Range(0, 100), "c": Range(0, 100), "t": Range(3.17, 977.7, log=True)}
    runs = points(Space(parts, mixture=(["a", "b", "c"], 100), resolution=0.01).grid())
    assert all(sum(Fraction(repr(value)) for value in run[:3]) == 100 for run in runs.tolist())
    assert {0, 1.23} <= set(runs[:, 0]) and {3.17, 56, 977.7} <= set(runs[:, 3]) and runs[:, 1:3].max() == 100


def test_many_past_runs():
    x = np.random.default_rng(0).random((300, 2))
    best = points(jlr.suggest(x, np.square(x - [0.3, 0.6]).sum(1), SQUARE, 1, aim="minimize").x)
    np.testing.assert_allclose(best, [[0.3, 0.6]], atol=0.03)
