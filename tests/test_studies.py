"""Searches in real studies: limits, crashes, runs that are the same, pruning, and an answer at the end."""

import io
import itertools
import sys
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import pdist

import jaxlinreg as jlr
from jaxlinreg import Range, Space
from jaxlinreg.optuna import Sampler

from .test_space import MIXED, SQUARE, loss, points
from .test_suggest import POOL, bowl

pytestmark = pytest.mark.filterwarnings(
    "ignore::jaxlinreg.AssumptionWarning", "ignore::optuna.exceptions.ExperimentalWarning"
)
optuna.logging.set_verbosity(optuna.logging.ERROR)


def limited(rng, require, k, pool=POOL[40:100]):
    x = POOL[:40]
    y = {"f": x.sum(1) + 1e-3 * rng.normal(size=40), "g": x[:, 0] + 1e-3 * rng.normal(size=40)}
    return jlr.suggest(x, y, pool, k, aim={"f": "maximize"}, require={"g": require})


def test_rows_that_are_sure_to_break_a_limit_come_last_in_a_batch_of_any_size(rng):
    pool = POOL[40:100]
    keeping = np.flatnonzero(pool[:, 0] < 0.5)
    assert set(limited(rng, (None, 0.5), 8).indices) == set(keeping[np.argsort(-pool[keeping].sum(1))[:8]])
    assert set(limited(rng, (None, 0.5), 60).indices[: len(keeping)]) == set(keeping)


def test_a_limit_with_two_sides_is_one_interval(rng):
    y = {"f": bowl(POOL[:40]), "g": POOL[:40, 0] + 0.1 * rng.normal(size=40)}
    new = jlr.suggest(POOL[:40], y, POOL, 5, aim={"f": "maximize"}, require={"g": (0.5, 0.52)}, sharpen=False)
    label = stats.norm(new.prediction[:, 1], (new.high - new.low)[:, 1] / 3.92)
    np.testing.assert_allclose(new.chance, label.cdf(0.52) - label.cdf(0.5), rtol=0.01)
    np.testing.assert_allclose(np.exp(new.criterion.requiring[0].log_chance(new.x)), new.chance, rtol=0.05)


def test_it_keeps_away_from_failures_while_no_run_keeps_the_limits(rng):
    x = rng.random((12, 2)) * [0.7, 1]
    for _ in range(3):
        y = {"f": np.where(x[:, 0] > 0.8, np.nan, x[:, 1]), "g": np.where(x[:, 0] > 0.8, np.nan, x[:, 0])}
        new = jlr.suggest(x, y, SQUARE, 8, aim={"f": "minimize"}, require={"g": (0.9, None)})
        x = np.vstack([x, points(new.x)])
    assert (
        np.mean(x[12:20, 0] > 0.8) == 1
        and np.mean(x[20:, 0] > 0.8) <= 0.5
        and x[20:, 0].max() < 0.9
        and new.chance.max() < 0.5
    )


def test_a_stray_crash_at_the_best_point_does_not_stall_the_search(rng):
    x = np.vstack([rng.random((12, 2)), [0.7, 0.3]])
    y = np.append(bowl(x[:12]), np.nan)
    for _ in range(6):
        x = np.vstack([x, points(jlr.suggest(x, y, SQUARE, 1, aim="maximize").x)])
        y = np.append(y, bowl(x[-1:]))
    assert 3 - np.nanmax(y) < 0.01


def test_the_run_to_adopt_is_truly_better_than_the_one_with_the_best_label():
    by_model, by_label, covered, promised, delivered = [], [], [], [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.random((60, 2), np.float32)
        y = bowl(x) + 0.4 * rng.normal(size=60)
        new = jlr.suggest(x, y, POOL, 4, aim="maximize")
        by_model.append(bowl(new.best.x[None])[0])
        by_label.append(bowl(x)[y.argmax()])
        covered.append(new.best.low < by_model[-1] + 0.4 * rng.normal() < new.best.high)
        promised.append(new.gain)
        delivered.append(max(bowl(new.x).max() - by_model[-1], 0))
    assert 3 - np.mean(by_model) < 0.8 * (3 - np.mean(by_label)) and np.mean(covered) >= 0.85
    assert 1 / 4 < np.mean(promised) / np.mean(delivered) < 4


def test_the_run_to_adopt_keeps_the_limits_and_needs_one_aim(rng):
    keeping = POOL[:40][POOL[:40, 0] < 0.5]
    np.testing.assert_array_equal(limited(rng, (None, 0.5), 1).best.x, keeping[keeping.sum(1).argmax()])
    assert limited(rng, (2, None), 1).best is None
    assert jlr.suggest(POOL[:40], bowl(POOL[:40]), POOL, 1).gain is None


def random_space(rng):
    kinds = [Range(0, 1, step=0.1), Range(-3, 3, step=1), ["a", "b", None], [0.1, 0.25, 7], Range(0.1, 0.7, step=0.3)]
    chosen = rng.permutation(5)[:2]
    parameters = {"u": kinds[rng.choice([0, 1, 4])], "v": kinds[chosen[0]], "w": kinds[chosen[1]]}
    where = ["u <= 0.7"] if rng.random() < 0.5 else []
    return Space(parameters, where=where, when={"w": {"u": [parameters["u"].low]}} if rng.random() < 0.4 else None)


@pytest.mark.parametrize("seed", range(6))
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


def test_a_belief_predicts_runs_with_absent_parameters():
    runs = jlr.suggest([], [], MIXED, 30).x
    new = jlr.suggest(runs, [loss(run) for run in runs], MIXED, 33, aim="minimize", sharpen=False)
    np.testing.assert_allclose(jlr.predict(new.belief, new.x).mean, new.prediction, atol=0.05)
    assert any(run["kind"] is None for run in runs) and np.isfinite(jlr.predict(new.belief, runs).mean).all()


def test_a_batch_has_runs_that_differ_and_says_when_noise_will_hide_that(rng):
    x = np.vstack([rng.random((20, 2)), [0.7, 0.3] + 0.05 * rng.normal(size=(40, 2))])
    new = jlr.suggest(x, bowl(x) + 0.05 * rng.normal(size=60), SQUARE, 33, aim="maximize")
    assert pdist(points(new.x), "chebyshev").min() > 0.0099 and "in effect replicates" in str(new.strategy)


def test_limits_that_are_not_linear(rng):
    disc = Space({"u": Range(0, 1), "v": Range(0, 1)}, allow=lambda runs: np.hypot(runs["u"], runs["v"]) <= 1)
    x = points(jlr.suggest([], [], disc, 12).x)
    runs = points(jlr.suggest(x, x.sum(1), disc, 3, aim="maximize").x)
    assert np.hypot(*np.vstack([x, runs]).T).max() <= 1 and runs.sum(1).max() > 1.38
    with pytest.raises(ValueError, match="next to no runs|space is empty"):
        Space({"u": Range(0, 1), "v": Range(0, 1)}, allow=lambda runs: np.hypot(runs["u"], runs["v"]) <= 0.005)
    with pytest.raises(ValueError, match="True or False for each run"):
        Space({"u": Range(0, 1)}, allow=lambda runs: True)


def test_the_command_names_a_run_that_keeps_the_limits_and_what_is_to_gain(command):
    heat = np.arange(30, 100, 5)
    runs = pd.DataFrame(
        {"heat": heat, "base": ["K", "Na"] * 7, "yield": heat + 0.3 * np.sin(heat), "impurity": heat / 100}
    )
    runs.to_csv("runs.csv", index=False)
    line = "select --labelled runs.csv --factor heat=30:95 --factor base=K,Na --maximize yield -k 2"
    messages = command(f"{line} --where heat<=65 --report page.html")[1]
    assert messages.count("heat = 65\n") + messages.count("heat = 65.") == 2 and "Expected gain" in messages
    page = Path("page.html").read_text("utf-8")
    assert "Run to adopt now" in page and "Best base" in page
    output, messages = command(f"{line} --require impurity<0.5")
    assert "heat = 50" not in messages and (pd.read_csv(io.StringIO(output)).heat <= 50).all()


def study_of(objective, n_trials, **options):
    study = optuna.create_study(sampler=Sampler(seed=0, n_startup_trials=6), **options)
    study.optimize(objective, n_trials)
    return study


def count_distinct(trials):
    return len({repr(sorted(trial.params.items())) for trial in trials})


def test_no_trial_repeats_with_a_number_of_layers_or_a_parameter_that_is_dropped():
    def layers(trial):
        return sum(
            (trial.suggest_int(f"units {layer}", 1, 4) - 2) ** 2 - 1 for layer in range(trial.suggest_int("n", 1, 3))
        )

    assert count_distinct(study_of(layers, 24).trials) == 24
    study = study_of(lambda trial: trial.suggest_float("old", 0, 1) + trial.suggest_int("k", 1, 30), 8)
    study.optimize(lambda trial: (trial.suggest_int("k", 1, 30) - 9) ** 2, 10)
    assert count_distinct(study.trials[8:]) == 10


def training(trial):
    final = (trial.suggest_float("u", 0, 1) - 0.7) ** 2 + (trial.suggest_float("v", 0, 1) - 0.3) ** 2
    for step in range(9):
        trial.report(final + 1 / (1 + step), step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return final


PRUNERS = optuna.pruners


@pytest.mark.parametrize(
    "pruner",
    [PRUNERS.HyperbandPruner(max_resource=9), PRUNERS.SuccessiveHalvingPruner(1), PRUNERS.MedianPruner(2)],
    ids=["hyperband", "halving", "median"],
)
def test_pruned_trials_count_by_their_intermediate_values(pruner):
    study = study_of(training, 20, pruner=pruner, study_name="pruned")
    assert count_distinct(study.trials) == 20 and study.best_value < 1e-3


def test_a_huge_penalty_is_a_bad_run_and_nan_is_a_choice():
    def objective(trial):
        u, choice = trial.suggest_int("u", 0, 9), trial.suggest_categorical("choice", [float("nan"), 1.0])
        return sys.float_info.max if u > 4 else (u - 2) ** 2 + (choice == 1)

    study = study_of(objective, 14, storage="sqlite://")
    assert count_distinct(study.trials) == 14 and study.best_value == 0


def test_two_processes_with_one_seed_choose_different_trials_in_either_order():
    def objective(trial):
        return (trial.suggest_int("u", 0, 30) - 9) ** 2

    storage = optuna.storages.InMemoryStorage()
    study_of(objective, 8, storage=storage, study_name="shared")
    studies = [
        optuna.load_study(study_name="shared", storage=storage, sampler=Sampler(seed=0, n_startup_trials=6))
        for _ in "ab"
    ]
    for order in itertools.permutations(range(2)):
        trials = [study.ask() for study in studies]
        values = {number: objective(trials[number]) for number in order}
        for number, value in values.items():
            studies[number].tell(trials[number], value)
    assert count_distinct(studies[0].trials) == 12


def test_reseeding_changes_the_trials():
    def first(reseed):
        study = optuna.create_study(sampler=Sampler(seed=0))
        study.sampler.reseed_rng() if reseed else None
        return study.ask().suggest_float("u", 0, 1)

    assert first(False) == first(False) != first(True)


def test_the_others_are_the_best_given_a_fixed_parameter():
    def objective(trial):
        u, v = trial.suggest_float("u", 0, 1), trial.suggest_float("v", 0, 1)
        return 4 * (u - v) ** 2 + u

    study = optuna.create_study(sampler=Sampler(seed=0, n_startup_trials=24))
    study.optimize(objective, 24)
    study.enqueue_trial({"u": 0.6})
    study.optimize(objective, 1)
    study.sampler = optuna.samplers.PartialFixedSampler({"u": 0.8}, study.sampler)
    study.optimize(objective, 1)
    np.testing.assert_allclose([trial.params["v"] for trial in study.trials[-2:]], [0.6, 0.8], atol=0.2)


def tried(objective, n_trials=25, **options):
    study = optuna.create_study(sampler=Sampler(seed=0, **options))
    study.optimize(lambda trial: objective(trial.suggest_float("x", 0, 1)), n_trials=n_trials)
    return np.array([trial.params["x"] for trial in study.trials])


@pytest.mark.parametrize("kept", [[], [-np.inf]], ids=str)
def test_a_constraint_that_is_absent_or_minus_infinity_is_kept(kept):
    def constraints(trial):
        return [trial.params["x"] - 0.6] if trial.params["x"] > 0.6 else kept

    assert np.median(np.abs(tried(lambda x: (x - 0.3) ** 2, constraints_func=constraints)[-10:] - 0.3)) < 0.03


def test_an_infinitely_good_objective_is_the_best():
    assert np.mean(tried(lambda x: -np.inf if x < 0.25 else x)[-10:] < 0.25) > 0.6


def test_what_a_space_cannot_hold_is_drawn_at_random():
    def objective(trial):
        trial.suggest_int("seed", 0, 2**64 - 1)
        return sum(trial.suggest_float(f"x{j}", 0, 1) for j in range(300))

    study = optuna.create_study(sampler=Sampler(seed=0, n_startup_trials=2))
    study.optimize(objective, n_trials=4)
    assert all(len({trial.params[name] for trial in study.trials}) > 1 for name in ("seed", "x299"))
