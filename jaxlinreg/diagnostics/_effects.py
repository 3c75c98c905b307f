"""Say what each input does in a polynomial model, by its least-squares effects.

A *run* is one of the n rows of data. A *setting* is a distinct row of inputs, and runs at the same setting are
*replicates*. Their scatter about their mean is the *pure error*, which estimates the noise whatever the model. The rest
of the residuals is the *lack of fit*, or `misfit`. In names, *freedom* is short for degrees of freedom.

A *term* is a part of the polynomial, such as heat, heat² or heat × base. A term with a categorical input may have
several *features*, which are columns of the design matrix. In a split-plot design, a *plot* (or *whole plot*) is a
group of runs that share a random shift, such as the runs of one oven load. It is never a picture.
"""

import itertools
from typing import NamedTuple

import numpy as np

from .._arrays.frames import aligned_by_index
from .._arrays.inputs import host_array
from .._runtime.pytree import pytree, static
from .._runtime.types import ArrayLike
from ..design._terms import CONSTANT, Terms, contrasts
from ._whole_plots import WholePlotFit, plot_numbers

_MAX_FEATURES = 2000


@pytree
class Effects:
    """Least-squares effects with sum contrasts: one for each term, or for each of its levels.

    A numeric input's effect is per unit of that input, about the middle of its range. A level's effect is its
    difference from the mean of the levels. In a mixture, whose components have a fixed total, a component's effect is
    the label predicted for that component alone.

    Attributes:
        names: the term or level that each effect belongs to.
        estimates: the effects. They are NaN where an effect is not estimable, because it is aliased with others.
        standard_errors: their standard errors. These are NaN where an effect is not estimable, and everywhere if there
            are no residual degrees of freedom.
        intervals: 95% intervals from Student's t, (effects, 2).
        noise: the residuals' standard deviation. In a split plot it is that of the runs within a plot.
        freedom: the residual degrees of freedom, which are those of `noise`.
        lack_of_fit: F, its two degrees of freedom and its p-value, against the scatter of replicates. It is None if no
            replicates differ, or if the terms can fit every setting exactly.
        p_values: two-sided, from Student's t.
        freedoms: the degrees of freedom of each effect's t, (effects,). They all equal `freedom` except in a split
            plot, and are NaN where an effect is not estimable.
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
    p_values: np.ndarray
    freedoms: np.ndarray
    plot_noise: float | None


def effects(
    terms: Terms, x: ArrayLike, y: ArrayLike, *, noise_scale: ArrayLike | None = None, plots: ArrayLike | None = None
) -> Effects:
    """Fit a polynomial model by least squares, on the host in float64, and say what the runs determine.

    Args:
        terms: a `design.Terms` with at most 2,000 features.
        x: inputs, (n, d). Equal rows are replicates.
        y: labels, (n,).
        noise_scale: each row's noise variance divided by the typical one, (n,). Rows are weighted by its inverse.
        plots: each row's whole plot in a split-plot design, (n,), as a number or a name. The runs of a plot share a
            random shift, whose variance is estimated by REML. The effects are then by generalised least squares, with
            Kenward and Roger's standard errors and degrees of freedom. Only runs in one plot count as replicates.

    >>> line = jlr.design.Terms([[0.0], [4.0]], "linear")
    >>> jlr.diagnostics.effects(line, [[0.0], [0.0], [4.0], [4.0]], [1.0, 3.0, 9.0, 11.0]).estimates.round(3).tolist()
    [6.0, 2.0]
    """
    # These are the distribution function and the quantiles of Student's t. They are slow to import, and the command
    # line always imports this package.
    from scipy.special import stdtr, stdtrit

    if terms.size() > _MAX_FEATURES:
        raise ValueError(f"The model has {terms.size():,} features; the limit for effects is {_MAX_FEATURES:,}.")
    inputs, labels = _read_runs(terms, x, y)
    n = len(labels)
    plot_of_run = np.zeros(n, int) if plots is None else plot_numbers(aligned_by_index(plots, "plots", x), n)
    settings = _merge_replicates(inputs, plot_of_run, labels, row_weights(noise_scale, x, n))

    fit = _least_squares(terms, settings)
    names, combinations, is_estimable = _effect_combinations(terms, fit)
    estimates = combinations @ fit.coordinates
    misfit = fit.residuals @ fit.residuals
    residual_squares = settings.pure_error + misfit
    residual_freedom = n - len(fit.singular_values)

    if plots is None or residual_freedom == 0:
        noise = (residual_squares / residual_freedom) ** 0.5 if residual_freedom else np.nan
        standard_errors = noise * np.linalg.norm(combinations, axis=1)
        effect_freedoms = np.full(len(names), float(residual_freedom))
        plot_noise = None if plots is None else np.nan
    else:
        split_plot = WholePlotFit(
            fit.left, fit.residuals, np.sqrt(settings.weights), settings.plots, residual_squares, residual_freedom
        )
        corrections, standard_errors, effect_freedoms = split_plot.effects(combinations)
        estimates = estimates + corrections
        noise, plot_noise = split_plot.deviations()
        # Differences between plots may be due to their random shifts, so lack of fit is judged within plots.
        misfit = max(split_plot.squares_within - settings.pure_error, 0)
        if split_plot.freedom_within:
            residual_freedom = split_plot.freedom_within

    estimates, standard_errors, effect_freedoms = np.where(
        is_estimable, [estimates, standard_errors, effect_freedoms], np.nan
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        p_values = 2 * stdtr(effect_freedoms, -np.abs(estimates / standard_errors))
    return Effects(
        names=tuple(names),
        estimates=estimates,
        standard_errors=standard_errors,
        intervals=estimates[:, None] + (stdtrit(effect_freedoms, 0.975) * standard_errors)[:, None] * [-1, 1],
        noise=float(noise),
        freedom=residual_freedom,
        lack_of_fit=_test_lack_of_fit(misfit, residual_freedom, settings),
        p_values=p_values,
        freedoms=effect_freedoms,
        plot_noise=plot_noise,
    )


def _read_runs(terms: Terms, x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs as numbers, (n, d), and the labels in float64, (n,). Raise if they are empty or not finite."""
    inputs = host_array(x if terms.input_schema is None else terms.input_schema.encode(x), "x")
    labels = host_array(aligned_by_index(y, "y", x), "y").astype(float)
    is_finite = np.isfinite(labels).all() and np.isfinite(inputs).all()
    if labels.shape != (len(inputs),) or len(labels) == 0 or not is_finite:
        raise ValueError(
            f"Expected finite x, and finite y of shape ({len(inputs)},) with a label at least; got {labels.shape}."
        )
    return inputs.reshape(len(labels), -1), labels


def row_weights(noise_scale: ArrayLike | None, x: ArrayLike, n: int) -> np.ndarray:
    """Check a caller's `noise_scale` for the n rows of x, and return its inverse, (n,). By default that is all ones."""
    if noise_scale is None:
        return np.ones(n)
    scale = host_array(aligned_by_index(noise_scale, "noise_scale", x), "noise_scale")
    if scale.shape != (n,) or not (np.isfinite(scale) & (scale > 0)).all():
        raise ValueError(f"Expected a finite, positive noise_scale for each of the {n} rows.")
    return 1 / scale.astype(float)


class _MergedRuns(NamedTuple):
    """The runs, with each set of replicates merged into one row.

    Attributes:
        x: the settings, (settings, d).
        plots: each setting's whole plot, counted from 0. Equal inputs in different plots are different settings.
        weights: the total weight of each setting's runs.
        means: the weighted mean of their labels.
        pure_error: the weighted sum of squares of all the labels about those means.
        pure_freedom: its degrees of freedom, which is the number of runs minus the number of settings.
    """

    x: np.ndarray
    plots: np.ndarray
    weights: np.ndarray
    means: np.ndarray
    pure_error: float
    pure_freedom: int


def _merge_replicates(x: np.ndarray, plots: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> _MergedRuns:
    """Merge the runs that have the same inputs and the same plot."""
    distinct, setting_of_run = np.unique(np.column_stack([x, plots]), axis=0, return_inverse=True)
    setting_of_run = setting_of_run.ravel()  # NumPy 2.0.0 gives a column.
    total_weights = np.bincount(setting_of_run, weights)
    # Summing differences from one label keeps a large offset from costing digits.
    means = np.bincount(setting_of_run, weights * (labels - labels[0])) / total_weights + labels[0]
    pure_error = weights @ np.square(labels - means[setting_of_run])
    pure_freedom = len(labels) - len(distinct)
    return _MergedRuns(distinct[:, :-1], distinct[:, -1].astype(int), total_weights, means, pure_error, pure_freedom)


class _SvdFit(NamedTuple):
    """A least-squares fit by the singular value decomposition Φ = USVᵀ of the feature matrix, cut to its rank.

    Each row of Φ, and of the settings' mean labels y, has been multiplied by the square root of its weight.

    Attributes:
        left: U, (settings, rank).
        singular_values: the diagonal of S, (rank,).
        right: V, (features, rank).
        coordinates: Uᵀy, (rank,). The features' coefficients are VS⁻¹ times these.
        residuals: y − UUᵀy, (settings,).
    """

    left: np.ndarray
    singular_values: np.ndarray
    right: np.ndarray
    coordinates: np.ndarray
    residuals: np.ndarray


def _least_squares(terms: Terms, settings: _MergedRuns) -> _SvdFit:
    """Fit the terms to the settings' mean labels, by weighted least squares."""
    row_scales = np.sqrt(settings.weights)
    left, values, right = np.linalg.svd(terms.matrix(settings.x) * row_scales[:, None], full_matrices=False)
    # The terms may hold their inputs' scales (`coding`) in float32, whose rounding must not add to the rank.
    tolerance = max(1e-9, 10 * np.finfo(terms.coding.dtype).eps)
    rank = int((values > tolerance * values[0]).sum())
    left, values, right = left[:, :rank], values[:rank], right[:rank].T
    scaled_means = settings.means * row_scales
    coordinates = left.T @ scaled_means
    return _SvdFit(left, values, right, coordinates, scaled_means - left @ coordinates)


def _effect_combinations(terms: Terms, fit: _SvdFit) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Return the effects' names, the (effects, rank) map from the fit's coordinates to them, and which are estimable.

    An effect is cᵀw, for the features' coefficients w. It is estimable if c lies in the span of V, so that |Vᵀc| = |c|.
    """
    names, matrices = _effects_of_terms(terms)
    term_starts = np.cumsum([matrix.shape[1] for matrix in matrices])[:-1]
    right_by_term = np.split(fit.right, term_starts)
    projections = np.concatenate([matrix @ right for matrix, right in zip(matrices, right_by_term, strict=True)])
    squared_norms = np.concatenate([np.square(matrix).sum(1) for matrix in matrices])
    is_estimable = np.square(projections).sum(1) > (1 - 1e-6) * squared_norms  # The margin is for rounding.
    return names, projections / fit.singular_values, is_estimable


def _effects_of_terms(terms: Terms) -> tuple[list[str], list[np.ndarray]]:
    """Return the effects' names, and for each term the matrix that turns its coefficients into its effects."""
    # The terms multiply each numeric input by a scale (`coding`), which an effect per unit must include. `owners` gives
    # the input column to which each entry of `coding` belongs.
    input_of_scale = np.asarray(terms.owners)
    scales = np.asarray(terms.coding, float)

    def effects_of_input(column: int) -> tuple[list[str], np.ndarray]:
        if column == CONSTANT:
            return [""], np.ones((1, 1))
        name, levels = terms.names[column], terms.levels[column]
        if levels:  # `contrasts` maps the input's coefficients to one effect for each level.
            return [f"{name} = {level}" for level in levels], contrasts(len(levels))
        return [name], np.full((1, 1), 1 if column in terms.mixture else scales[input_of_scale.searchsorted(column)])

    names, matrices = [], []
    # Every term is the product of two inputs, either of which may be the constant.
    for (first, second), term_name in zip(terms.pairs, terms.labels(), strict=True):
        first_names, first_matrix = effects_of_input(first)
        second_names, second_matrix = effects_of_input(second)
        if first == second:  # The constant and a square each have one effect.
            names.append(term_name)
        else:
            names += [" × ".join(filter(None, pair)) for pair in itertools.product(first_names, second_names)]
        matrices.append(np.kron(first_matrix, second_matrix))
    return names, matrices


def _test_lack_of_fit(
    misfit: float, residual_freedom: int, settings: _MergedRuns
) -> tuple[float, int, int, float] | None:
    """Return F, its two degrees of freedom and its p-value, or None if the runs allow no such test.

    `misfit` is the residual sum of squares less the pure error, and `residual_freedom` is for both together.
    """
    from scipy.special import fdtrc  # This is the upper tail of the F distribution. It is slow to import.

    pure_freedom = settings.pure_freedom
    misfit_freedom = residual_freedom - pure_freedom
    if pure_freedom > 0 and misfit_freedom > 0 and settings.pure_error > 0:
        ratio = float(misfit / misfit_freedom / (settings.pure_error / pure_freedom))
        return ratio, misfit_freedom, pure_freedom, float(fdtrc(misfit_freedom, pure_freedom, ratio))
    return None
