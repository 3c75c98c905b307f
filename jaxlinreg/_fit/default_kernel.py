"""This module builds the default model's kernel: a constant, a linear trend and a Matérn 5/2 kernel.

For standardised inputs and labels it is

    k(x, x′) = 1 + linear · φ(x)·φ(x′) + signal · Matérn(x, x′),

where φ holds the numeric columns, and an indicator for each level of a categorical column. Each of the d columns has
one *width* (length scale), which the trend and the Matérn kernel share. The Matérn kernel departs from that in two
ways: it ignores additive columns, and `width_factor` may narrow its widths after tuning.

Missing inputs (*gaps*) add a further term, and *earlier tasks* add two. Earlier tasks are related data sets, from
`suggest(earlier=...)`, and the kernel takes their predictions as extra inputs.

Tuning does not move the hyperparameters themselves, but *coordinates* whose prior is a standard normal. Most set a
hyperparameter to exp(mean + deviation · coordinate), with the mean and the deviation of a `Hyperprior`. Two do not:

- `input_warp`, from −1 to 1, says how far skewed columns are warped: not at all, or until their skew is gone.
- `unit_sharing` is 0 where the columns are standardised, and 1 where their spreads keep the ratios that they have in
  the caller's units. That suits an *embedding*, a vector of many columns in one unit.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._preprocessing.inputs import InputWarp, Preprocessing
from .._runtime.pytree import pytree, replace, static
from .._runtime.types import Numbers, as_leaf
from ..basis import Basis, Bent, Columns, Identity, Linear, Rescaled
from ..basis._matern import flagged_variance
from ..kernels import Composed, Features, Gaps, Kernel, Matern
from ..kernels._core import PreparedKernel
from .constants import FEW_COLUMNS, Hyperprior

# With this width, the Matérn kernel in effect ignores a column.
BLIND_WIDTH = 1e6
# These three are empirical: the least entry of `log_scales`, the least sum of `column_variances`, and the width of the
# Matérn kernel in the average of the earlier tasks' predictions.
_LEAST_LOG_SCALE = -12
_LEAST_TOTAL_VARIANCE = 1e-3
_EARLIER_WIDTH = 1.5

#: These fields of `Hyperprior` have a coordinate each.
LOG_NORMAL = ("width", "signal", "linear", "noise", "gaps", "earlier_linear", "earlier_signal")
#: These are the first coordinates. After them comes one for each *column factor*, which multiplies the shared width.
COORDINATES = (*LOG_NORMAL, "input_warp", "unit_sharing")


class Hyperparameters(NamedTuple):
    """The hyperparameters of one default kernel, for standardised labels.

    Attributes:
        width: each column's length scale, (d,).
        signal: the Matérn kernel's variance.
        linear: the linear trend's variance.
        noise: the noise variance, with its floor added.
        gap_variances: the variance that a row gains where each column is missing, (d,).
        input_warp: the warp of the skewed columns, if there are any.
        earlier_variances: the variances of the linear term and of the Matérn term in the earlier tasks' predictions, or
            None if there are no earlier tasks.
        prior_variance: about the kernel's variance at a typical row.
    """

    width: Array
    signal: Array
    linear: Array
    noise: Array
    gap_variances: Array
    input_warp: InputWarp | None
    earlier_variances: tuple[Array, Array] | None
    prior_variance: Array


@pytree
class DefaultKernelFamily:
    """The default kernel of some inputs, as a function of its p coordinates.

    A field is None where these inputs have no use for it, which keeps the compiled program small.

    Attributes:
        log_means: the prior mean of the logarithm that each coordinate sets, (p,).
        log_deviations: their prior deviations, (p,).
        trend: the basis φ of the linear trend.
        full_input_warp: the warp that would take the skew out of the columns.
        width_positions: which column factor each column has, (d,), if an embedding's columns share one.
        extra_widths: what is added to shared width × column factor. It is 0 except for categorical columns.
        column_variances: each standardised column's variance.
        log_scales: log(each column's spread / the largest spread), in the caller's units, if the columns may share a
            unit. It is 0 for a categorical column, and for one that the schema puts in an embedding.
        is_additive: True for the columns that only the trend sees.
        most_unit_sharing: the upper bound on `unit_sharing`, which is 0 for up to FEW_COLUMNS columns.
        noise_floor: the least noise variance, as a fraction of the prior variance.
        categorical: the positions of the categorical columns.
        gap_flags: a pair: the positions of the columns that flag gaps, and of the columns whose gaps they flag.
        n_tasks: the number of earlier tasks. In tuning, the d columns are followed by the average of their
            predictions, and then by each task's own.
    """

    log_means: Array
    log_deviations: Array
    trend: Linear
    full_input_warp: InputWarp | None
    width_positions: Array | None
    extra_widths: Array
    column_variances: Array
    log_scales: Array | None
    is_additive: Array | None
    most_unit_sharing: Array
    noise_floor: Array
    categorical: tuple[int, ...] = static()
    gap_flags: tuple[tuple[int, ...], ...] = static()
    n_tasks: int = static()

    @classmethod
    def of(
        cls,
        preprocessing: Preprocessing,
        prior: Hyperprior,
        additive: tuple[int, ...],
        noise_floor: float,
        n_tasks: int,
    ) -> "DefaultKernelFamily":
        """Return the family for these inputs. `additive` holds the positions of columns that only the trend sees.

        Those are positions in the caller's inputs. The d columns here are the ones that preprocessing has `kept`: those
        that vary, including any flags that it appended to mark gaps.
        """
        is_additive = np.isin(preprocessing.kept, additive)
        d = len(preprocessing.kept)
        # The more columns there are, the less the labels can say of each.
        n_widths = preprocessing.width_indices.max() + 1
        width_deviations = np.full(n_widths, prior.column_width_deviation * min(1, FEW_COLUMNS / n_widths) ** 0.5)
        # A few columns are taken as separate measurements, whose units must not matter. Many may be an embedding, whose
        # columns' relative scales are meaningful.
        may_share_unit = preprocessing.is_numeric & ~preprocessing.is_in_embedding
        most_unit_sharing = float(np.clip(np.log2(max(may_share_unit.sum(), 1) / FEW_COLUMNS), 0, 1))
        log_scales = np.zeros(d)
        if most_unit_sharing:
            logs = np.log(preprocessing.scale[may_share_unit])
            log_scales[may_share_unit] = (logs - logs.max()).clip(min=_LEAST_LOG_SCALE)
        means, deviations = np.array([getattr(prior, name) for name in LOG_NORMAL]).T
        # The zeros hold the places of the two coordinates that set no logarithm.
        return cls(
            log_means=as_leaf(np.concatenate([means, [0, 0], np.zeros(n_widths)])),
            log_deviations=as_leaf(np.concatenate([deviations, [0, 0], width_deviations])),
            trend=preprocessing.trend_basis(is_additive),
            full_input_warp=preprocessing.input_warp(),
            width_positions=as_leaf(preprocessing.width_indices, np.int32) if n_widths < d else None,
            extra_widths=as_leaf(prior.extra_category_width * ~preprocessing.is_numeric),
            column_variances=as_leaf(np.maximum(preprocessing.variances(), _LEAST_TOTAL_VARIANCE / d)),
            log_scales=as_leaf(log_scales) if most_unit_sharing else None,
            is_additive=as_leaf(is_additive) if is_additive.any() else None,
            most_unit_sharing=as_leaf(most_unit_sharing),
            noise_floor=as_leaf(noise_floor),
            categorical=tuple(preprocessing.codes.keys()),
            gap_flags=tuple(tuple(positions.tolist()) for positions in preprocessing.flag_positions()),
            n_tasks=n_tasks,
        )

    def coordinates(self, **named: float) -> np.ndarray:
        """Return a vector, (p,), with these coordinates, and with the others at their priors' means."""
        vector = np.zeros(len(self.log_means))
        vector[[COORDINATES.index(name) for name in named]] = list(named.values())
        return vector

    def bounds(self) -> np.ndarray:
        """Return the least and the greatest value of each coordinate, (p, 2)."""
        bounds = np.full((len(self.log_means), 2), [-np.inf, np.inf])
        bounds[COORDINATES.index("input_warp")] = -1, 1
        bounds[COORDINATES.index("unit_sharing")] = 0, self.most_unit_sharing
        return bounds

    def hyperparameters(self, coordinates: Numbers) -> Hyperparameters:
        """Return the hyperparameters at some coordinates. It computes in NumPy or JAX, as their array type is."""
        xp = coordinates.__array_namespace__()
        values = xp.exp(self.log_means + self.log_deviations * coordinates)
        shared_width, signal, linear, noise, gaps, earlier_linear, earlier_signal = values[: len(LOG_NORMAL)]
        warp_coordinate, unit_sharing = coordinates[len(LOG_NORMAL) : len(COORDINATES)]
        column_factors = values[len(COORDINATES) :]
        if self.width_positions is not None:
            column_factors = column_factors[self.width_positions]
        # Imagine each standardised column multiplied by its relative scale. There, a width is a multiple of the rows'
        # root-mean-square distance from their mean. Dividing by the relative scale converts it to standardised units.
        relative_scales = 1 if self.log_scales is None else xp.exp(unit_sharing * self.log_scales)
        rms_distance = xp.sqrt((self.column_variances * relative_scales * relative_scales).sum())
        width = rms_distance / relative_scales * (shared_width * column_factors + self.extra_widths)
        scaled_variances = self.column_variances / xp.square(width)
        prior_variance = 1 + signal + linear * scaled_variances.sum()
        if self.n_tasks:
            # The 2 allows roughly for both parts of the linear term: the average, and the separate tasks.
            prior_variance += 2 * earlier_linear + earlier_signal
        return Hyperparameters(
            width=width,
            signal=signal,
            linear=linear,
            noise=noise + self.noise_floor * prior_variance,
            # A gap hides about as much as the function varies with that column.
            gap_variances=gaps * (signal + linear) * scaled_variances,
            input_warp=self._input_warp_at(warp_coordinate),
            earlier_variances=(earlier_linear, earlier_signal) if self.n_tasks else None,
            prior_variance=prior_variance,
        )

    def _input_warp_at(self, coordinate: Numbers) -> InputWarp | None:
        """Return the inputs' warp, which goes from none to the full one as its coordinate goes from −1 to 1."""
        if self.full_input_warp is None:
            return None
        return self.full_input_warp._replace(bend=self.full_input_warp.bend * (1 + coordinate) / 2)

    def _main_kernel(
        self, hyperparameters: Hyperparameters, width_factor: float = 1.0, constant: float = 1.0
    ) -> tuple[Kernel, Basis]:
        """Return constant + trend + Matérn, and the basis that warps standardised inputs for that kernel.

        `width_factor` multiplies only the Matérn kernel's widths, and `constant` is the variance of the constant term.
        """
        width = width_factor * hyperparameters.width
        if self.is_additive is not None:
            width = width.__array_namespace__().where(self.is_additive, BLIND_WIDTH, width)
        trend = hyperparameters.linear * Features(replace(self.trend, width=hyperparameters.width))
        kernel = constant + trend + hyperparameters.signal * Matern(width, categorical=self.categorical)
        if hyperparameters.input_warp is None:
            return kernel, Identity()
        return kernel, Bent(Identity(), *hyperparameters.input_warp)

    def _earlier_kernel(self, linear: Array, signal: Array) -> Kernel:
        """Return a kernel of the earlier tasks' predictions: linear in them all, plus Matérn in their average.

        Its first input is the average, and one input for each task follows it.
        """
        # These are divisors. However many tasks there are, together they get half the weight variance of the average.
        scales = np.append(1, np.full(self.n_tasks, (2 * self.n_tasks) ** 0.5))
        weighted = Features(Rescaled(Identity(), shift=0.0, scale=scales))
        return linear * weighted + signal * Composed(Matern(_EARLIER_WIDTH), Columns(Identity(), [0]))

    def covariance(self, coordinates: Array, z: Array) -> tuple[Array, Array]:
        """Return the kernel's matrix at the standardised inputs z, (n, n), and what noise and gaps add to its diagonal.

        This is the form that tuning differentiates. z has the d columns, and then any features of earlier tasks.
        """
        hyperparameters = self.hyperparameters(coordinates)
        d = len(self.column_variances)
        kernel, warping = self._main_kernel(hyperparameters)
        kernel = Composed(kernel, Columns(warping, range(d)) if self.n_tasks else warping)
        if hyperparameters.earlier_variances is not None:
            task_means = Columns(Identity(), range(d, d + self.n_tasks + 1))
            kernel += Composed(self._earlier_kernel(*hyperparameters.earlier_variances), task_means)
        diagonal = jnp.full(len(z), hyperparameters.noise)
        flags, flagged = np.array(self.gap_flags, np.int32)
        if len(flags):
            diagonal += flagged_variance(z[:, flags], hyperparameters.gap_variances[flagged])
        prepared = PreparedKernel.of(kernel, z.dtype)
        rows = prepared.embed(z)
        return prepared.between(rows, rows), diagonal

    def kernel_of_encoded_inputs(
        self,
        hyperparameters: Hyperparameters,
        preprocessing: Preprocessing,
        width_factor: float,
        earlier_means: Basis | None,
        constant: float = 1.0,
    ) -> Kernel:
        """Return the kernel that a belief keeps, which fills and standardises its inputs itself.

        It takes *encoded* inputs: the caller's numbers, with an integer for each level of a categorical column.
        `earlier_means` gives the earlier tasks' predictions at such inputs. `width_factor` multiplies only the Matérn
        kernel's widths, and `constant` is the variance of the constant term.
        """
        kernel, warping = self._main_kernel(hyperparameters, width_factor, constant)
        kernel = Composed(kernel, preprocessing.before_basis(warping))
        if earlier_means is not None and hyperparameters.earlier_variances is not None:
            kernel += Composed(self._earlier_kernel(*hyperparameters.earlier_variances), earlier_means)
        if preprocessing.fill_values is None:  # Gaps are not allowed.
            return kernel
        # `kept` indexes the encoded columns and then their flags, but `Gaps` takes only the encoded columns.
        gap_variances = np.zeros(len(preprocessing.fill_values) + len(preprocessing.flagged))
        gap_variances[preprocessing.kept] = hyperparameters.gap_variances
        return kernel + Gaps(gap_variances[: len(preprocessing.fill_values)])


def n_fitted_widths(coordinates: np.ndarray) -> float:
    """Return the effective number of fitted widths: the squared norm of their coordinates, capped at their count."""
    width_coordinates = coordinates[len(COORDINATES) :]
    return min(float(width_coordinates @ width_coordinates), len(width_coordinates))
