"""Replay active learning on labelled data, against random sampling."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from .._base.errors import ConvergenceWarning, warn
from .._base.inputs import as_count, as_data
from .._base.pytree import pytree
from .._regression.beliefs import Model
from .._regression.conditioning import condition
from .._regression.prediction import predict
from .._regression.tuning import tune
from .._selection.api import select
from ..criteria import Coverage, IOptimal, Variance
from ..criteria._core import as_criterion

RANDOM = "random"


@pytree
class Backtest:
    """Learning curves by criterion name, and under "random". `n_labels` is (rounds + 1,).

    `errors[name]` is the root-mean-square test error, (repeats, rounds + 1). `relative[name]` is the geometric mean
    over repeats of its ratio to random's, and `interval[name]`, (rounds + 1, 2), a 95% interval for that.
    """

    n_labels: np.ndarray
    errors: dict[str, np.ndarray]
    relative: dict[str, np.ndarray]
    interval: dict[str, np.ndarray]


def backtest(
    key: Array,
    model: Model,
    x: Any,
    y: Any,
    *,
    initial: int = 30,
    batch_size: int = 25,
    rounds: int = 4,
    criteria: Mapping[str, Any] | Iterable[Any] = (Variance(), IOptimal(), Coverage()),
    repeats: int = 10,
    test_fraction: float = 0.25,
    center: bool = False,
    trainable: Iterable[str] | None = None,
    width_spread: Any = None,
) -> Backtest:
    """Find out whether selection would have beaten random sampling on these rows.

    Each repeat holds out `test_fraction` of the rows and labels `initial` others at random, the same for every
    criterion. Each round then tunes `model`, with `trainable` and `width_spread` as in `tune`, and labels
    `batch_size` more. `criteria` is a list, or a dict that names them. With `center` each fit subtracts the mean of
    the labels that it has. Exact copies of a row count once in tuning, where they would suggest that there is no
    noise. The interval covers the luck of the splits, not that of the data.
    """
    data, named = as_data(model.basis._read, x, y, None), _by_name(criteria)
    x, y = np.asarray(data.x), np.asarray(data.y)
    if (bad := ~np.isfinite(np.column_stack([x, y])).all(1)).any():
        raise ValueError(f"Row {bad.argmax()} of x or y has a NaN or an infinity. Correct it or remove it.")
    if not 0 < test_fraction < 1:
        raise ValueError(f"Expected test_fraction between 0 and 1; got {test_fraction}.")
    steps = np.arange(as_count(rounds, "rounds", 1) + 1)
    n_labels = as_count(initial, "initial", 2) + as_count(batch_size, "batch_size", 1) * steps
    n_test = max(1, round(test_fraction * len(x)))
    if n_labels[-1] > len(x) - n_test:
        raise ValueError(
            f"The backtest needs {n_labels[-1]} rows to label and {n_test} to test on; got {len(x)} in all. "
            "Lower the initial labels, the batch size or the rounds."
        )
    trainable = trainable if trainable is None or isinstance(trainable, str) else tuple(trainable)
    converged = []

    def fit(rows: np.ndarray, test: np.ndarray) -> tuple[Any, float]:
        # Padding with rows of weight zero keeps every round's shapes the same, so nothing compiles twice.
        padded, weight = np.resize(rows, n_labels[-1]), np.arange(n_labels[-1]) < len(rows)
        level = y[rows].mean(0) if center else 0
        labelled = x[padded], y[padded] - level
        distinct = np.isin(np.arange(len(padded)), np.unique(np.column_stack(labelled), return_index=True, axis=0)[1])
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            tuned = tune(model, *labelled, sample_weight=distinct, trainable=trainable, width_spread=width_spread)
        converged.append(bool(tuned.converged))
        posterior = condition(tuned.model, *labelled, sample_weight=weight)
        return posterior, np.sqrt(np.mean(np.square(np.asarray(predict(posterior, x[test]).mean) + level - y[test])))

    def curve(criterion: Any, pool: np.ndarray, test: np.ndarray, first: tuple[Any, float]) -> list[float]:
        chosen, (posterior, error) = np.arange(initial), first
        errors = [error]
        for count in n_labels[1:]:
            if criterion is None:
                chosen = np.arange(count)
            else:
                criterion = as_criterion(criterion)._with_labelled(x[pool[np.resize(chosen, n_labels[-1])]])
                mask = ~np.isin(np.arange(len(pool)), chosen)
                chosen = np.append(
                    chosen, select(posterior, x[pool], batch_size, criterion=criterion, mask=mask).indices
                )
            posterior, error = fit(pool[chosen], test)
            errors.append(error)
        return errors

    curves: dict[str, list[list[float]]] = {name: [] for name in named}
    for repeat in range(as_count(repeats, "repeats", 2)):
        test, pool = np.split(np.asarray(jax.random.permutation(jax.random.fold_in(key, repeat), len(x))), [n_test])
        first = fit(pool[:initial], test)
        for name, criterion in named.items():
            curves[name].append(curve(criterion, pool, test, first))
    if missed := converged.count(False):
        warn(f"{missed} of {len(converged)} tunings did not converge; each used its best model.", ConvergenceWarning)
    return _compared(n_labels, {name: np.array(errors, float) for name, errors in curves.items()})


def _by_name(criteria: Mapping[str, Any] | Iterable[Any]) -> dict[str, Any]:
    if isinstance(criteria, Mapping):
        pairs = list(criteria.items())
    else:
        listed = criteria if isinstance(criteria, Iterable) else [criteria]
        pairs = [(getattr(criterion, "__name__", type(criterion).__name__), criterion) for criterion in listed]
    named = dict([(RANDOM, None), *pairs])
    if len(named) != len(pairs) + 1:
        raise ValueError(
            f"Expected criteria with different names, other than {RANDOM!r}; got {[name for name, _ in pairs]}. "
            "Pass a dict to name them."
        )
    return named


def _t_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t. For t = √ν tan θ, the density of θ is proportional to cos^(ν−1) θ."""
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return freedom**0.5 * np.tan(np.interp(0.95, mass / mass[-1], edges[1:]))


def _compared(n_labels: np.ndarray, errors: dict[str, np.ndarray]) -> Backtest:
    relative, interval = {}, {}
    for name, error in errors.items():
        tiny = np.finfo(float).tiny  # so that two exact fits tie
        logs = np.log(error + tiny) - np.log(errors[RANDOM] + tiny)
        margin = _t_quantile(len(logs) - 1) * logs.std(0, ddof=1) / len(logs) ** 0.5
        relative[name], interval[name] = np.exp(logs.mean(0)), np.exp(logs.mean(0)[:, None] + margin[:, None] * [-1, 1])
    return Backtest(n_labels, errors, relative, interval)
