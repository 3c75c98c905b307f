"""The default model: a constant, a line and a Matérn 5/2 kernel, with priors on their hyperparameters."""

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

# A kernel this wide does not see the column.
_BLIND = 1e6

#: The first coordinates of a `Family`. One for each column's own width follows them.
LOG_NORMAL = ("width", "signal", "linear", "noise", "gaps", "earlier", "earlier_curve")
COORDINATES = (*LOG_NORMAL, "input_bend", "sharing")


class Hyperparameters(NamedTuple):
    """Those of one kernel, for standardised labels. `hidden` is the variance that a gap in each column hides."""

    width: Array
    signal: Array
    linear: Array
    noise: Array
    hidden: Array
    bends: InputWarp | None
    earlier: tuple[Array, Array] | None
    prior_variance: Array


@pytree
class Family:
    """The default kernels of standardised inputs. Each is named by coordinates whose prior is a standard normal.

    A coordinate sets a hyperparameter to exp(mean + deviation · coordinate), but for two. `input_bend`, from −1 to 1,
    says how far skewed columns are bent. With a `sharing` of 0 the columns are standardised, and with 1 they share a
    unit. A field is None where these inputs have no use for it, which keeps the compiled program small.

    Attributes:
        log_means: the prior mean of each logarithm: those of `LOG_NORMAL`, and then the columns' own widths.
        log_deviations: their prior deviations.
        owner: each column's position among the own widths, where an embedding's columns share one.
        variances: each column's variance.
        log_scales: the logarithm of each column's unit.
        floor: the least noise, as a share of the prior's variance.
        flags: the positions of the flags of gaps, and of their columns.
        n_tasks: the number of earlier tasks. The features of their `TaskMeans` follow the inputs.
    """

    log_means: Array
    log_deviations: Array
    line: Linear
    bends: InputWarp | None
    owner: Array | None
    least_width: Array
    variances: Array
    log_scales: Array | None
    is_additive: Array | None
    most_sharing: Array
    floor: Array
    categorical: tuple[int, ...] = static()
    flags: tuple[tuple[int, ...], ...] = static()
    n_tasks: int = static()

    @classmethod
    def of(
        cls,
        survey: Preprocessing,
        prior: Hyperprior,
        additive: tuple[int, ...],
        floor: float,
        n_tasks: int,
    ) -> "Family":
        """Only the line sees an `additive` column."""
        is_additive = np.isin(survey.kept, additive)
        d = len(survey.kept)
        # The more columns there are, the less the labels can say of each.
        n_widths = survey.owners.max() + 1
        own_spread = np.full(n_widths, prior.own_spread * min(1, FEW_COLUMNS / n_widths) ** 0.5)
        # A few columns are measurements, whose units must not matter. Many may be an embedding, with one geometry.
        is_plain = survey.is_numeric & ~survey.is_embedded
        most_sharing = float(np.clip(np.log2(max(is_plain.sum(), 1) / FEW_COLUMNS), 0, 1))
        log_scales = np.zeros(d)
        if most_sharing:
            logs = np.log(survey.scale[is_plain])
            log_scales[is_plain] = (logs - logs.max()).clip(-12)
        means, deviations = np.array([getattr(prior, name) for name in LOG_NORMAL]).T
        return cls(
            log_means=as_leaf(np.concatenate([means, [0, 0], np.zeros(n_widths)])),
            log_deviations=as_leaf(np.concatenate([deviations, [0, 0], own_spread])),
            line=survey.line(is_additive),
            bends=survey.bends(),
            owner=as_leaf(survey.owners, np.int32) if n_widths < d else None,
            least_width=as_leaf(prior.least_width * ~survey.is_numeric),
            variances=as_leaf(np.maximum(survey.variances(), 1e-3 / d)),
            log_scales=as_leaf(log_scales) if most_sharing else None,
            is_additive=as_leaf(is_additive) if is_additive.any() else None,
            most_sharing=as_leaf(most_sharing),
            floor=as_leaf(floor),
            categorical=tuple(survey.codes),
            flags=tuple(tuple(positions.tolist()) for positions in survey.flags()),
            n_tasks=n_tasks,
        )

    def coordinates(self, **named: float) -> np.ndarray:
        """Returns these coordinates, with the others at their priors' means."""
        vector = np.zeros(len(self.log_means))
        vector[[COORDINATES.index(name) for name in named]] = list(named.values())
        return vector

    def bounds(self) -> np.ndarray:
        """Returns the least and the greatest value of each coordinate, (p, 2)."""
        bounds = np.full((len(self.log_means), 2), [-np.inf, np.inf])
        bounds[COORDINATES.index("input_bend")] = -1, 1
        bounds[COORDINATES.index("sharing")] = 0, self.most_sharing
        return bounds

    def hyperparameters(self, coordinates: Numbers) -> Hyperparameters:
        """Returns the hyperparameters at some coordinates, in the array library of those."""
        xp = coordinates.__array_namespace__()
        values = xp.exp(self.log_means + self.log_deviations * coordinates)
        shared_width, signal, linear, noise, gaps, earlier_line, earlier_curve = values[: len(LOG_NORMAL)]
        input_bend, sharing = coordinates[len(LOG_NORMAL) : len(COORDINATES)]
        own_widths = values[len(COORDINATES) :]
        if self.owner is not None:
            own_widths = own_widths[self.owner]
        stretch = 1 if self.log_scales is None else xp.exp(sharing * self.log_scales)
        radius = xp.sqrt((self.variances * stretch * stretch).sum())
        width = radius / stretch * (shared_width * own_widths + self.least_width)
        reach = self.variances / xp.square(width)
        prior_variance = 1 + signal + linear * reach.sum()
        if self.n_tasks:
            prior_variance += 2 * earlier_line + earlier_curve
        return Hyperparameters(
            width=width,
            signal=signal,
            linear=linear,
            noise=noise + self.floor * prior_variance,
            # A gap hides about as much as the function varies with that column.
            hidden=gaps * (signal + linear) * reach,
            bends=self.bends and self.bends._replace(bend=self.bends.bend * (1 + input_bend) / 2),
            earlier=(earlier_line, earlier_curve) if self.n_tasks else None,
            prior_variance=prior_variance,
        )

    def _kernel(self, values: Hyperparameters, narrowing: float = 1.0, level: float = 1.0) -> tuple[Kernel, Basis]:
        """Returns the kernel, and the basis that gives its inputs."""
        width = narrowing * values.width
        if self.is_additive is not None:
            width = width.__array_namespace__().where(self.is_additive, _BLIND, width)
        line = values.linear * Features(replace(self.line, width=values.width))
        kernel = level + line + values.signal * Matern(width, categorical=self.categorical)
        return kernel, Identity() if values.bends is None else Bent(Identity(), *values.bends)

    def _earlier_kernel(self, line: Array, curve: Array) -> Kernel:
        """Of the features of `TaskMeans`: a weight of either sign for each, and a curve in their average."""
        scales = np.append(1, np.full(self.n_tasks, (2 * self.n_tasks) ** 0.5))
        weighted = Features(Rescaled(Identity(), 0.0, scales))
        return line * weighted + curve * Composed(Matern(1.5), Columns(Identity(), [0]))

    def covariance(self, coordinates: Array, z: Array) -> tuple[Array, Array]:
        """Returns the kernel's matrix at standardised inputs, and the variance that each label shares with no other."""
        values = self.hyperparameters(coordinates)
        d = len(self.variances)
        kernel, basis = self._kernel(values)
        kernel = Composed(kernel, Columns(basis, range(d)) if self.n_tasks else basis)
        if values.earlier is not None:
            task_means = Columns(Identity(), range(d, d + self.n_tasks + 1))
            kernel += Composed(self._earlier_kernel(*values.earlier), task_means)
        unshared = jnp.full(len(z), values.noise)
        flags, flagged = np.array(self.flags, np.int32)
        if len(flags):
            unshared += flagged_variance(z[:, flags], values.hidden[flagged])
        prepared = PreparedKernel.of(kernel, z.dtype)
        rows = prepared.embed(z)
        return prepared.between(rows, rows), unshared

    def of_encoded_inputs(
        self,
        values: Hyperparameters,
        survey: Preprocessing,
        narrowing: float,
        earlier: Basis | None,
        level: float = 1.0,
    ) -> Kernel:
        """Returns the kernel that takes the inputs as they are encoded. `level` is its constant's variance."""
        kernel, basis = self._kernel(values, narrowing, level)
        kernel = Composed(kernel, survey.of_encoded_inputs(basis))
        if earlier is not None and values.earlier is not None:
            kernel += Composed(self._earlier_kernel(*values.earlier), earlier)
        if survey.fill is None:
            return kernel
        hidden = np.zeros(len(survey.fill) + len(survey.flagged))
        hidden[survey.kept] = values.hidden
        return kernel + Gaps(hidden[: len(survey.fill)])


def n_fitted_widths(coordinates: np.ndarray) -> float:
    """Returns about how many widths the labels have set: their squared distance from the prior, or one each."""
    own_widths = coordinates[len(COORDINATES) :]
    return min(float(own_widths @ own_widths), len(own_widths))
