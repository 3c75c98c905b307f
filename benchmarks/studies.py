"""Real tuning jobs on the data that scikit-learn installs, as Optuna objectives. Each is a held-out loss."""

import warnings

import numpy as np
import optuna
from sklearn.datasets import load_diabetes, load_digits
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import SGDClassifier
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

TRIALS = 40
PIXELS, DIGITS = load_digits(return_X_y=True)
IMAGES = train_test_split(PIXELS / 16, DIGITS, test_size=0.5, random_state=0)
PATIENTS = train_test_split(*load_diabetes(return_X_y=True), test_size=0.4, random_state=0)


def boosted_trees(trial):
    x, test_x, y, test_y = PATIENTS
    model = GradientBoostingRegressor(
        learning_rate=trial.suggest_float("rate", 1e-3, 1, log=True),
        n_estimators=trial.suggest_int("trees", 10, 200, log=True),
        max_depth=trial.suggest_int("depth", 1, 8),
        min_samples_leaf=trial.suggest_int("leaf", 1, 50, log=True),
        subsample=trial.suggest_float("rows", 0.2, 1),
        max_features=trial.suggest_float("columns", 0.1, 1),
        random_state=0,
    )
    return root_mean_squared_error(test_y, model.fit(x, y).predict(test_x))


def pruned_descent(trial):
    x, test_x, y, test_y = IMAGES
    model = SGDClassifier(
        "log_loss",
        penalty="elasticnet",
        alpha=trial.suggest_float("alpha", 1e-7, 0.1, log=True),
        l1_ratio=trial.suggest_float("l1", 0, 1),
        eta0=trial.suggest_float("rate", 1e-4, 10, log=True),
        power_t=trial.suggest_float("decay", 0, 0.6),
        learning_rate="invscaling",
        random_state=0,
    )
    for epoch in range(1, 10):
        loss = log_loss(test_y, model.partial_fit(x, y, classes=range(10)).predict_proba(test_x))
        trial.report(loss, epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return loss


def layered_network(trial):
    x, test_x, y, test_y = IMAGES
    layers = range(trial.suggest_int("layers", 1, 3))
    model = MLPClassifier(
        [trial.suggest_int(f"units {layer}", 4, 128, log=True) for layer in layers],
        trial.suggest_categorical("activation", ["relu", "tanh", "logistic"]),
        alpha=trial.suggest_float("alpha", 1e-6, 1, log=True),
        learning_rate_init=trial.suggest_float("rate", 1e-4, 0.3, log=True),
        max_iter=15,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return log_loss(test_y, model.fit(x, y).predict_proba(test_x))


JOBS = {
    boosted_trees: optuna.pruners.NopPruner,
    pruned_descent: lambda: optuna.pruners.HyperbandPruner(1, 9),
    layered_network: optuna.pruners.NopPruner,
}


def best_loss(job, pruner, sampler, seeds):
    """The median over seeds of a study's best value."""
    found = []
    for seed in seeds:
        # Hyperband assigns trials to brackets by the study's name.
        study = optuna.create_study(study_name=str(seed), sampler=sampler(seed), pruner=pruner())
        study.optimize(job, TRIALS)
        found.append(study.best_value)
    return float(np.median(found))
