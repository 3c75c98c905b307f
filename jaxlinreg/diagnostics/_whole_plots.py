"""Tests of effects in a split-plot design, where the runs of a whole plot share a random shift.

The labels have the covariance σ²V, with V = I + ηZZᵀ and a column of Z for each plot. REML estimates σ² and η. The
standard errors and degrees of freedom are those of Kenward and Roger (1997), which in a balanced design are those of
the classical analysis of variance.

V has the eigenvalue 1 + ηs along a plot of size s, and 1 everywhere else, so no matrix of runs by runs is needed.
"""

import numpy as np

from .._runtime.types import ArrayLike
from ..tables._cells import factorised

MAX_PLOTS = 4096
_ROUNDING = 1e-9
# The likelihood can have two peaks, so the search for η starts from the best of these logarithms.
_LOG_RATIOS = np.arange(-14.0, 21.0, 0.25)


def plot_numbers(plots: ArrayLike, n: int) -> np.ndarray:
    """Number each row's plot from 0."""
    if np.shape(plots) != (n,):
        raise ValueError(f"Expected plots of shape ({n},), one for each row; got {np.shape(plots)}.")
    names, numbers = factorised(plots)
    if "" in names:
        raise ValueError(f"Row {int((numbers == names.index('')).argmax())} has no plot. Give it one, or remove it.")
    if len(names) > MAX_PLOTS:
        raise ValueError(f"There are {len(names):,} whole plots; the limit is {MAX_PLOTS:,}.")
    return numbers


class WholePlotFit:
    """The REML fit of the two variances, from an ordinary least-squares fit whose rows are scaled to equal noise.

    Args:
        basis: orthonormal columns that span the model's features, (rows, rank).
        residuals: those of the ordinary fit, (rows,).
        row_scales: what each row was multiplied by, (rows,).
        plots: each row's plot, counted from 0, (rows,).
        squares: the residual sum of squares, with the pure error of any replicates that were merged.
        freedom: its degrees of freedom, 1 or more.
    """

    def __init__(
        self,
        basis: np.ndarray,
        residuals: np.ndarray,
        row_scales: np.ndarray,
        plots: np.ndarray,
        squares: float,
        freedom: int,
    ) -> None:
        self.freedom = freedom
        self.sizes = np.bincount(plots, np.square(row_scales))
        self.basis_sums = np.zeros((len(self.sizes), basis.shape[1]))
        np.add.at(self.basis_sums, plots, row_scales[:, None] * basis)
        self.residual_sums = np.bincount(plots, row_scales * residuals)
        # Subtracting the plots' means first keeps this exact for a term that is constant within plots.
        centred = basis - row_scales[:, None] * (self.basis_sums / self.sizes[:, None])[plots]
        self.gram_within = centred.T @ centred

        # The residuals split into independent contrasts. One between plots has the variance σ²(1 + ηλ), where λ is an
        # eigenvalue of Zᵀ(I − H)Z and H is the hat matrix. One within plots has the variance σ².
        eigenvalues, vectors = np.linalg.eigh(np.diag(self.sizes) - self.basis_sums @ self.basis_sums.T)
        is_between = eigenvalues > _ROUNDING * self.sizes.max()
        self.eigenvalues = eigenvalues[is_between]
        self.squares_between = np.square(self.residual_sums @ vectors[:, is_between]) / self.eigenvalues
        self.squares_within = max(squares - self.squares_between.sum(), 0)
        self.freedom_within = freedom - len(self.eigenvalues)

        self.loadings = np.concatenate([np.zeros(self.freedom_within), self.eigenvalues])
        # If all the contrasts have one λ, they cannot tell the two variances apart.
        self.is_identified = np.ptp(self.loadings) > _ROUNDING * self.sizes.max()
        self.ratio = self._likeliest_ratio() if self.is_identified and squares > 0 else 0.0

    def _variance(self, ratio: float) -> float:
        """Return the likeliest σ² at this η."""
        return (self.squares_within + (self.squares_between / (1 + ratio * self.eigenvalues)).sum()) / self.freedom

    def _likeliest_ratio(self) -> float:
        from scipy.optimize import minimize_scalar  # slow to import

        def ratio_at(log_ratio: float) -> float:
            return float(np.exp(log_ratio) / self.sizes.mean())

        def deviance(log_ratio: float) -> float:
            ratio = ratio_at(log_ratio)
            return self.freedom * np.log(self._variance(ratio)) + np.log1p(ratio * self.eigenvalues).sum()

        best = int(np.argmin([deviance(log_ratio) for log_ratio in _LOG_RATIOS]))
        if best == 0:
            return 0.0
        bounds = _LOG_RATIOS[best - 1], _LOG_RATIOS[min(best + 1, len(_LOG_RATIOS) - 1)]
        return ratio_at(minimize_scalar(deviance, bounds=bounds, method="bounded", options={"xatol": 1e-8}).x)

    def deviations(self) -> tuple[float, float]:
        """Return the standard deviations of the runs within a plot, and of the plots' shifts."""
        variance = self._variance(self.ratio)
        return float(variance**0.5), float((self.ratio * variance) ** 0.5) if self.is_identified else np.nan

    def _projected(self, power: int, n_plot_factors: int) -> np.ndarray:
        """Return Uᵀ V^−power (ZZᵀ)^n_plot_factors U, where U is the basis."""
        along_plots = self.sizes**n_plot_factors / (1 + self.ratio * self.sizes) ** power
        between = self.basis_sums.T @ (self.basis_sums * (along_plots / self.sizes)[:, None])
        if n_plot_factors:
            return between
        return between + self.gram_within

    def effects(self, combinations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what to add to each ordinary estimate, its standard error, and its degrees of freedom.

        Args:
            combinations: each effect's weights on the coordinates in the basis, (effects, rank).
        """
        covariance = np.linalg.inv(self._projected(1, 0))
        spread = combinations @ covariance
        shares = self.ratio / (1 + self.ratio * self.sizes)
        corrections = -spread @ (self.basis_sums.T @ (shares * self.residual_sums))

        # In units of σ²: each effect's variance, and its derivatives by the runs' variance and by the plots'.
        variances = (spread * combinations).sum(1)
        moved = [spread @ self._projected(2, component) for component in (0, 1)]
        gradients = np.array([(part * spread).sum(1) for part in moved])
        scores = np.array([np.ones(self.freedom), self.loadings]) / (1 + self.ratio * self.loadings)
        information = scores @ scores.T / 2
        uncertainty = np.linalg.inv(information) if self.is_identified else np.linalg.pinv(information, _ROUNDING)

        # That η is only estimated adds to each variance, and biases the plain formula down by as much again.
        inflation = sum(
            uncertainty[i, j] * (spread @ self._projected(3, i + j) * spread - moved[i] @ covariance * moved[j]).sum(1)
            for i in (0, 1)
            for j in (0, 1)
        )
        errors = np.sqrt(self._variance(self.ratio) * (variances + 2 * np.maximum(inflation, 0)))
        with np.errstate(divide="ignore", invalid="ignore"):
            freedoms = 2 * np.square(variances) / (gradients * (uncertainty @ gradients)).sum(0)
        if not self.is_identified:
            # Only σ²(1 + ηλ) is known, which serves an effect whose variance is a multiple of it.
            is_known = np.abs(gradients[1] - self.loadings[0] * gradients[0]) <= 1e-6 * self.sizes.max() * variances
            errors, freedoms = np.where(is_known, [errors, freedoms], np.nan)
        return corrections, errors, freedoms
