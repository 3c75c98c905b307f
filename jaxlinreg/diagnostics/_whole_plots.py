"""Estimate and test effects in a split-plot design, where the runs of a whole plot share a random shift.

A *run* is one row of data, and a *plot* (or *whole plot*) is a group of runs, such as one oven load, and not a picture.
The labels have the covariance σ²V, with V = I + ηZZᵀ where Z has an indicator column for each plot. So σ² is the
variance of a run's noise, and the *ratio* η is the variance of a plot's shift divided by σ². Restricted maximum
likelihood (REML) estimates both. The standard errors and degrees of freedom (*freedom*, in names) are those of Kenward
and Roger (Biometrics 53, 1997), which in a balanced design are those of the classical analysis of variance.

V has the eigenvalue 1 + ηs along a plot of size s, and 1 everywhere else, so no matrix of runs by runs is needed. A
plot's *size* is the total weight of its runs, which is their number if they have equal noise. A *contrast* is one of
the independent, unit-length combinations of the residuals, of which there is one for each degree of freedom.
"""

import numpy as np

from .._runtime.types import ArrayLike
from ..tables._cells import factorise

# The fit takes the eigenvalues of a matrix of plots by plots.
MAX_PLOTS = 4096
# An eigenvalue under this share of the largest possible one is taken for zero.
_ROUNDING = 1e-9
# The likelihood can have two peaks, so the search starts from the best of these values of log(η · mean plot size).
_LOG_RATIOS = np.arange(-14.0, 21.0, 0.25)


def plot_numbers(plots: ArrayLike, n: int) -> np.ndarray:
    """Check the n rows' whole plots, which are names or numbers, and number them from 0."""
    if np.shape(plots) != (n,):
        raise ValueError(f"Expected plots of shape ({n},), one for each row; got {np.shape(plots)}.")
    names, numbers = factorise(plots)
    if "" in names:  # `factorise` spells a missing value as "".
        raise ValueError(f"Row {int((numbers == names.index('')).argmax())} has no plot. Give it one, or remove it.")
    if len(names) > MAX_PLOTS:
        raise ValueError(f"There are {len(names):,} whole plots; the limit is {MAX_PLOTS:,}.")
    return numbers


class WholePlotFit:
    """The REML fit of the two variances, from an ordinary least-squares fit whose rows are scaled to equal noise.

    Args:
        basis: U, orthonormal columns that span the model's features, (rows, rank). It is an array, and not a `Basis`.
        residuals: the residuals of the ordinary fit, (rows,).
        row_scales: what each row was multiplied by, the square root of its weight, (rows,). They replace the ones in Z.
        plots: each row's plot, counted from 0, (rows,).
        squares: the residual sum of squares. A row may be the mean of several runs, and then this sum includes their
            scatter about that mean.
        freedom: the degrees of freedom of `squares`, 1 or more.

    Attributes:
        sizes: each plot's size s, the diagonal of ZᵀZ, (plots,).
        basis_sums: ZᵀU, (plots, rank).
        residual_sums: Zᵀ times the residuals, (plots,).
        gram_within: UᵀU, once each plot's mean is taken out of U, (rank, rank).
        eigenvalues: the positive eigenvalues λ of Zᵀ(I − UUᵀ)Z. Each has a contrast between plots, whose variance is
            σ²(1 + ηλ).
        squares_between: the square of each of those contrasts.
        squares_within: the sum of squares of the other contrasts, which lie within plots, and have λ = 0.
        freedom_within: the number of contrasts within plots.
        all_eigenvalues: the λ of every contrast, within plots and then between them, (freedom,).
        is_identified: whether the runs can tell the two variances apart.
        ratio: the estimate of η. It is 0 unless `is_identified`.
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

        # An eigenvector q of Zᵀ(I − UUᵀ)Z with λ > 0 gives the contrast qᵀZᵀr / √λ of the residuals r.
        eigenvalues, vectors = np.linalg.eigh(np.diag(self.sizes) - self.basis_sums @ self.basis_sums.T)
        is_between = eigenvalues > _ROUNDING * self.sizes.max()
        self.eigenvalues = eigenvalues[is_between]
        self.squares_between = np.square(self.residual_sums @ vectors[:, is_between]) / self.eigenvalues
        self.squares_within = max(squares - self.squares_between.sum(), 0)
        self.freedom_within = freedom - len(self.eigenvalues)

        self.all_eigenvalues = np.concatenate([np.zeros(self.freedom_within), self.eigenvalues])
        # If all the contrasts have one λ, they cannot tell the two variances apart.
        self.is_identified = np.ptp(self.all_eigenvalues) > _ROUNDING * self.sizes.max()
        self.ratio = self._likeliest_ratio() if self.is_identified and squares > 0 else 0.0

    def _noise_variance(self, ratio: float) -> float:
        """Return the σ² that maximises the restricted likelihood at this η."""
        return (self.squares_within + (self.squares_between / (1 + ratio * self.eigenvalues)).sum()) / self.freedom

    def _likeliest_ratio(self) -> float:
        """Return the η that maximises the restricted likelihood, with σ² profiled out."""
        from scipy.optimize import minimize_scalar  # This is slow to import.

        def ratio_at(log_ratio: float) -> float:
            return float(np.exp(log_ratio) / self.sizes.mean())

        def deviance(log_ratio: float) -> float:
            ratio = ratio_at(log_ratio)
            return self.freedom * np.log(self._noise_variance(ratio)) + np.log1p(ratio * self.eigenvalues).sum()

        best = int(np.argmin([deviance(log_ratio) for log_ratio in _LOG_RATIOS]))
        if best == 0:  # The least ratio on the grid stands for no variance between plots.
            return 0.0
        bounds = _LOG_RATIOS[best - 1], _LOG_RATIOS[min(best + 1, len(_LOG_RATIOS) - 1)]
        return ratio_at(minimize_scalar(deviance, bounds=bounds, method="bounded", options={"xatol": 1e-8}).x)

    def deviations(self) -> tuple[float, float]:
        """Return the standard deviations of the runs within a plot, and of the plots' shifts (NaN if unidentified)."""
        variance = self._noise_variance(self.ratio)
        plot_deviation = float((self.ratio * variance) ** 0.5) if self.is_identified else np.nan
        return float(variance**0.5), plot_deviation

    def _projected(self, power: int, n_plot_factors: int) -> np.ndarray:
        """Return Uᵀ V^−power (ZZᵀ)^n_plot_factors U, (rank, rank)."""
        plot_eigenvalues = self.sizes**n_plot_factors / (1 + self.ratio * self.sizes) ** power
        # Plot p has the unit eigenvector Zₚ / √s of both V and ZZᵀ. Orthogonal to those, V is I and ZZᵀ is 0.
        between = self.basis_sums.T @ (self.basis_sums * (plot_eigenvalues / self.sizes)[:, None])
        if n_plot_factors:
            return between
        return between + self.gram_within

    def effects(self, combinations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return what to add to each ordinary estimate, its standard error, and its degrees of freedom.

        The corrections give the estimates of generalised least squares. The standard errors and degrees of freedom are
        NaN where they depend on a variance that the runs cannot estimate.

        Args:
            combinations: each effect's c, (effects, rank). The effect is cᵀθ, where the labels' mean is Uθ.
        """
        # The generalised estimate of θ has the covariance C = (UᵀV⁻¹U)⁻¹. All variances are in units of σ².
        covariance = np.linalg.inv(self._projected(power=1, n_plot_factors=0))
        cross = combinations @ covariance  # Each row is cᵀC.
        variances = (cross * combinations).sum(1)  # v = cᵀCc
        shrinkage = self.ratio / (1 + self.ratio * self.sizes)  # V⁻¹ = I − Z diag(shrinkage) Zᵀ
        # The correction is cᵀC UᵀV⁻¹r, and the residuals r have Uᵀr = 0.
        corrections = -cross @ (self.basis_sums.T @ (shrinkage * self.residual_sums))

        # Variance component 0 is the runs', and component 1 the plots'. V's derivative by component i is (ZZᵀ)ⁱ.
        # With Pᵢ = UᵀV⁻²(ZZᵀ)ⁱU, each row of cross_p[i] is cᵀCPᵢ, and v's derivative by component i is cᵀCPᵢCc.
        components = (0, 1)
        cross_p = [cross @ self._projected(power=2, n_plot_factors=component) for component in components]
        variance_gradients = np.array([(cross_p[component] * cross).sum(1) for component in components])
        component_covariance = self._component_covariance()

        # Estimating η adds `inflation` to each effect's variance, and the plug-in formula is biased down by as much
        # again. So it is added twice. It is Σᵢⱼ Wᵢⱼ cᵀC(Qᵢⱼ − PᵢCPⱼ)Cc, where W is `component_covariance` and
        # Qᵢⱼ = UᵀV⁻³(ZZᵀ)ⁱ⁺ʲU.
        inflation = sum(
            component_covariance[i, j]
            * (
                cross @ self._projected(power=3, n_plot_factors=i + j) * cross - cross_p[i] @ covariance * cross_p[j]
            ).sum(1)
            for i in components
            for j in components
        )
        standard_errors = np.sqrt(self._noise_variance(self.ratio) * (variances + 2 * np.maximum(inflation, 0)))
        # For a single effect, Kenward and Roger's degrees of freedom are Satterthwaite's: 2v² over the variance of v.
        with np.errstate(divide="ignore", invalid="ignore"):
            variances_of_variances = (variance_gradients * (component_covariance @ variance_gradients)).sum(0)
            freedoms = 2 * np.square(variances) / variances_of_variances
        if not self.is_identified:
            # Only σ²(1 + ηλ) is known, which suffices only for an effect whose variance is a multiple of it. Such a
            # variance has derivatives by the two components in the ratio 1 : λ.
            by_runs, by_plots = variance_gradients
            common_eigenvalue = self.all_eigenvalues[0]
            mismatch = by_plots - common_eigenvalue * by_runs
            is_known = np.abs(mismatch) <= 1e-6 * self.sizes.max() * variances  # This allows for rounding.
            standard_errors, freedoms = np.where(is_known, [standard_errors, freedoms], np.nan)
        return corrections, standard_errors, freedoms

    def _component_covariance(self) -> np.ndarray:
        """Return the covariance of the two variances' estimates, (2, 2), as the inverse of their Fisher information."""
        # These are the derivatives of each contrast's log variance by the two components.
        slopes = np.array([np.ones(self.freedom), self.all_eigenvalues]) / (1 + self.ratio * self.all_eigenvalues)
        information = slopes @ slopes.T / 2
        return np.linalg.inv(information) if self.is_identified else np.linalg.pinv(information, rcond=_ROUNDING)
