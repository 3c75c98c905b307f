"""The Optuna sampler, in Optuna's own cases and in real studies."""

import itertools
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import optuna
import pandas as pd
import pytest
from optuna.testing import pytest_samplers

import jaxlinreg as jlr
from benchmarks import searches
from jaxlinreg.optuna import Sampler

pytestmark = pytest.mark.filterwarnings(
    "ignore::jaxlinreg.AssumptionWarning", "ignore::optuna.exceptions.ExperimentalWarning"
)

optuna.logging.set_verbosity(optuna.logging.ERROR)


def study_of(objective, n_trials, **options):
    study = optuna.create_study(sampler=Sampler(seed=0, n_startup_trials=6), **options)
    study.optimize(objective, n_trials)
    return study


def count_distinct(trials):
    return len({repr(sorted(trial.params.items())) for trial in trials})


@pytest.mark.long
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
@pytest.mark.slow
def test_pruned_trials_count_by_their_intermediate_values(pruner):
    study = study_of(training, 20, pruner=pruner, study_name="pruned")
    assert count_distinct(study.trials) == 20 and study.best_value < 1e-3


@pytest.mark.long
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


def test_many_processes_that_choose_at_the_same_moment_choose_different_trials():
    def choice_after(n_undecided):
        study = study_of(lambda trial: trial.suggest_float("u", 0, 1), 1)
        trials = [study.ask() for _ in range(n_undecided + 1)]
        return trials[-1].suggest_float("u", 0, 1)

    assert len({choice_after(n_undecided) for n_undecided in range(24)}) == 24  # The range's grid has only 21 values.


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
@pytest.mark.long
def test_a_constraint_that_is_absent_or_minus_infinity_is_kept(kept):
    def constraints(trial):
        return [trial.params["x"] - 0.6] if trial.params["x"] > 0.6 else kept

    assert np.median(np.abs(tried(lambda x: (x - 0.3) ** 2, constraints_func=constraints)[-10:] - 0.3)) < 0.03


@pytest.mark.slow
def test_an_infinitely_good_objective_is_the_best():
    assert np.mean(tried(lambda x: -np.inf if x < 0.25 else x)[-10:] < 0.25) > 0.6


@pytest.mark.slow
def test_what_a_space_cannot_hold_is_drawn_at_random():
    def objective(trial):
        trial.suggest_int("seed", 0, 2**64 - 1)
        return sum(trial.suggest_float(f"x{j}", 0, 1) for j in range(300))

    study = optuna.create_study(sampler=Sampler(seed=0, n_startup_trials=2))
    study.optimize(objective, n_trials=4)
    assert all(len({trial.params[name] for trial in study.trials}) > 1 for name in ("seed", "x299"))


class TestOptunasOwnCases(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    @pytest.fixture
    def sampler(self):
        return lambda: Sampler(n_startup_trials=8)


@pytest.mark.long
def test_conditional_parameters_and_failed_trials_beat_random_search():
    ours = searches.regret(searches.mixed, lambda seed: Sampler(seed=seed), [0])
    assert ours < 0.5 * searches.regret(searches.mixed, optuna.samplers.RandomSampler, range(5))


def bowl(trial):
    u, v = trial.suggest_float("u", -1, 1), trial.suggest_float("v", -1, 1)
    if u < -0.7:
        raise optuna.TrialPruned
    return (u - 0.5) ** 2 + v**2


@pytest.mark.long
def test_a_study_resumed_from_sqlite_goes_on_as_it_would_have(tmp_path):
    whole = optuna.create_study(sampler=Sampler(seed=1))
    whole.optimize(bowl, 20)
    storage = f"sqlite:///{tmp_path / 'study.db'}"
    optuna.create_study(storage=storage, study_name="bowl", sampler=Sampler(seed=1)).optimize(bowl, 13)
    resumed = optuna.load_study(storage=storage, study_name="bowl", sampler=pickle.loads(pickle.dumps(Sampler(seed=1))))
    resumed.optimize(bowl, 7)
    assert [trial.params for trial in resumed.trials] == [trial.params for trial in whole.trials]
    assert whole.best_value < 0.01


@pytest.mark.long
def test_threads_and_constraints():
    study = optuna.create_study(sampler=Sampler(seed=0, constraints_func=lambda trial: [trial.params["u"] - 0.2]))
    study.optimize(bowl, 24, n_jobs=2)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 24
    assert 0.1 < study.best_params["u"] <= 0.2


@pytest.mark.long
def test_two_objectives_spread_along_their_front():
    def objectives(trial):
        u, v = trial.suggest_float("u", 0, 1), trial.suggest_float("v", -1, 1)
        return u + v**2, u - v**2

    study = optuna.create_study(directions=["minimize", "maximize"], sampler=Sampler(seed=0))
    study.optimize(objectives, 20)
    u, v = np.array([list(trial.params.values()) for trial in study.trials[12:]]).T
    assert np.median(np.abs(v)) < 0.15 and np.ptp(u) > 0.6


@pytest.mark.long
def test_a_front_that_starts_at_one_of_its_ends_grows_to_the_other():
    def zdt1(trial):
        first, *others = (trial.suggest_float(f"x{i}", 0, 1) for i in range(5))
        rest = 1 + 9 * np.mean(others)
        return first, rest * (1 - np.sqrt(first / rest))

    study = optuna.create_study(directions=["minimize"] * 2, sampler=Sampler(seed=1))
    study.optimize(zdt1, 30)
    first, second = np.transpose([trial.values for trial in study.best_trials])
    assert np.ptp(first[second < 1.1 - np.sqrt(first)]) > 0.6  # the true front is 1 − √first


@pytest.mark.slow
def test_later_trials_compile_nothing(compilations):
    study = optuna.create_study(sampler=Sampler(seed=1))
    study.optimize(bowl, 14)
    compilations.clear()
    study.optimize(bowl, 4)
    assert compilations == []


@pytest.mark.long
def test_the_optimum_is_found_on_a_limit_whose_kept_side_is_flat():
    sampler = Sampler(seed=0, constraints_func=lambda trial: [max(0, sum(trial.params.values()) - 1)])
    study = optuna.create_study(sampler=sampler, direction="maximize")
    study.optimize(lambda trial: trial.suggest_float("u", 0, 1) * trial.suggest_float("v", 0, 1), 30)
    assert study.best_value > 0.235  # of 0.25


def ask_choice(*choices):
    return lambda trial: trial.suggest_categorical("setting", choices)


@pytest.mark.long
@pytest.mark.parametrize(
    ("ask_before", "ask_now", "best"),
    [
        (ask_choice("a", "b", "c"), ask_choice("c", "a", "b"), "b"),
        (ask_choice("a", "b", "c"), ask_choice("b", "d", "e", "f"), "b"),
        (ask_choice("a", "b", "c"), ask_choice("d", "e"), None),
        (ask_choice(None, 3, 8), lambda trial: trial.suggest_int("setting", 1, 9), 3),
        (
            lambda trial: trial.suggest_int("setting", 0, 3),
            lambda trial: trial.suggest_int("setting", 1, 9, log=True),
            3,
        ),
    ],
    ids=["another order", "other choices", "no shared choice", "another kind", "another scale"],
)
def test_an_earlier_study_guides_one_whose_distributions_differ(ask_before, ask_now, best):
    def objective(ask):
        return lambda trial: (ask(trial) not in ("b", 3)) + 4 * (trial.suggest_float("u", 0, 1) - 0.3) ** 2

    earlier = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    earlier.optimize(objective(ask_before), 60)
    study = optuna.create_study(sampler=Sampler(seed=0, earlier=[earlier]))
    study.optimize(objective(ask_now), 3)
    first = study.trials[0].params
    assert abs(first["u"] - 0.3) < 0.1 and best in (None, first["setting"])


@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_worker_that_is_forked_after_trials_says_to_use_spawn():
    code = """
import multiprocessing, signal, optuna
from jaxlinreg.optuna import Sampler

def work():
    signal.alarm(200)  # so that a worker that hangs ends
    study = optuna.create_study(sampler=Sampler(seed=0, n_startup_trials=2))
    study.optimize(lambda trial: trial.suggest_float("u", 0, 1), 3)

def exit_code_of_worker():
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    return worker.exitcode

before = exit_code_of_worker()
work()
signal.alarm(0)
print(before, exit_code_of_worker())
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert result.stdout.split() == ["0", "1"] and "Start workers with spawn" in result.stderr


@pytest.mark.slow
def test_the_sampler_leaves_the_default_device_to_the_objective(monkeypatch):
    """Another CPU device stands in for a GPU."""
    if len(jax.devices()) < 2:
        pytest.skip("needs two devices")
    cpu, card = jax.local_devices(backend="cpu")[0], jax.devices()[-1]
    suggest, used = jlr.suggest, set()

    def watched(*arguments, **options):
        before = jax.live_arrays()
        suggestion = suggest(*arguments, **options)
        old = set(map(id, before))
        used.update(device for array in jax.live_arrays() if id(array) not in old for device in array.devices())
        return suggestion

    def objective(trial):
        u = trial.suggest_float("u", 0, 1)
        assert jax.device_put(u).devices() == {card}
        return u

    monkeypatch.setattr(jlr, "suggest", watched)
    with jax.default_device(card):
        study_of(objective, 8)
    assert used == {cpu}


def random_study(objective, n_trials, seed=0, **options):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed), **options)
    study.optimize(objective, n_trials)
    return study


def skewed(trial):
    trial.suggest_float("unused", 0, 1)
    rate, depth = trial.suggest_float("learning rate", 1e-6, 1, log=True), trial.suggest_int("depth", 1, 9)
    return 100 + 10 * rate**0.25 + depth / 4


@pytest.mark.slow
@pytest.mark.parametrize("direction", ["minimize", "maximize"])
@pytest.mark.parametrize("has_float64", [False, True], ids=["float32", "float64"])
def test_a_belief_predicts_the_objectives_own_values_from_named_parameters(direction, has_float64):
    new = random_study(skewed, 20, seed=1).trials
    params, values = [trial.params for trial in new], [trial.value for trial in new]
    with jax.enable_x64(has_float64):
        belief = Sampler.belief(random_study(skewed, 40, direction=direction))
        for table in (params, pd.DataFrame(params).iloc[:, ::-1], pd.DataFrame(params).to_dict("list")):
            np.testing.assert_allclose(jlr.predict(belief, table).mean, values, atol=0.4)
        np.testing.assert_allclose(jlr.predict(belief, params[0]).mean, values[:1], atol=0.4)
        with pytest.raises(ValueError, match=r"lacks the columns \['depth'\]"):
            jlr.predict(belief, {"learning rate": 0.1, "unused": 0.5})


@pytest.mark.long
def test_the_summary_of_our_own_study_ranks_an_unused_parameter_last():
    study = study_of(skewed, 20)
    importance = jlr.summary(study.sampler.belief(study)).importance
    assert sorted(importance, key=importance.get) == ["unused", "depth", "learning rate"]


@pytest.mark.long
def test_a_belief_takes_conditional_parameters_and_any_choice(tmp_path):
    def objective(trial):
        value = {None: 0, 3: 4, "auto": -2}[trial.suggest_categorical("limit", [None, 3, "auto"])]
        value += 2 * (trial.suggest_categorical("fill", [float("nan"), 1.0]) == 1)
        if trial.suggest_categorical("is_deep", [False, True]):
            value += np.log10(trial.suggest_int("units", 1, 1000, log=True))
            value += 3 * (trial.suggest_categorical("suffix", ["", "s"]) == "s")
        # No Space can state this condition.
        if (u := trial.suggest_float("u", 0, 1)) > 0.5:
            value += 8 * (u - 0.5) * trial.suggest_float("v", -1, 1)
        return value

    jlr.save(tmp_path / "belief.npz", Sampler.belief(random_study(objective, 120)))
    belief = jlr.load(tmp_path / "belief.npz")
    new = random_study(objective, 30, seed=1).trials
    one_by_one = np.concatenate([jlr.predict(belief, trial.params).mean for trial in new])
    np.testing.assert_allclose(one_by_one, [trial.value for trial in new], atol=0.5)
    frame = pd.DataFrame([trial.params for trial in new])
    np.testing.assert_allclose(jlr.predict(belief, frame).mean, one_by_one, atol=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Choices for a categorical distribution")
def test_a_belief_takes_a_tuple_as_its_text():
    study = random_study(lambda trial: sum(trial.suggest_categorical("units", [(10,), (10, 10), (5,)])), 20)
    table = {"units": [str((10, 10)), str((5,))]}
    np.testing.assert_allclose(jlr.predict(Sampler.belief(study), table).mean, [20, 5], rtol=0.1)


@pytest.mark.slow
def test_a_belief_has_an_output_for_each_objective():
    def objectives(trial):
        u, v = trial.suggest_float("u", 0, 1), trial.suggest_float("v", -1, 1)
        return u + v, 50 - 20 * u

    study = random_study(objectives, 20, directions=["minimize", "maximize"])
    belief = Sampler.belief(study)
    assert belief.names == ("objective 0", "objective 1")
    np.testing.assert_allclose(jlr.predict(belief, {"u": 0.25, "v": 0.5}).mean, [[0.75, 45]], rtol=0.02)
    study.set_metric_names(["loss", "speed"])
    assert Sampler.belief(study).names == ("loss", "speed")
    study.set_metric_names(["loss", "loss"])
    with pytest.raises(ValueError, match="a different name for each objective"):
        Sampler.belief(study)


@pytest.mark.slow
def test_a_belief_rests_on_the_complete_trials_and_names_those_that_it_leaves_out():
    def objective(trial):
        u = trial.suggest_float("u", 0, 1)
        if trial.number == 1:
            trial.report(-50, 0)
            raise optuna.TrialPruned
        return {2: np.nan, 4: np.inf, 7: 1e30}.get(trial.number, u * u)

    study = random_study(objective, 24)
    study.ask().suggest_float("u", 0, 1)
    with pytest.warns(jlr.diagnostics.LabelWarning, match=r"Trials \[4, 7\]") as caught:
        belief = Sampler.belief(study)
    assert [warning.filename for warning in caught] == [__file__]
    u = np.array([trial.params["u"] for trial in study.trials])
    np.testing.assert_allclose(jlr.predict(belief, {"u": u}).mean, u * u, atol=0.01)


@pytest.mark.slow
def test_a_belief_neither_caps_nor_drops_a_trial_that_diverged():
    study = random_study(lambda trial: trial.suggest_float("u", 0, 1) + 500 * (trial.number == 8), 30)
    predictions = jlr.predict(Sampler.belief(study), [trial.params for trial in study.trials]).mean
    np.testing.assert_allclose(np.mean(predictions), np.mean([trial.value for trial in study.trials]), rtol=0.1)


@pytest.mark.slow
def test_a_belief_warns_of_a_parameter_that_it_cannot_hold():
    def objective(trial):
        trial.suggest_int("seed", 0, 2**60)
        return trial.suggest_float("u", 0, 1) + trial.suggest_int("constant", 3, 3)

    with pytest.warns(jlr.diagnostics.ColumnWarning, match=r"ignores the parameters \['seed'\]"):
        Sampler.belief(random_study(objective, 20))


def test_a_belief_needs_a_study_with_a_complete_trial_and_a_parameter():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    with pytest.raises(ValueError, match="none of the study's 0 trials"):
        Sampler.belief(study)
    for outcome in ({"state": optuna.trial.TrialState.PRUNED}, {"values": np.nan}, {"values": np.inf}):
        trial = study.ask()
        trial.suggest_float("u", 0, 1)
        study.tell(trial, **outcome)
    with pytest.raises(ValueError, match="none of the study's 3 trials"):
        Sampler.belief(study)
    with pytest.raises(ValueError, match="needs a parameter"):
        Sampler.belief(random_study(lambda trial: trial.suggest_int("constant", 3, 3), 2))
    with pytest.raises(TypeError, match="Expected an Optuna study; got list"):
        Sampler.belief(study.trials)
