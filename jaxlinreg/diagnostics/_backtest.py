"""Replay active learning or a search on labelled data, against random sampling."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias, cast

import jax
import numpy as np
from jax import Array

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import as_count, host_array
from .._components.reading import read_data
from .._inference.beliefs import Belief, one_output
from .._inference.classification import classify
from .._inference.conditioning import condition
from .._inference.model import Model
from .._inference.prediction import predict_mean
from .._inference.tuning.tune import tune
from .._runtime.errors import AssumptionWarning, ConvergenceWarning, collecting, warn
from .._runtime.progress import stage, tick
from .._runtime.pytree import pytree
from .._runtime.types import ArrayLike, Table
from .._selection.select import select
from .._suggest.domains.pool import rows_of
from .._suggest.suggest import suggest
from ..criteria import Coverage, Criterion, IOptimal, Variance
from ..criteria._core import CriterionLike, as_criterion
from ..tables import Schema
from ..tables._cells import has_names
from ..tables._classes import Classes, looks_like_classes

_SHARED_KEYWORDS = {"categorical", "key", "model", "additive", "missing"}
RANDOM = "random"
#: A criterion for `select`, or an aim for `suggest`.
Picking: TypeAlias = CriterionLike | str


@pytree
class Backtest:
    """Curves by criterion name, and under "random".

    Attributes:
        n_labels: the labels after each round, (rounds + 1,).
        errors: the root-mean-square test error, or for classes the share that is wrong, (repeats, rounds + 1).
        relative: the geometric mean over repeats of its ratio to random's, (rounds + 1,).
        interval: a 95% interval for that, (rounds + 1, 2).
        best: the best label found, (repeats, rounds + 1). It is the lowest if the criteria minimise.
        hits: how many of the pool's top rows are found, (repeats, rounds + 1).
        accuracy: for classes, the share of test rows that is right, (repeats, rounds + 1). They have no best or hits.
    """

    n_labels: np.ndarray
    errors: dict[str, np.ndarray]
    relative: dict[str, np.ndarray]
    interval: dict[str, np.ndarray]
    best: dict[str, np.ndarray]
    hits: dict[str, np.ndarray]
    accuracy: dict[str, np.ndarray]


class Estimator(Protocol):
    """As in scikit-learn."""

    def fit(self, x: Any, y: Any, /) -> object: ...

    def predict(self, x: Any, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _Refit:
    """Tunes and conditions a Model."""

    model: Model
    center: bool
    trainable: Iterable[str] | None
    width_spread: ArrayLike | None
    converged: list[bool] = dataclasses.field(default_factory=list)

    def __call__(self, x: np.ndarray, y: np.ndarray) -> tuple[Belief, np.ndarray]:
        level = y.mean(0) if self.center else np.zeros(y.shape[1:], y.dtype)
        firsts = np.unique(np.column_stack([x.reshape(len(x), -1), y]), return_index=True, axis=0)[1]
        options: dict[str, Any] = {"trainable": self.trainable, "width_spread": self.width_spread}
        with collecting(ConvergenceWarning):
            tuned = tune(self.model, x, y - level, sample_weight=np.isin(np.arange(len(x)), firsts), **options)
        self.converged.append(bool(tuned.converged))
        return condition(tuned.model, x, y - level), level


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

    Each repeat gives every criterion the same test rows and the same first labels. Each round fits again, and gives
    Coverage the labelled rows, ExpectedImprovement their best predicted label, and Thompson a new key. The interval
    covers the luck of the splits, not that of the data.

    Args:
        key: a JAX random key, for the splits.
        model: `jaxlinreg.fit`, or a function called like it as model(x, y, pool=...). Or a Model, which is tuned in
            each round with exact copies of a row counted once.
        x: inputs, (n, d) or (n,), or a table, as for `fit`.
        y: labels, (n,) or (n, t), or classes as for `fit`.
        initial: the random labels at the start.
        batch_size: the labels in each round.
        rounds: the number of rounds.
        criteria: a list, or a dict that names them. "learn", "classify", "maximize" and "minimize" stand for `suggest`
            with that aim, and with the keywords of `model` if that is a functools.partial of `fit`.
        repeats: the number of paired repeats.
        test_fraction: the share of rows held out. With 0, which suits a search, the error is taken over all rows.
        center: for a Model, whether each fit subtracts the mean of its labels.
        trainable: for a Model, as in `tune`.
        width_spread: for a Model, as in `tune`.
        top: the share of the pool that counts as its top rows.
        estimator: a scikit-learn estimator. A copy is trained on each round's labels, and the errors are its own.
    """
    named = _by_name(criteria)
    y = aligned_by_index(y, "y", x)
    keywords = model.keywords if isinstance(model, functools.partial) else {}
    has_classes = keywords.get("classes")
    has_classes = "classify" in named.values() or (looks_like_classes(y) if has_classes is None else has_classes)
    classes = Classes.of(y) if has_classes else None
    if classes is not None and classes.threshold is not None:
        raise ValueError("A backtest takes one class for each row, and y allows several. Replay one of them at a time.")
    labels = host_array(y, "y") if classes is None else classes.array[classes.indicators(y).argmax(1)]
    trainable = trainable if trainable is None or isinstance(trainable, str) else tuple(trainable)
    tuner = _Refit(model, center, trainable, width_spread) if isinstance(model, Model) else None
    if tuner is not None:
        data = read_data(tuner.model._component, x, y, None)
        x, labels = np.asarray(data.x), np.asarray(data.y)
    elif not callable(model):
        raise TypeError(f"Expected a Model, or a function such as jaxlinreg.fit; got {type(model).__name__}.")
    inputs = functools.partial(rows_of, x if has_names(x) else host_array(x, "x"))
    _check_rows(_gaps_in(x, keywords.get("categorical")), labels, keywords.get("missing") == "fill")
    if not (0 <= test_fraction < 1 and 0 < top <= 1):
        raise ValueError(f"Expected test_fraction and top between 0 and 1; got {test_fraction} and {top}.")
    n = len(labels)
    steps = np.arange(as_count(rounds, "rounds", 1) + 1)
    n_labels = as_count(initial, "initial", 2) + as_count(batch_size, "batch_size", 1) * steps
    n_test = max(test_fraction > 0, round(test_fraction * n))
    if n_labels[-1] > n - n_test:
        raise ValueError(
            f"The backtest needs {n_labels[-1]} rows to label and {n_test} to test on; got {n} in all. "
            "Lower the initial labels, the batch size or the rounds."
        )
    sign, column = _aim(named, np.zeros(n) if has_classes else labels)
    fitting = {"classes": True} if has_classes else {}

    def fitted(rows: np.ndarray, pool: np.ndarray) -> tuple[Belief, np.ndarray | float]:
        """The belief, and the level that was taken from its labels."""
        if tuner is not None:
            return tuner(inputs(rows), labels[rows])
        return cast(Callable[..., Belief], model)(inputs(rows), labels[rows], pool=inputs(pool), **fitting), 0

    def judged(rows: np.ndarray, pool: np.ndarray, test: np.ndarray) -> tuple[Callable[[], Belief], float]:
        """The belief, which is fitted only if it is needed, and the test error."""
        once = functools.cache(lambda: fitted(rows, pool))
        if estimator is not None:
            trained = copy.deepcopy(estimator)
            trained.fit(inputs(rows), labels[rows])
            predicted = np.asarray(trained.predict(inputs(test))).reshape(labels[test].shape)
        elif has_classes:
            predicted = np.asarray(classify(once()[0], inputs(test)).label)
        else:
            predicted = np.asarray(predict_mean(once()[0], inputs(test))) + once()[1]
        tick()
        error = (
            np.mean(predicted != labels[test]) if has_classes else np.sqrt(np.mean(np.square(predicted - labels[test])))
        )
        return lambda: once()[0], float(error)

    def next_batch(
        criterion: Criterion | str, belief: Callable[[], Belief], pool: np.ndarray, chosen: np.ndarray, number: int
    ) -> np.ndarray:
        past = inputs(pool[chosen])
        mask = ~np.isin(np.arange(len(pool)), chosen)
        if isinstance(criterion, str):
            shared = {name: keywords[name] for name in keywords.keys() & _SHARED_KEYWORDS}
            aim = "classify" if has_classes and criterion == "learn" else criterion
            new = suggest(past, labels[pool[chosen]], inputs(pool), batch_size, aim=aim, mask=mask, **shared)
            return np.asarray(new.indices)

        def best(sign: int) -> float:
            own = one_output(belief(), criterion.output, type(criterion).__name__)
            return sign * float((sign * np.asarray(predict_mean(own, past))).max())

        renewed = criterion.for_replay(number, past, best)
        return np.asarray(select(belief(), inputs(pool), batch_size, criterion=renewed, mask=mask).indices)

    curves: dict[str, list[list[tuple[float, float, int]]]] = {name: [] for name in named}
    n_fits = as_count(repeats, "repeats", 2) * (1 + rounds * len(named))
    with stage("Replaying", n_fits), collecting(AssumptionWarning):
        for repeat in range(repeats):
            test, pool = np.split(np.asarray(jax.random.permutation(jax.random.fold_in(key, repeat), n)), [n_test])
            test = test if n_test else pool
            worth = sign * column[pool]
            first = judged(pool[:initial], pool, test)
            is_top = worth >= np.quantile(worth, 1 - top)
            for name, criterion in named.items():
                chosen = np.arange(initial)
                belief, error = first
                curve = [(error, sign * worth[chosen].max(), is_top[chosen].sum())]
                for step, count in enumerate(n_labels[1:]):
                    if criterion is None:
                        chosen = np.arange(count)
                    else:
                        chosen = np.append(chosen, next_batch(criterion, belief, pool, chosen, repeat * rounds + step))
                    belief, error = judged(pool[chosen], pool, test)
                    curve.append((error, sign * worth[chosen].max(), is_top[chosen].sum()))
                curves[name].append(curve)
    if tuner is not None and (missed := tuner.converged.count(False)):
        warn(
            f"{missed} of {len(tuner.converged)} tunings did not converge; each used its best model.",
            ConvergenceWarning,
        )
    errors, best, hits = (
        {name: np.array(curve, float)[..., part] for name, curve in curves.items()} for part in range(3)
    )
    relative, interval = _compared(errors)
    if has_classes:
        accuracy = {name: 1 - own for name, own in errors.items()}
        return Backtest(n_labels, errors, relative, interval, best={}, hits={}, accuracy=accuracy)
    counts = {name: found.astype(int) for name, found in hits.items()}
    return Backtest(n_labels, errors, relative, interval, best, counts, accuracy={})


def _gaps_in(x: Any, categorical: Iterable[int | str] | None) -> np.ndarray:
    """Say which cells of an array or a table hold no value."""
    if hasattr(x, "isna"):
        return np.asarray(x.isna())
    rows = Schema.of(x, categorical=categorical).encode(x) if has_names(x) else x
    return ~np.isfinite(host_array(rows, "x"))


def _check_rows(missing: np.ndarray, labels: np.ndarray, takes_missing: bool) -> None:
    if (n := len(missing)) != len(labels):
        raise ValueError(f"Expected y with one row per row of x ({n}); got shape {labels.shape}.")
    unlabelled = ~np.isfinite(labels) if labels.dtype.kind == "f" else np.zeros(n, bool)
    if (bad := np.column_stack([missing.reshape(n, -1) & (not takes_missing), unlabelled]).any(1)).any():
        raise ValueError(f"Row {bad.argmax()} of x or y has a NaN or an infinity. Correct it or remove it.")


def _by_name(criteria: Mapping[str, Picking] | Iterable[Picking]) -> dict[str, Criterion | str | None]:
    def name_of(criterion: Picking) -> str:
        return criterion if isinstance(criterion, str) else getattr(criterion, "__name__", type(criterion).__name__)

    if isinstance(criteria, Mapping):
        pairs = list(criteria.items())
    else:
        listed = criteria if isinstance(criteria, Iterable) and not isinstance(criteria, str) else [criteria]
        pairs = [(name_of(criterion), criterion) for criterion in listed]
    named = {RANDOM: None} | {name: own if isinstance(own, str) else as_criterion(own) for name, own in pairs}
    if len(named) != len(pairs) + 1:
        raise ValueError(
            f"Expected criteria with different names, other than {RANDOM!r}; got {[name for name, _ in pairs]}. "
            "Pass a dict to name them."
        )
    return named


def _aim(named: dict[str, Criterion | str | None], labels: np.ndarray) -> tuple[int, np.ndarray]:
    """1 to maximise or −1 to minimise, and the labels that this is about."""
    criteria = [rule for rule in named.values() if isinstance(rule, Criterion)]
    aims = {(rule.minimize, rule.output or 0) for rule in criteria if hasattr(rule, "minimize")}
    aims |= {(aim == "minimize", 0) for aim in ("maximize", "minimize") if aim in named.values()}
    minimize, output = next(iter(aims), (False, 0))
    if len(aims) > 1 or isinstance(output, str):
        raise ValueError("Expected criteria that all maximise, or all minimise, one output given by its position.")
    return -1 if minimize else 1, labels.reshape(len(labels), -1)[:, output]


def _compared(errors: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    from scipy.special import stdtrit  # slow to import, and the command imports this package for its outliers

    relative, interval = {}, {}
    for name, error in errors.items():
        tiny = np.finfo(float).tiny  # so that two exact fits tie
        logs = np.log(error + tiny) - np.log(errors[RANDOM] + tiny)
        margin = stdtrit(len(logs) - 1, 0.975) * logs.std(0, ddof=1) / len(logs) ** 0.5
        relative[name] = np.exp(logs.mean(0))
        interval[name] = np.exp(logs.mean(0)[:, None] + margin[:, None] * [-1, 1])
    return relative, interval
