"""Space, Range, and suggest with no pool."""

import datetime
import itertools
import types
from fractions import Fraction
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from scipy.spatial.distance import pdist
from scipy.stats import loguniform, qmc

import jaxlinreg as jlr
from jaxlinreg import Range, Space

from ...problems import SQUARE, bowl, points

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")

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


def assert_in_mixed(runs):
    assert len({tuple(run.items()) for run in runs}) == len(runs) and MIXED.contains(runs).all()
    for run in runs:
        assert [type(run[name]) for name in ("rate", "depth", "drop", "size")] == [float, int, float, int]
        assert 1e-5 <= run["rate"] <= 1 and run["drop"] == round(run["drop"], 2) and run["fixed"] == "x"
        assert run["depth"] + 10 * run["drop"] <= 12.5 and (run["kind"] != "a" or run["size"] == 16)
        assert ("momentum" in run) == (run["kind"] == "b")


@pytest.mark.long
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


@pytest.mark.slow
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


@pytest.mark.long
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_many_past_runs():
    x = np.random.default_rng(0).random((300, 2))
    best = points(jlr.suggest(x, np.square(x - [0.3, 0.6]).sum(1), SQUARE, 1, aim="minimize").x)
    np.testing.assert_allclose(best, [[0.3, 0.6]], atol=0.03)


def test_a_stray_crash_at_the_best_point_does_not_stall_the_search(rng):
    x = np.vstack([rng.random((12, 2)), [0.7, 0.3]])
    y = np.append(bowl(x[:12]), np.nan)
    for _ in range(6):
        x = np.vstack([x, points(jlr.suggest(x, y, SQUARE, 1, aim="maximize").x)])
        y = np.append(y, bowl(x[-1:]))
    assert 3 - np.nanmax(y) < 0.01


def random_space(rng):
    kinds = [Range(0, 1, step=0.1), Range(-3, 3, step=1), ["a", "b", None], [0.1, 0.25, 7], Range(0.1, 0.7, step=0.3)]
    chosen = rng.permutation(5)[:2]
    parameters = {"u": kinds[rng.choice([0, 1, 4])], "v": kinds[chosen[0]], "w": kinds[chosen[1]]}
    where = ["u <= 0.7"] if rng.random() < 0.5 else []
    return Space(parameters, where=where, when={"w": {"u": [parameters["u"].low]}} if rng.random() < 0.4 else None)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long
def test_a_small_space_is_picked_whole_with_no_repeat_however_its_runs_were_rounded(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    count = len(space._rules.every_run)
    first = jlr.suggest([], [], space, count // 2).x
    rounded = [
        {name: float(np.float32(own)) if isinstance(own, float) else own for name, own in run.items()} for run in first
    ]
    rest = jlr.suggest(rounded[2:], rng.normal(size=len(first) - 2), space, count - len(first), pending=rounded[:2]).x
    assert len({repr(run) for run in first + rest}) == count and space.contains(rounded + rest).all()


@pytest.mark.slow
def test_every_run_on_a_limit_or_of_a_mixture_can_be_picked():
    steps = dict.fromkeys("uvw", Range(0, 1, step=0.1))
    assert len(jlr.suggest([], [], Space(steps, where=["u+v+w<=1"]), 286).x) == 286
    blends = Space(dict.fromkeys("abcde", Range(0, 1, step=0.1)), mixture=list("abcde"))
    with pytest.raises(ValueError, match="only 1,001"):
        jlr.suggest([], [], blends, 1002)
    parts = points(jlr.suggest([], [], Space(dict.fromkeys("abc", Range(0, 1)), mixture=list("abc")), 30).x)
    assert ((parts == 0) | (parts > 1e-9)).all()


def test_levels_of_any_kind_are_read_back_and_slips_are_warned_of():
    for levels in ([(64, 64), (32, 32)], {"a", "b"}, pd.Series(["a", "b"]).unique(), {"a": 1, "b": 2}.keys()):
        space = Space({"kind": levels})
        runs = jlr.suggest([], [], space, 2).x
        assert {run["kind"] for run in runs} == set(levels) and space.contains(runs).all()
    with pytest.raises(ValueError, match=r"write Range\(low, high\)"):
        Space({"u": (0.0, 1.0)})
    with pytest.warns(jlr.AssumptionWarning, match=r"\['Ethanol'\] for 'solvent', which the space does not list"):
        jlr.suggest([{"solvent": "Ethanol"}], [1.0], Space({"solvent": ["ethanol", "water"]}), 1)


@pytest.mark.long
def test_a_belief_predicts_runs_with_absent_parameters():
    runs = jlr.suggest([], [], MIXED, 30).x
    new = jlr.suggest(runs, [loss(run) for run in runs], MIXED, 33, aim="minimize", sharpen=False)
    np.testing.assert_allclose(jlr.predict(new.belief, new.x).mean, new.prediction, atol=0.05)
    assert any(run["kind"] is None for run in runs) and np.isfinite(jlr.predict(new.belief, runs).mean).all()


BRANCHED = Space(
    {"kind": ["a", "b"], "u": Range(0, 1), "decay": Range(0, 1), "rule": ["p", "q"], "cap": ["hard", None]},
    when={name: {"kind": "b"} for name in ("decay", "rule", "cap")},
)


def branched_history():
    runs = jlr.suggest([], [], BRANCHED, 14).x
    return runs, [(run["u"] - 0.3) ** 2 + run.get("decay", -1) + (run.get("cap", 0) is None) for run in runs]


@pytest.mark.long
@pytest.mark.filterwarnings("error::jaxlinreg.diagnostics.ColumnWarning")
@pytest.mark.parametrize("model", ["smooth", "linear"])
def test_a_category_that_is_absent_is_no_unknown_level(model):
    runs, losses = branched_history()
    new = jlr.suggest(runs, losses, BRANCHED, 2, aim="minimize", model=model, sharpen=False)
    np.testing.assert_allclose(jlr.predict(new.belief, new.x + runs).mean[:2], new.prediction, atol=0.005)
    assert len(jlr.select(new.belief, runs, 2, criterion=new.criterion).indices) == 2


@pytest.mark.long
def test_a_belief_predicts_runs_that_all_lack_a_parameter(tmp_path):
    runs, _ = branched_history()
    new = jlr.suggest(runs, [run["u"] + 5 * (run["kind"] == "b") for run in runs], BRANCHED, 1, aim="minimize")
    assert all(run.keys() == {"kind", "u"} for run in new.x)
    jlr.save(tmp_path / "belief", new.belief)
    for belief, x in itertools.product([new.belief, jlr.load(tmp_path / "belief")], [new.x, pd.DataFrame(new.x)]):
        np.testing.assert_allclose(jlr.predict(belief, x).mean, jlr.predict(belief, new.x + runs).mean[:1], atol=1e-4)
    with pytest.raises(ValueError, match=r"lacks the columns \['u'\]"):
        jlr.predict(new.belief, [{"kind": "a"}])


@pytest.mark.slow
def test_a_batch_has_runs_that_differ_and_says_when_noise_will_hide_that(rng):
    x = np.vstack([rng.random((20, 2)), [0.7, 0.3] + 0.05 * rng.normal(size=(40, 2))])
    new = jlr.suggest(x, bowl(x) + 0.05 * rng.normal(size=60), SQUARE, 33, aim="maximize")
    assert pdist(points(new.x), "chebyshev").min() > 0.0099 and "in effect replicates" in str(new.strategy)


@pytest.mark.slow
def test_limits_that_are_not_linear(rng):
    disc = Space({"u": Range(0, 1), "v": Range(0, 1)}, allow=lambda runs: np.hypot(runs["u"], runs["v"]) <= 1)
    x = points(jlr.suggest([], [], disc, 12).x)
    runs = points(jlr.suggest(x, x.sum(1), disc, 3, aim="maximize").x)
    assert np.hypot(*np.vstack([x, runs]).T).max() <= 1 and runs.sum(1).max() > 1.38
    with pytest.raises(ValueError, match="next to no runs|space is empty"):
        Space({"u": Range(0, 1), "v": Range(0, 1)}, allow=lambda runs: np.hypot(runs["u"], runs["v"]) <= 0.005)
    with pytest.raises(ValueError, match="True or False for each run"):
        Space({"u": Range(0, 1)}, allow=lambda runs: True)


def test_a_limit_binds_the_parameter_that_it_names_exactly():
    space = Space({"T": Range(20, 100), "t": Range(0, 10)}, where=["t >= 5"])
    assert space.contains([{"T": 20, "t": 5}, {"T": 100, "t": 4}]).tolist() == [True, False]
    with pytest.raises(ValueError, match="'T', which is not a number"):
        Space({"T": ["cold", "hot"], "t": Range(0, 10)}, where=["T >= 5"])


def test_another_librarys_way_to_write_a_range_is_refused():
    distributions = pytest.importorskip("optuna").distributions
    for given in [
        loguniform(1e-4, 1),
        loguniform,
        distributions.FloatDistribution(1e-4, 1, log=True),
        distributions.CategoricalDistribution(["a", "b"]),
        types.SimpleNamespace(low=0, high=1, prior="uniform"),
        {"min": 0, "max": 1},
        slice(0, 1),
        np.random.default_rng(0),
        np.random.default_rng(0).random,
        float,
        Range,
    ]:
        with pytest.raises(TypeError, match=r"(?s)'lr' is .*write Range\(low, high\)"):
            Space({"lr": given})
        assert Space({"lr": [given]}).grid()[0]["lr"] is given
    with pytest.raises(TypeError, match="Range among its levels"):
        Space({"lr": [None, Range(0, 1)]})
    with pytest.raises(ValueError, match="Write a Range"):
        Space({"lr": (np.random.default_rng(seed).random() for seed in itertools.count())})


def test_plain_values_are_held_fixed():
    for value in [None, True, 3, 0.5, "adam", np.float32(2), np.array(2.0), Path("data"), datetime.date(2020, 1, 1)]:
        assert Space({"held": value}).grid() == [{"held": value}]


INGREDIENTS = dict.fromkeys("abcde", jlr.Range(0, 0.8))


@pytest.mark.parametrize("step", [None, 0.1])
@pytest.mark.parametrize("rules", [{}, {"mixture": list("abcde"), "where": ["a + b <= 0.7"]}], ids=["alone", "mixture"])
@pytest.mark.long
def test_every_blend_has_few_ingredients(rules, step):
    space = jlr.Space(dict.fromkeys("abcde", jlr.Range(0, 0.8, step=step)), at_most=(list("abcde"), 2), **rules)
    runs = []
    for k in (12, 4, 4):
        losses = [(run["b"] - 0.4) ** 2 + (run["d"] - 0.6) ** 2 + run["a"] for run in runs]
        runs += jlr.suggest(runs, losses, space, k, aim="minimize").x
    amounts = pd.DataFrame(runs + space.grid()).to_numpy()
    assert (np.count_nonzero(amounts, axis=1) <= 2).all() and space.contains(runs).all()
    assert not rules or (np.allclose(amounts.sum(1), 1) and (amounts[:, :2].sum(1) <= 0.7 + 1e-9).all())
    assert any(run["b"] and run["d"] for run in runs[12:])
    assert not space.contains([dict.fromkeys("abcde", 0.2)])[0]


def keeps(amounts, at_most=(), mixture=()):
    """Whether each row of a frame keeps every rule."""
    checks = [(amounts[list(names)] != 0).sum(axis=1) <= count for names, count in at_most]
    checks += [np.isclose(amounts[list(names)].sum(axis=1), total, rtol=1e-11, atol=0) for names, total in mixture]
    return np.all(checks, axis=0)


SEVERAL_RULES = {
    "one in a list": {"at_most": [(list("abc"), 1)], "mixture": [(list("abcde"), 1)]},
    "separate counts": {"at_most": [(list("ab"), 1), (list("cde"), 2)]},
    "overlapping counts": {"at_most": [(list("abc"), 1), (list("cde"), 1), (list("abcde"), 2)]},
    "separate sums": {"mixture": [(list("ab"), 1), (list("cde"), 0.6)]},
    "nested sums": {"mixture": [(list("abcde"), 1), (list("ab"), 0.4)]},
    "crossed sums": {"mixture": [(list("ab"), 1), (list("cd"), 0.6), (list("ac"), 0.8), (list("bd"), 0.8)]},
    "both": {"mixture": [(list("abc"), 1), (list("cde"), 1)], "at_most": [(list("abc"), 2), (list("ade"), 2)]},
}


@pytest.mark.slow
@pytest.mark.parametrize("rules", SEVERAL_RULES.values(), ids=SEVERAL_RULES)
def test_several_rules_leave_the_runs_that_brute_force_finds(rules):
    amounts = [0, 0.2, 0.4, 0.6, 0.8]
    every = pd.DataFrame(itertools.product(amounts, repeat=5), columns=list("abcde"))
    is_kept = keeps(every, **rules)
    space = Space(dict.fromkeys("abcde", amounts), **rules)
    np.testing.assert_array_equal(space.contains(every), is_kept)
    with pytest.raises(ValueError, match=f"has only {is_kept.sum():,}\\."):
        jlr.suggest([], [], space, is_kept.sum() + 1)
    for resolution in (None, 0.01):
        grid = pd.DataFrame(Space(INGREDIENTS, resolution=resolution, **rules).grid())
        assert keeps(grid, **rules).all() and (grid.max() >= every[is_kept].max() - 1e-9).all()


@pytest.mark.long
@pytest.mark.parametrize("name", ["nested sums", "crossed sums"])
def test_a_search_reaches_the_corner_of_sums_that_share_terms(name):
    rules, gains = SEVERAL_RULES[name], np.array([3.0, 1, 2, 4, -1])
    sums = [[part in names for part in "abcde"] for names, _ in rules["mixture"]]
    best = -linprog(-gains, A_eq=sums, b_eq=[total for _, total in rules["mixture"]], bounds=(0, 0.8)).fun
    space = Space(INGREDIENTS, **rules)
    runs = jlr.suggest([], [], space, 20).x
    runs += jlr.suggest(runs, points(runs) @ gains, space, 4, aim="maximize").x
    assert keeps(pd.DataFrame(runs), **rules).all() and (points(runs) @ gains).max() > best - 0.01


def test_mixtures_may_be_lists_of_names_and_an_empty_list_is_no_rule():
    grid = pd.DataFrame(Space(INGREDIENTS, mixture=[["a", "b"], (["c", "d", "e"], 2)]).grid())
    assert keeps(grid, mixture=[("ab", 1), ("cde", 2)]).all()
    assert Space(INGREDIENTS, mixture=[], at_most=[]).contains([dict.fromkeys("abcde", 0.7)])[0]
    with pytest.raises(TypeError, match="or a list of such rules"):
        Space(INGREDIENTS, at_most=[(["a", "b"], 1), ["c", "d"]])


def test_a_rule_on_ingredients_that_cannot_be_met_is_refused():
    for parameters, rules, message in [
        (INGREDIENTS, {"at_most": (list("abcde"), 1), "mixture": list("abcde")}, "space is empty"),
        (dict.fromkeys("ab", jlr.Range(0.1, 1)), {"at_most": (["a", "b"], 1)}, "can never be zero"),
        (INGREDIENTS, {"at_most": (["a", "z"], 1)}, "names 'z'"),
        (INGREDIENTS, {"mixture": [(list("abc"), 0.5), (list("ab"), 1)]}, "empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            jlr.Space(parameters, **rules)


@pytest.mark.slow
def test_the_model_of_a_space_keeps_its_terms_from_round_to_round(rng):
    """A parameter that is often absent has heavy tails, so a sample of it can look skewed by chance."""
    parameters = {"kind": list("abcdefgh"), "rate": Range(0, 1), "momentum": Range(0, 1)}
    space = Space(parameters, when={"momentum": {"kind": "c"}})
    runs = jlr.suggest([], [], space, 24).x
    labels = rng.normal(size=24)
    kernels = [jlr.suggest(runs[:n], labels[:n], space, 1).belief.model.kernel for n in range(12, 24)]
    assert len({len(jax.tree.leaves(kernel)) for kernel in kernels}) == 1


@pytest.mark.slow
def test_a_log_range_that_a_limit_pins_keeps_its_scale_in_the_belief(rng):
    space = jlr.Space({"rate": jlr.Range(1e-4, 1, log=True), "u": jlr.Range(0, 1)}, where=["rate = 0.01"])
    runs = {"rate": 10 ** rng.uniform(-4, 0, 25), "u": rng.random(25)}
    labels = np.log10(runs["rate"]) + runs["u"]
    belief = jlr.suggest(runs, labels, space, 1, aim="maximize", sharpen=False).belief
    new = {"rate": np.array([1e-3, 1e-2, 1e-1]), "u": np.full(3, 0.5)}
    np.testing.assert_allclose(jlr.predict_mean(belief, new), [-2.5, -1.5, -0.5], atol=0.05)


@pytest.mark.parametrize("step", [1, 100, 10**9])
def test_a_strict_limit_excludes_equal_values_of_any_size(step):
    parameters = dict.fromkeys(["u", "v>0"], Range(0, 3 * step, step=step))
    runs = [{"u": step * u, "v>0": step * v} for u in range(4) for v in range(4)]
    space = Space(parameters, where=["u < v>0"])
    assert space.contains(runs).tolist() == [run["u"] < run["v>0"] for run in runs]
    assert all(run["u"] < run["v>0"] for run in space.grid())
