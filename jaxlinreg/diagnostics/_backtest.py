"""Replay active learning or a search on labelled data, and compare it with random sampling.

Each *repeat* shuffles the rows, holds some out for testing, and hides the labels of the rest, which are its pool. Each
*round* then lets a criterion pick a batch from the pool, reveals those labels, fits again and measures the test error.
This module checks the arguments and gathers the results, and `_replay.py` runs the rounds.

A *picker* is what chooses the batches: a criterion (acquisition function) for `select`, an *aim* for `suggest`, such as
"maximize", or None for random sampling. The data have n rows, d input columns and t outputs. A *search* is a
picker that seeks the highest or the lowest label, where the others seek to learn the whole function.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_count, host_array
from .._components.reading import read_labelled_rows
from .._inference.beliefs import Belief
from .._inference.model import Model, with_columns_resolved
from .._runtime.errors import AssumptionWarning, collecting
from .._runtime.progress import stage
from .._runtime.pytree import pytree
from .._runtime.types import ArrayLike, Table
from ..criteria import Coverage, Criterion, IOptimal, Variance
from ..criteria._core import CriterionLike, as_criterion, innermost
from ..tables import Schema
from ..tables._cells import has_column_names
from ..tables._classes import Classes, looks_like_classes
from ._replay import Estimator, FunctionFitter, ModelFitter, Picker, Replay, RoundScore

# If `model` is a functools.partial of `fit`, these keywords of it go to `suggest` too.
_SHARED_KEYWORDS = {"categorical", "key", "model", "additive", "missing"}
#: This is the name under which the results hold random sampling.
RANDOM = "random"
#: This is a picker as the caller writes it: a criterion for `select`, or an aim for `suggest`.
Picking: TypeAlias = CriterionLike | str


@pytree
class Backtest:
    """The curves of a backtest. Each dict has an entry for each criterion's name, and one for "random".

    If the labels are classes, `best` and `hits` are empty. Otherwise `accuracy` is empty.

    Attributes:
        n_labels: the number of labels at the start and after each round, (rounds + 1,).
        errors: the root-mean-square test error, or for classes the error rate, (repeats, rounds + 1).
        relative: the geometric mean over repeats of the error divided by random sampling's error, (rounds + 1,).
        interval: a 95% confidence interval for `relative`, (rounds + 1, 2).
        best: the best label found, (repeats, rounds + 1). It is the lowest if the criteria minimise, and otherwise the
            highest. With several outputs it is of the output that the criteria optimise, or else of the first.
        hits: how many of the pool's top rows have been labelled, (repeats, rounds + 1). `backtest`'s `top` sets those.
        accuracy: 1 − the error rate, (repeats, rounds + 1).
    """

    n_labels: np.ndarray
    errors: dict[str, np.ndarray]
    relative: dict[str, np.ndarray]
    interval: dict[str, np.ndarray]
    best: dict[str, np.ndarray]
    hits: dict[str, np.ndarray]
    accuracy: dict[str, np.ndarray]


def backtest(
    key: Array,
    model: Model | Callable[..., Belief],
    x: Table,
    y: ArrayLike,
    *,
    initial: int = 30,
    batch_size: int = 25,
    rounds: int = 4,
    criteria: Mapping[str, Picking] | Iterable[Picking] = (Variance(), IOptimal(), Coverage()),
    repeats: int = 10,
    test_fraction: float = 0.25,
    center: bool = False,
    trainable: Iterable[str] | None = None,
    width_spread: ArrayLike | None = None,
    top: float = 0.01,
    estimator: Estimator | None = None,
) -> Backtest:
    """Find out whether selection would have beaten random sampling on these rows, to learn or to find the best.

    Each repeat gives every criterion (acquisition function) the same test rows and the same first labels. The rows that
    are not held out are the pool (candidate set). Each round fits again and updates the criterion: Coverage gets the
    labelled rows, ExpectedImprovement gets the best prediction at those rows, and Thompson gets a new key. The interval
    covers the randomness of the splits, but not that of the data set itself. AssumptionWarnings are silenced.

    Args:
        key: a JAX random key, for the splits.
        model: `jaxlinreg.fit`, or a function called like it as model(x, y, pool=...). Or a Model, which is tuned in
            each round with exact copies of a row counted once.
        x: inputs, (n, d) or (n,), or a table, as for `fit`.
        y: labels, (n,) or (n, t), or classes as for `fit`.
        initial: the number of random rows that are labelled at the start.
        batch_size: the number of rows that are labelled in each round.
        rounds: the number of rounds.
        criteria: a list, or a dict that names them. "learn", "classify", "maximize" and "minimize" stand for `suggest`
            with that aim, which fits its own model. If `model` is a functools.partial of `fit`, then `suggest` also
            gets its `categorical`, `key`, `model`, `additive` and `missing`.
        repeats: the number of paired repeats.
        test_fraction: the share of rows held out. With 0, which suits a search, the error is taken over all rows.
        center: for a Model, whether each fit subtracts the mean of its labels. Criteria then see centred predictions.
        trainable: for a Model, the hyperparameters to tune, as in `tune`.
        width_spread: for a Model, how far its widths (length scales) may stray from their proportions, as in `tune`.
        top: the fraction of the pool, with the best labels, that counts as its top rows for `hits`.
        estimator: a scikit-learn estimator. A copy is trained on each round's labels, and its test errors are reported.
    """
    pickers = _pickers_by_name(criteria)
    y = aligned_by_index(y, "y", x)
    model = with_columns_resolved(model, x)  # A kernel may name its columns, which are looked up in x.
    fit_keywords = model.keywords if isinstance(model, functools.partial) else {}
    has_classes = _has_classes(y, pickers, fit_keywords)
    labels = _class_labels(y) if has_classes else host_array(y, "y")
    if trainable is not None and not isinstance(trainable, str):
        trainable = tuple(trainable)  # An iterator would serve only the first fit.

    fitter: ModelFitter | FunctionFitter
    if isinstance(model, Model):
        fitter = ModelFitter(model, center, trainable, width_spread)
        data = read_labelled_rows(model._component, x, y)
        x, labels = np.asarray(data.x), np.asarray(data.y)
    elif callable(model):
        fitter = FunctionFitter(model, has_classes)
    else:
        raise TypeError(f"Expected a Model, or a function such as jaxlinreg.fit; got {type(model).__name__}.")
    inputs = x if has_column_names(x) else host_array(x, "x")
    is_missing = _missing_cells(x, fit_keywords.get("categorical"))
    _check_rows(is_missing, labels, takes_missing=fit_keywords.get("missing") == "fill")
    if not (0 <= test_fraction < 1 and 0 < top <= 1):
        raise ValueError(f"Expected test_fraction and top between 0 and 1; got {test_fraction} and {top}.")
    n = len(labels)
    n_labels, n_test = _schedule(n, initial, batch_size, rounds, test_fraction)
    sign, sought_labels = _direction_of_search(pickers, np.zeros(n) if has_classes else labels)

    replay = Replay(
        inputs=inputs,
        labels=labels,
        has_classes=has_classes,
        fitter=fitter,
        estimator=estimator,
        suggest_keywords={name: fit_keywords[name] for name in fit_keywords.keys() & _SHARED_KEYWORDS},
        initial=initial,
        batch_size=batch_size,
        rounds=rounds,
        sought_labels=sought_labels,
        sign=sign,
        top=top,
    )
    n_fits = as_count(repeats, "repeats", 2) * (1 + rounds * len(pickers))
    results = []
    # `stage` shows the progress, and `collecting` silences the warnings.
    with stage("Replaying", n_fits), collecting(AssumptionWarning):
        for repeat in range(repeats):
            test, pool = np.split(np.asarray(jax.random.permutation(jax.random.fold_in(key, repeat), n)), [n_test])
            results.append(replay.run_repeat(pickers, pool, test if n_test else pool, repeat))
    if isinstance(fitter, ModelFitter):
        fitter.warn_if_unconverged()
    return _as_backtest(results, n_labels, has_classes)


def _pickers_by_name(criteria: Mapping[str, Picking] | Iterable[Picking]) -> dict[str, Picker]:
    """Check and name the criteria, and put random sampling before them."""

    def name_of(criterion: Picking) -> str:
        return criterion if isinstance(criterion, str) else getattr(criterion, "__name__", type(criterion).__name__)

    if isinstance(criteria, Mapping):
        pairs = list(criteria.items())
    else:
        listed = criteria if isinstance(criteria, Iterable) and not isinstance(criteria, str) else [criteria]
        pairs = [(name_of(criterion), criterion) for criterion in listed]
    pickers: dict[str, Picker] = {RANDOM: None}
    for name, criterion in pairs:
        pickers[name] = criterion if isinstance(criterion, str) else as_criterion(criterion)
    if len(pickers) != len(pairs) + 1:
        raise ValueError(
            f"Expected criteria with different names, other than {RANDOM!r}; got {[name for name, _ in pairs]}. "
            "Pass a dict to name them."
        )
    return pickers


def _has_classes(y: ArrayLike, pickers: dict[str, Picker], fit_keywords: Mapping[str, Any]) -> bool:
    """Say whether the labels are classes: by an aim of "classify", by `fit`'s keyword, or else by their type."""
    if "classify" in pickers.values():
        return True
    if fit_keywords.get("classes") is not None:
        return bool(fit_keywords["classes"])
    return looks_like_classes(y)


def _class_labels(y: ArrayLike) -> np.ndarray:
    """Return each row's class, (n,), in the form in which `classify` predicts it."""
    classes = Classes.of(y)
    if classes.threshold is not None:  # Only labels that allow several classes in a row have a threshold.
        raise ValueError("A backtest takes one class for each row, and y allows several. Replay one of them at a time.")
    return classes.array[classes.indicators(y).argmax(1)]


def _missing_cells(x: Any, categorical: Iterable[int | str] | None) -> np.ndarray:
    """Mark the cells of an array or a table that hold no value. Except in a pandas table, an infinity counts too."""
    if hasattr(x, "isna"):
        return np.asarray(x.isna())
    rows = Schema.of(x, categorical=categorical).encode(x) if has_column_names(x) else x
    return ~np.isfinite(host_array(rows, "x"))


def _check_rows(is_missing: np.ndarray, labels: np.ndarray, takes_missing: bool) -> None:
    """Raise if a row has no finite label, or has a missing input that the model cannot take."""
    n = len(is_missing)
    if n != len(labels):
        raise ValueError(f"Expected y with one row per row of x ({n}); got shape {labels.shape}.")
    is_bad_input = is_missing.reshape(n, -1) & (not takes_missing)
    is_bad_label = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(n, bool)
    is_bad = np.column_stack([is_bad_input, is_bad_label]).any(1)
    if is_bad.any():
        raise ValueError(f"Row {is_bad.argmax()} of x or y has a NaN or an infinity. Correct it or remove it.")


def _schedule(n: int, initial: int, batch_size: int, rounds: int, test_fraction: float) -> tuple[np.ndarray, int]:
    """Return the count of labels after each round, (rounds + 1,), and of test rows. Raise if n rows are too few."""
    steps = np.arange(as_count(rounds, "rounds", 1) + 1)
    n_labels = as_count(initial, "initial", 2) + as_count(batch_size, "batch_size", 1) * steps
    # Any positive fraction holds out at least one row.
    n_test = max(int(test_fraction > 0), round(test_fraction * n))
    if n_labels[-1] > n - n_test:
        raise ValueError(
            f"The backtest needs {n_labels[-1]} rows to label and {n_test} to test on; got {n} in all. "
            "Lower the initial labels, the batch size or the rounds."
        )
    return n_labels, n_test


def _direction_of_search(pickers: dict[str, Picker], labels: np.ndarray) -> tuple[int, np.ndarray]:
    """Return 1 if the pickers maximise or −1 if they minimise, and the labels of the output that they seek, (n,).

    If no picker is a search, the first output counts as maximised. Raise if the searches differ in their direction or
    their output, or if they give the output by its name.
    """
    objectives: set[tuple[bool, int | str]] = set()
    for picker in pickers.values():
        if isinstance(picker, Criterion):
            criterion = innermost(picker)  # A wrapper, such as `Constrained`, has no direction of its own.
            if hasattr(criterion, "minimize"):
                objectives.add((criterion.minimize, criterion.output or 0))
        elif picker in ("maximize", "minimize"):
            objectives.add((picker == "minimize", 0))
    minimize, output = next(iter(objectives), (False, 0))
    if len(objectives) > 1 or isinstance(output, str):
        raise ValueError("Expected criteria that all maximise, or all minimise, one output given by its position.")
    sign = -1 if minimize else 1
    return sign, labels.reshape(len(labels), -1)[:, output]


def _as_backtest(results: list[dict[str, list[RoundScore]]], n_labels: np.ndarray, has_classes: bool) -> Backtest:
    """Gather the scores of all the repeats into arrays, (repeats, rounds + 1), and compare the errors with random's."""
    errors, best, hits = {}, {}, {}
    for name in results[0]:
        scores = np.array([curves[name] for curves in results], float)
        errors[name], best[name], hit_counts = np.moveaxis(scores, -1, 0)  # These are the fields of a RoundScore.
        hits[name] = hit_counts.astype(int)
    relative, interval = _relative_to_random(errors)
    if has_classes:
        accuracy = {name: 1 - error for name, error in errors.items()}
        return Backtest(n_labels, errors, relative, interval, best={}, hits={}, accuracy=accuracy)
    return Backtest(n_labels, errors, relative, interval, best, hits, accuracy={})


def _relative_to_random(errors: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the geometric mean of each picker's error / random sampling's error, and its paired 95% t-interval."""
    from scipy.special import stdtrit  # This is slow to import, and the command line always imports this package.

    tiny = np.finfo(float).tiny  # With this added, two exact fits tie.
    relative, interval = {}, {}
    for name, error in errors.items():
        log_ratios = np.log(error + tiny) - np.log(errors[RANDOM] + tiny)
        n_repeats = len(log_ratios)
        t_quantile = stdtrit(n_repeats - 1, 0.975)
        margin = t_quantile * log_ratios.std(0, ddof=1) / n_repeats**0.5
        relative[name] = np.exp(log_ratios.mean(0))
        interval[name] = np.exp(log_ratios.mean(0)[:, None] + margin[:, None] * [-1, 1])
    return relative, interval
