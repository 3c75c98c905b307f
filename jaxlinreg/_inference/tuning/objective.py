"""What `tune` minimises: the *loss*, −(log marginal likelihood + any log priors − penalty) / number of observations.

The *penalty* comes from the `StartingPoint`, and keeps the noise above rounding error. An *observation* is one output's
label at one row, counted as many times as the row's sample weight.

The optimiser sees one flat vector, the *point*. Each trained number has an *offset* from its starting value, which is
center + scales · point. A positive parameter is its starting value times exp(offset), and any other is that value plus
its offset. A descent goes in *rounds*, each of which begins at the origin, with new scales that even out the loss's
curvatures (second derivatives).

α and β are the prior precision and the noise precision, a *width* is a length scale, and a *warp* is a monotone map of
the labels. Parameters are named by their *paths* in the model, such as "basis.bases.0.width".
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._arrays.inputs import LabelledRows, broadcast_to_length, default_float
from ..._linalg.algebra import epsilon
from ..._linalg.minimise import Stopping
from ..._linalg.solve import count_observations
from ..._runtime.devices import Axes, sum_over_devices
from ..._runtime.pytree import pytree, replace, static
from ..._runtime.status import Fault, Status
from ..._runtime.types import Numbers, as_leaf
from ..._runtime.usercode import call_traceable
from ...basis._core import Basis, features_of
from ..beliefs import view_of
from .parameters import Tunable
from .starting import StartingPoint

# A positive parameter stays within a factor of exp(_LOG_RANGE) of its start, which keeps a useless feature's α finite.
_LOG_RANGE = 25.0
# The curvature in a parameter is measured by moving each of its entries in the point by this much.
_PROBE_STEP = 1e-3


class TuneSettings(NamedTuple):
    """The arguments of `tune` whose values can change with no new compilation.

    Attributes:
        max_steps: the most steps, in all the rounds together.
        tolerance: a gain of less than this many nats in a step counts as small.
        width_spread: the prior's standard deviation of each log width's offset about their mean offset, or None.
        log_prior: the user's function of the model, and of any warp, or None.
    """

    max_steps: int
    tolerance: Array
    width_spread: Array | None
    log_prior: Callable[..., Array] | None


class Optimum(NamedTuple):
    """Values of the trained parameters, by path, with the log marginal likelihood and the start's `penalty` there."""

    values: dict[str, Array]
    log_evidence: Array
    penalty: Array


class Evaluation(NamedTuple):
    """The loss (`value`) and its gradient at a point, and the parameters there (`optimum`, optimal or not).

    `status` and `stopping` are used only at the start of a round. Every evaluation returns them, so that only one
    function needs compiling.
    """

    value: Array
    gradient: Array
    optimum: Optimum
    status: Status
    stopping: Stopping


@pytree
class Objective:
    """The loss as a function of a point. The methods that take data run in compiled code, on one device's rows.

    Attributes:
        start: the model at zero offsets, and the way to evaluate the marginal likelihood.
        warp: the warp of the labels at zero offsets, or None.
        settings: the user's priors, step limit and tolerance.
        center: the offsets at the origin, (p,) for p trained numbers.
        scales: how far each offset moves for a unit move of the point, (p,).
        trained: the paths of the trained parameters, in the order of the point's entries.
    """

    start: StartingPoint
    warp: Basis | None
    settings: TuneSettings
    center: Array
    scales: Array
    trained: tuple[str, ...] = static()

    @classmethod
    def of(
        cls, start: StartingPoint, warp: Basis | None, settings: TuneSettings, trained: tuple[str, ...]
    ) -> "Objective":
        """Return the objective whose origin is the start, with no scaling."""
        leaves = Tunable(start.model, warp).by_path()
        # Points have JAX's default floating-point type, which optax's state assumes.
        zeros = as_leaf(np.zeros(sum(np.size(leaves[path]) for path in trained)), default_float())
        return cls(start, warp, settings, center=zeros, scales=zeros + 1, trained=trained)

    @property
    def _initial(self) -> Tunable:
        """Return the model and the warp at zero offsets."""
        return Tunable(self.start.model, self.warp)

    @property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each trained parameter, by path."""
        leaves = self._initial.by_path()
        return {path: np.shape(leaves[path]) for path in self.trained}

    def origin(self) -> np.ndarray:
        """Return the point of zeros. It is NumPy's, so that SciPy's descent compiles nothing for it."""
        return np.zeros(self.scales.shape, self.scales.dtype)

    def probes(self) -> np.ndarray:
        """Return points at which to measure curvatures, as rows. Each moves all the entries of one parameter a little.

        A period's curvature can be a million times a width's, and L-BFGS would then converge very slowly. α, β and the
        widths have curvatures of about one, so they get no probe. Nor does a parameter that is trained alone.
        """
        if len(self.trained) == 1:
            return np.zeros((0, *self.scales.shape), self.scales.dtype)
        well_scaled = {"alpha", "beta"} | self._initial.declared_paths("widths")
        sizes = [math.prod(shape) for shape in self._shapes.values()]
        parameter_of_entry = np.repeat(np.arange(len(self.trained)), sizes)
        probed = np.flatnonzero([path not in well_scaled for path in self.trained])
        return (_PROBE_STEP * (parameter_of_entry == probed[:, None])).astype(self.scales.dtype)

    def preconditioned(self, gradient: Numbers, probed_gradients: Numbers) -> "Objective":
        """Return the objective with scales that leave no probed curvature above one.

        The gradients are those at the origin, (p,), and at the `probes`, (probes, p), in NumPy's arrays or in JAX's.
        A parameter's curvature is |mean change of the gradient in its entries| / _PROBE_STEP, and the scale of those
        entries is 1 / √max(curvature, 1).
        """
        xp = gradient.__array_namespace__()
        is_moved = self.probes() > 0
        changes = xp.where(is_moved, probed_gradients - gradient, 0).sum(1, keepdims=True)
        curvatures = abs(changes) / (_PROBE_STEP * is_moved.sum(1, keepdims=True).clip(1))
        curvatures = xp.where(is_moved & xp.isfinite(curvatures), curvatures, 0).max(0, initial=1)
        return replace(self, scales=(curvatures**-0.5).astype(self.scales.dtype))

    def centered_at(self, point: Numbers) -> "Objective":
        """Return the objective with its origin at this point, and with no scaling."""
        return replace(self, center=self.center + point * self.scales, scales=as_leaf(self.origin() + 1))

    def _offsets(self, point: Array) -> dict[str, Array]:
        """Return each trained parameter's offset at a point, by path."""
        shapes = self._shapes
        pieces = lax.split(self.center + point * self.scales, [math.prod(shape) for shape in shapes.values()])
        return {path: piece.reshape(shape) for (path, shape), piece in zip(shapes.items(), pieces, strict=True)}

    def _values(self, point: Array) -> dict[str, Array]:
        """Return each trained parameter's value at a point, by path."""
        leaves = self._initial.by_path()
        positive = {"alpha", "beta"} | self._initial.declared_paths("positive")
        values = {}
        for path, offset in self._offsets(point).items():
            initial = jnp.asarray(leaves[path])
            if path in positive:
                values[path] = initial * jnp.exp(jnp.clip(offset, -_LOG_RANGE, _LOG_RANGE)).astype(initial.dtype)
            else:
                values[path] = initial + offset.astype(initial.dtype)
        return values

    def _log_prior(self, point: Array, moved: Tunable, dtype: np.dtype) -> Array:
        """Return the sum of the user's `log_prior` and the log prior of `width_spread`. Each is 0 if not given.

        The second is −½ Σⱼ ((offsetⱼ − mean offset) / spreadⱼ)² for each vector of widths, which keeps the vector near
        its starting proportions. `moved` is the model and the warp at the point.
        """
        log_prior = jnp.zeros((), dtype)
        if self.settings.log_prior is not None:
            arguments = [part for part in moved if part is not None]
            value = call_traceable(self.settings.log_prior, *arguments)
            if jnp.size(value) != 1:
                raise ValueError(f"Expected log_prior to return a scalar; got shape {jnp.shape(value)}.")
            log_prior += jnp.asarray(value, dtype).reshape(())
        if self.settings.width_spread is not None:
            widths = moved.declared_paths("widths")
            for path, offset in self._offsets(point).items():
                if path in widths and offset.ndim:
                    spread = broadcast_to_length(
                        self.settings.width_spread, len(offset), name="width_spread", unit="input", dtype=dtype
                    )
                    log_prior -= jnp.square((offset - offset.mean()).astype(dtype) / spread).sum() / 2
        return log_prior

    def _n_observations(self, data: LabelledRows, axes: Axes) -> Array:
        """Return the sum of the sample weights times the number of outputs, in the type to compute in."""
        dtype = view_of(self.start.model).dtype(data.x, data.y)
        total_weight, _ = count_observations(data, dtype, axes)
        return total_weight * data.n_outputs

    def loss(self, point: Array, data: LabelledRows, axes: Axes) -> tuple[Array, tuple[Optimum, Status]]:
        """Return the loss at a point, with the parameters there and a status.

        After a fault, or where it would be infinite, the loss is NaN. So a descent never takes −∞ for an improvement.
        """
        # Every device has the same point, so `pmean` changes no value. Its derivative combines their gradients.
        point = lax.pmean(point, axes) if axes else point
        count = self._n_observations(data, axes)
        dtype = count.dtype
        values = self._values(point)
        moved = self._initial.with_values(values)
        modelled, log_jacobian = warp_labels(moved.warp, data, dtype, axes)
        modelled = _with_known_noise(modelled, moved.model.beta.astype(dtype))
        log_evidence, status = self.start.log_evidence(moved.model, modelled, axes)
        log_evidence += log_jacobian
        penalty = jnp.asarray(self.start.penalty(moved.model), dtype)
        log_posterior = log_evidence - penalty + self._log_prior(point, moved, dtype)
        loss = jnp.where(status.ok & jnp.isfinite(log_posterior), -log_posterior / count, jnp.nan)
        # A start may be badly conditioned where the optimum is not, so the condition number is left out.
        status = Status(status.fault, status.detail, condition=jnp.ones((), dtype))
        return loss.astype(point.dtype), (Optimum(values, log_evidence, penalty), status)

    def evaluate(self, point: Array, data: LabelledRows, *, axes: Axes) -> Evaluation:
        """Return the loss and its gradient at a point. This is all that SciPy's descent compiles."""
        (value, (optimum, status)), gradient = jax.value_and_grad(self.loss, has_aux=True)(point, data, axes)
        status = status.flag(~jnp.isfinite(jnp.append(gradient, value)).all(), Fault.BAD_START)
        return Evaluation(value, gradient, optimum, status, self._stopping(optimum, data, axes))

    def optimum_at(self, point: Array, loss: Array, data: LabelledRows, axes: Axes) -> Optimum:
        """Return the parameters at a point, and recover their log marginal likelihood from the loss there."""
        count = self._n_observations(data, axes)
        values = self._values(point)
        moved = self._initial.with_values(values)
        penalty = jnp.asarray(self.start.penalty(moved.model), count.dtype)
        log_evidence = penalty - self._log_prior(point, moved, count.dtype) - loss.astype(count.dtype) * count
        return Optimum(values, log_evidence, penalty)

    def _stopping(self, optimum: Optimum, data: LabelledRows, axes: Axes) -> Stopping:
        """Return the stopping rule. Thresholds in nats are divided by the number of observations, as the loss is.

        A descent stops at `max_steps`, at a negligible gradient, or after several steps that each improve the loss by
        less than the tolerance, a millionth of a nat, or the loss's rounding error at the parameters in `optimum`.
        The constants are empirical.
        """
        rounding = self.start.rounding(self._initial.with_values(optimum.values).model)
        count = self._n_observations(data, axes)
        return Stopping(
            max_steps=self.settings.max_steps,
            gradient_tolerance=jnp.maximum(1e-5 / count, 100 * epsilon(count)),
            small_change=self.settings.tolerance / count,
            # With a slope g and a curvature of one nat, as a vague prior gives, g² / 2 = tolerance is left to gain.
            small_gradient=jnp.sqrt(2 * self.settings.tolerance) / count,
            absolute_error=jnp.maximum(jnp.maximum(1e-6 / count, rounding), 8 * epsilon(count)),
            relative_error=8 * epsilon(count),
        )


def warp_labels(warp: Basis | None, data: LabelledRows, dtype: np.dtype, axes: Axes) -> tuple[LabelledRows, Array]:
    """Return the rows with their labels warped, and the logarithm of the warp's Jacobian.

    The log marginal likelihood of the labels is that of the warped labels plus this logarithm (Snelson, Rasmussen and
    Ghahramani, 2004). Any known noise is scaled by the warp's slope. With no warp, the rows come back as they are,
    with 0.
    """
    if warp is None:
        return data, jnp.zeros((), dtype)
    weight = jnp.ones(len(data.y), dtype) if data.weight is None else data.weight.astype(dtype)
    y = data.y.astype(dtype).reshape(len(weight), -1)
    # A row of weight 0 may hold anything, so it takes the labels of the first row that counts.
    y = jnp.where(weight[:, None] == 0, y[(weight != 0).argmax()], y)
    # The warp is a basis with one input and one feature, which is the warped label.
    values, slopes = jax.jvp(
        lambda y: features_of(warp, y.reshape(-1, 1), dtype).reshape(y.shape), (y,), (jnp.ones_like(y),)
    )
    noise = None if data.noise is None else data.noise.astype(dtype) * slopes.mean(1)
    log_jacobian = sum_over_devices((weight[:, None] * jnp.log(slopes)).sum(), axes)
    return replace(data, y=data.like_y(values), noise=noise), log_jacobian


def _with_known_noise(data: LabelledRows, beta: Array) -> LabelledRows:
    """Return the rows with any known `noise` (a standard deviation) folded into their `noise_scale`.

    A row's noise variance is noise_scale / β, so β · noise² is added to its scale. A negative noise gives NaN.
    """
    if data.noise is None:
        return data
    known = jnp.where(data.noise >= 0, beta * jnp.square(data.noise.astype(beta.dtype)), jnp.nan)
    return replace(
        data, noise_scale=known + (1 if data.noise_scale is None else data.noise_scale.astype(beta.dtype)), noise=None
    )
