"""The model that the command fits, and how it is tuned. docs/criteria.md has the backtests behind the default."""

import warnings
from typing import Any

import jax
import numpy as np

import jaxlinreg as jlr
from jaxlinreg.basis import Concat, Constant, Identity, Polynomial, RandomFourier, Rescaled

from .encoding import Input
from .messages import say

N_FEATURES = 512
MAX_ROWS_FOR_WIDTHS = 2000
# With fewer labels than this the evidence cannot tell signal from noise.
MIN_TO_TUNE = 6


def sample_of(x: np.ndarray) -> np.ndarray:
    """Up to about 20,000 rows, for statistics. They are random, since a stride can miss the levels of a grid."""
    rows = slice(None) if len(x) <= 20_000 else np.unique(np.random.RandomState(0).randint(len(x), size=20_000))
    return np.asarray(x[rows], float)


def _is_numeric(inputs: list[Input]) -> np.ndarray:
    return np.repeat([column.levels is None for column in inputs], [column.width for column in inputs])


def width_spread(inputs: list[Input]) -> np.ndarray:
    """Few labels bear on any one level, so the widths of indicators are held closer together."""
    return np.where(_is_numeric(inputs), 0.5, 0.15)


def make_basis(name: str, inputs: list[Input], x: np.ndarray, seed: int) -> Any:
    """A basis on raw inputs like x. It standardises numbers, and centres indicators so that a rare level is not far."""
    scale = np.where(_is_numeric(inputs) & (np.ptp(x, axis=0) > 0), x.std(0), 1)
    radius = max(float(np.sqrt((x.var(0) / scale**2).sum())), 1)
    basis: Any = Polynomial(1 if name == "linear" else 2)
    if name == "smooth":
        waves = RandomFourier(jax.random.key(seed), x.shape[1], N_FEATURES, np.full(x.shape[1], radius))
        basis = Concat(Constant(), Rescaled(Identity(), 0.0, 2 * radius), waves)
    return Rescaled(basis, x.mean(0), scale)


def untuned(basis: Any, y: np.ndarray) -> "jlr.Model":
    """A signal as large as the labels' spread, and a tenth of that variance as noise."""
    variance = (y.var() if len(y) and np.ptp(y) else np.square(y[:1]).sum()) or 1.0
    return jlr.Model(basis, alpha=1 / variance, beta=10 / variance)


def fitted(basis: Any, inputs: list[Input], x: np.ndarray, y: np.ndarray) -> "jlr.Posterior":
    """The posterior for the labels less their mean."""
    model = untuned(basis, y)
    if len(y) < MIN_TO_TUNE or np.ptp(y) == 0:
        cause = f"Tuning needs {MIN_TO_TUNE} labels" if len(y) < MIN_TO_TUNE else "Every label is the same"
        say(f"warning: {cause}, so the model keeps its default settings and its standard deviations are rough.")
    else:
        model = _tuned(model, inputs, x, y - y.mean())
    return jlr.condition(model, x, y - y.mean())


def _tuned(model: "jlr.Model", inputs: list[Input], x: np.ndarray, y: np.ndarray) -> "jlr.Model":
    """Each step in the widths is a pass over the rows, where α and β need one pass in all."""
    distinct = np.sort(np.unique(np.column_stack([x, y]), return_index=True, axis=0)[1])
    if copies := len(y) - len(distinct):
        say(f"Tuning leaves out {copies:,} exact copies of rows, which would suggest that there is no noise.")
    x, y = x[distinct], y[distinct]
    sampled = (
        len(y) > MAX_ROWS_FOR_WIDTHS and isinstance(model.basis, Rescaled) and isinstance(model.basis.basis, Concat)
    )
    rows = np.random.RandomState(0).permutation(len(y))[:MAX_ROWS_FOR_WIDTHS] if sampled else slice(None)
    say(f"Tuning on {len(y):,} labelled rows{f', and the widths on a random {MAX_ROWS_FOR_WIDTHS:,}' * sampled}.")
    with warnings.catch_warnings(action="ignore", category=jlr.ConvergenceWarning):
        result = jlr.tune(model, x[rows], y[rows], width_spread=width_spread(inputs))
    if not result.converged:
        say("warning: Tuning stopped before it converged; using the best settings found.")
    return jlr.tune(result.model, x, y, trainable=("alpha", "beta")).model if sampled else result.model


def criterion_named(name: str, labelled: np.ndarray | None = None) -> Any:
    if name == "coverage":
        return jlr.criteria.Coverage(labelled)
    kinds = {
        "i": jlr.criteria.IOptimal,
        "v": jlr.criteria.Variance,
        "d": jlr.criteria.DOptimal,
        "a": jlr.criteria.AOptimal,
    }
    return kinds[name[0]]()
