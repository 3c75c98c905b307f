import pickle

import numpy as np
import optuna
import pytest
from optuna.testing import pytest_samplers

from benchmarks import searches
from jaxlinreg.optuna import Sampler

optuna.logging.set_verbosity(optuna.logging.ERROR)


class TestOptunasOwnCases(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    @pytest.fixture
    def sampler(self):
        return lambda: Sampler(n_startup_trials=8)


@pytest.mark.slow
def test_conditional_parameters_and_failed_trials_beat_random_search():
    ours = searches.regret(searches.mixed, lambda seed: Sampler(seed=seed), [0])
    assert ours < 0.5 * searches.regret(searches.mixed, optuna.samplers.RandomSampler, range(5))


def bowl(trial):
    u, v = trial.suggest_float("u", -1, 1), trial.suggest_float("v", -1, 1)
    if u < -0.7:
        raise optuna.TrialPruned
    return (u - 0.5) ** 2 + v**2


def test_a_study_resumed_from_sqlite_goes_on_as_it_would_have(tmp_path):
    whole = optuna.create_study(sampler=Sampler(seed=1))
    whole.optimize(bowl, 20)
    storage = f"sqlite:///{tmp_path / 'study.db'}"
    optuna.create_study(storage=storage, study_name="bowl", sampler=Sampler(seed=1)).optimize(bowl, 13)
    resumed = optuna.load_study(storage=storage, study_name="bowl", sampler=pickle.loads(pickle.dumps(Sampler(seed=1))))
    resumed.optimize(bowl, 7)
    assert [trial.params for trial in resumed.trials] == [trial.params for trial in whole.trials]
    assert whole.best_value < 0.01


def test_threads_and_constraints():
    study = optuna.create_study(sampler=Sampler(seed=0, constraints_func=lambda trial: [trial.params["u"] - 0.2]))
    study.optimize(bowl, 24, n_jobs=2)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 24
    assert 0.1 < study.best_params["u"] <= 0.2


def test_two_objectives_spread_along_their_front():
    def objectives(trial):
        u, v = trial.suggest_float("u", 0, 1), trial.suggest_float("v", -1, 1)
        return u + v**2, u - v**2

    study = optuna.create_study(directions=["minimize", "maximize"], sampler=Sampler(seed=0))
    study.optimize(objectives, 20)
    u, v = np.array([list(trial.params.values()) for trial in study.trials[12:]]).T
    assert np.median(np.abs(v)) < 0.15 and np.ptp(u) > 0.6


def test_a_front_that_starts_at_one_of_its_ends_grows_to_the_other():
    def zdt1(trial):
        first, *others = (trial.suggest_float(f"x{i}", 0, 1) for i in range(5))
        rest = 1 + 9 * np.mean(others)
        return first, rest * (1 - np.sqrt(first / rest))

    study = optuna.create_study(directions=["minimize"] * 2, sampler=Sampler(seed=1))
    study.optimize(zdt1, 30)
    first, second = np.transpose([trial.values for trial in study.best_trials])
    assert np.ptp(first[second < 1.1 - np.sqrt(first)]) > 0.6  # the true front is 1 − √first


def test_later_trials_compile_nothing(compilations):
    study = optuna.create_study(sampler=Sampler(seed=1))
    study.optimize(bowl, 14)
    compilations.clear()
    study.optimize(bowl, 4)
    assert compilations == []
