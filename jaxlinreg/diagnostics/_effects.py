"""What each input does: least-squares effects for a polynomial model, and a ranking for any other."""

import itertools

import numpy as np

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import host_array
from .._components.reading import source_of
from .._inference.beliefs import Belief, component_of
from .._inference.prediction import predict_mean
from .._runtime.pytree import pytree, static
from .._runtime.types import ArrayLike
from ..design._terms import CONSTANT, Terms, contrasts
from ._whole_plots import WholePlotFit, plot_numbers

MAX_TERMS = 2000


@pytree
class Effects:
    """Least-squares effects with sum contrasts: one for each term, or for each of its levels.

    A number's effect is per unit, about the middle of its range. A level's is its difference from the mean of the
    levels. A component's is the response of that component alone.

    Attributes:
        names: what each is the effect of.
        estimates: NaN where the runs cannot tell an effect from others.
        standard_errors: NaN there too, and everywhere if nothing is left to estimate the noise.
        intervals: 95% intervals from Student's t, (effects, 2).
        noise: the residuals' standard deviation, on `freedom` degrees of freedom.
        lack_of_fit: F, its two degrees of freedom and its p-value, against the scatter of replicates; or None.
        p_values: two-sided, from Student's t.
        freedoms: the degrees of freedom of each effect's t. They differ only in a split plot.
        plot_noise: the standard deviation of the whole plots' shifts, or None if no plots were given. It is NaN where
            the runs cannot estimate it, and so are the standard errors that depend on it.
    """

    names: tuple[str, ...] = static()
    estimates: np.ndarray
    standard_errors: np.ndarray
    intervals: np.ndarray
    noise: float
    freedom: int
    lack_of_fit: tuple[float, int, int, float] | None
    p_values: np.ndarray = None  # type: ignore[assignment]
    freedoms: np.ndarray = None  # type: ignore[assignment]
    plot_noise: float | None = None


def _reported(terms: Terms) -> tuple[list[str], list[np.ndarray]]:
    """The effects' names, and for each term the matrix that turns its weights into them."""

    def part(column: int) -> tuple[list[str], np.ndarray]:
        if column == CONSTANT:
            return [""], np.ones((1, 1))
        name, kind = terms.names[column], terms.levels[column]
        if kind:
            return [f"{name} = {level}" for level in kind], contrasts(len(kind))
        return [name], np.full((1, 1), 1 if column in terms.mixture else coding[owners.searchsorted(column)])

    names = []
    blocks = []
    owners = np.asarray(terms.owners)
    coding = np.asarray(terms.coding, float)
    for (first, second), label in zip(terms.pairs, terms.labels(), strict=True):
        (left, a), (right, b) = part(first), part(second)
        names += (
            [label] if first == second else [" × ".join(filter(None, pair)) for pair in itertools.product(left, right)]
        )
        blocks.append(np.kron(a, b))
    return names, blocks


def precisions_of(noise_scale: ArrayLike | None, x: ArrayLike, n: int) -> np.ndarray:
    """One over each row's noise scale."""
    scale = (
        np.ones(n)
        if noise_scale is None
        else host_array(aligned_by_index(noise_scale, "noise_scale", x), "noise_scale")
    )
    if scale.shape != (n,) or not (np.isfinite(scale) & (scale > 0)).all():
        raise ValueError(f"Expected a finite, positive noise_scale for each of the {n} rows.")
    return 1 / scale.astype(float)


def effects(
    terms: Terms, x: ArrayLike, y: ArrayLike, *, noise_scale: ArrayLike | None = None, plots: ArrayLike | None = None
) -> Effects:
    """Fit a polynomial model by least squares, on the host in float64, and say what the runs determine.

    Args:
        terms: a `design.Terms` with at most 2,000 features.
        x: inputs, (n, d). Equal rows are replicates.
        y: labels, (n,).
        noise_scale: each row's noise variance over the typical one, (n,). Rows are weighted by its inverse.
        plots: each row's whole plot in a split-plot design, (n,), as a number or a name. The runs of a plot share a
            random shift, whose variance is estimated by REML. The effects are then by generalised least squares, with
            Kenward and Roger's standard errors and degrees of freedom. Only runs in one plot count as replicates.

    >>> line = jlr.design.Terms([[0.0], [4.0]], "linear")
    >>> jlr.diagnostics.effects(line, [[0.0], [0.0], [4.0], [4.0]], [1.0, 3.0, 9.0, 11.0]).estimates.round(3).tolist()
    [6.0, 2.0]
    """
    from scipy.special import (  # slow to import, and the command imports this package for its outliers
        fdtrc,
        stdtr,
        stdtrit,
    )

    if terms.size() > MAX_TERMS:
        raise ValueError(f"The model has {terms.size():,} terms; the limit for effects is {MAX_TERMS:,}.")
    inputs = host_array(x if terms.input_schema is None else terms.input_schema.encode(x), "x")
    labels = host_array(aligned_by_index(y, "y", x), "y").astype(float)
    if (
        labels.shape != (len(inputs),)
        or not len(labels)
        or not (np.isfinite(labels).all() and np.isfinite(inputs).all())
    ):
        raise ValueError(
            f"Expected finite x, and finite y of shape ({len(inputs)},) with a label at least; got {labels.shape}."
        )
    inputs = inputs.reshape(len(labels), -1)
    plot = (
        np.zeros(len(labels), int) if plots is None else plot_numbers(aligned_by_index(plots, "plots", x), len(labels))
    )
    # Replicates are merged into their weighted mean, and their scatter about it is the pure error.
    settings, setting = np.unique(np.column_stack([inputs, plot]), axis=0, return_inverse=True)
    setting = setting.ravel()  # NumPy 2.0.0 gives a column
    precisions = precisions_of(noise_scale, x, len(labels))
    counts = np.bincount(setting, precisions)
    means = np.bincount(setting, precisions * (labels - labels[0])) / counts + labels[0]
    pure = precisions @ np.square(labels - means[setting])
    repeats = len(labels) - len(settings)

    phi = terms.matrix(settings[:, :-1])
    left, values, right = np.linalg.svd(phi * np.sqrt(counts)[:, None], full_matrices=False)
    rank = int((values > max(1e-9, 10 * np.finfo(terms.coding.dtype).eps) * values[0]).sum())
    left, values, right = left[:, :rank], values[:rank], right[:rank]
    coordinates = left.T @ (means * np.sqrt(counts))
    residuals = means * np.sqrt(counts) - left @ coordinates

    # Each effect is a combination of the labels' coordinates in the orthonormal basis `left`.
    names, blocks = _reported(terms)
    edges = np.cumsum([block.shape[1] for block in blocks])[:-1]
    seen = np.concatenate([block @ part for block, part in zip(blocks, np.split(right.T, edges), strict=True)])
    determined = np.square(seen).sum(1) > (1 - 1e-6) * np.concatenate([np.square(block).sum(1) for block in blocks])
    combinations = seen / values
    estimates = combinations @ coordinates

    misfit = residuals @ residuals
    freedom = len(labels) - rank
    if plots is None or not freedom:
        noise = ((pure + misfit) / freedom) ** 0.5 if freedom else np.nan
        errors = noise * np.linalg.norm(combinations, axis=1)
        freedoms = np.full(len(names), float(freedom))
        plot_noise = None if plots is None else np.nan
    else:
        split = WholePlotFit(left, residuals, np.sqrt(counts), settings[:, -1].astype(int), pure + misfit, freedom)
        corrections, errors, freedoms = split.effects(combinations)
        estimates = estimates + corrections
        noise, plot_noise = split.deviations()
        misfit, freedom = max(split.squares_within - pure, 0), split.freedom_within or freedom
    estimates, errors, freedoms = np.where(determined, [estimates, errors, freedoms], np.nan)
    intervals = estimates[:, None] + (stdtrit(freedoms, 0.975) * errors)[:, None] * [-1, 1]
    test = None
    if repeats and freedom > repeats and pure > 0:
        ratio = float(misfit / (freedom - repeats) / (pure / repeats))
        test = ratio, freedom - repeats, repeats, float(fdtrc(freedom - repeats, repeats, ratio))
    with np.errstate(divide="ignore", invalid="ignore"):
        p_values = 2 * stdtr(freedoms, -np.abs(estimates / errors))
    return Effects(
        tuple(names), estimates, errors, intervals, float(noise), freedom, test, p_values, freedoms, plot_noise
    )


def importance(belief: Belief, x: ArrayLike) -> np.ndarray:
    """How far the predicted mean moves with each input, interactions included, in the labels' units. Returns (d,).

    It is the standard deviation due to shuffling that column, over 256 of the rows. It ranks inputs, and tests none.

    Args:
        belief: a belief about one output.
        x: inputs that show how each column varies, (n, d).
    """
    rng = np.random.default_rng(0)
    source = source_of(component_of(belief), x, "x")
    rows = source.read(0, source.shape[0])
    base, other = rows[rng.integers(len(rows), size=(2, 256))]
    mean = np.asarray(predict_mean(belief, base), float)
    columns = np.arange(rows.shape[1])
    moved = (np.asarray(predict_mean(belief, np.where(columns == column, other, base))) for column in columns)
    return np.array([np.sqrt(np.mean(np.square(shuffled - mean)) / 2) for shuffled in moved])
