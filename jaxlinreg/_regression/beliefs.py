"""Model and Posterior, and their common form inside kernels."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._linalg.algebra import dot, invert
from .._linalg.root import WIDE, DenseRoot, Root, ThinRoot, factor_of_rows
from .._linalg.solve import Featurize, Penalty
from .._runtime.devices import run
from .._runtime.frames import matched
from .._runtime.inputs import Data, as_array, as_parameter, is_traced, one_or_each, warn_if_cut, working_dtype
from .._runtime.pytree import assign, build, printed, pytree, replace, static
from .._runtime.status import Fault, Status
from .._runtime.target import is_staging
from .._runtime.types import ArrayLike, Table, shape_of
from ..basis._core import Basis, count_features, features, prepared
from ..basis._function import BasisLike, as_basis
from ..gaussian import Gaussian, _checked_cholesky
from ..tables._cells import columns_of, has_names, numbers_in
from ..tables._classes import Classes


@pytree
class Model:
    """y = φ(x)·w + noise, with w ~ N(0, 1/alpha) and noise ~ N(0, 1/beta).

    Args:
        basis: a `basis.Basis`, or a function of x.
        alpha: the prior precision, a scalar, one per feature, (m,), or one per part of a Concat. 0 is the flat prior.
        beta: the noise precision, a scalar.
        prior: a Gaussian N(m₀, S₀) over the m weights. The prior then has mean m₀ and precision √alpha S₀⁻¹ √alpha.
        prior_mean: m₀ alone, (m,), in place of `prior`.
    """

    basis: Basis
    alpha: Array
    beta: Array
    prior: Gaussian | None
    prior_mean: Array | None = None
    _classes: Classes | None = static(default=None)

    def __init__(
        self,
        basis: BasisLike,
        *,
        alpha: ArrayLike = 1.0,
        beta: ArrayLike = 1.0,
        prior: Gaussian | None = None,
        prior_mean: ArrayLike | None = None,
    ) -> None:
        if prior is not None and prior_mean is not None:
            raise ValueError("Expected at most one of prior and prior_mean; got both. A prior has its own mean.")
        if prior is not None and not isinstance(prior, Gaussian):
            raise TypeError(f"Expected a gaussian.Gaussian or None for prior; got {type(prior).__name__}.")
        assign(
            self,
            basis=as_basis(basis),
            alpha=as_parameter(alpha, "alpha", ndim=(0, 1), must_be="zero or positive"),
            beta=as_parameter(beta, "beta", ndim=(0,), must_be="positive"),
            prior=prior,
            prior_mean=None if prior_mean is None else as_parameter(prior_mean, "prior_mean", ndim=(1,)),
        )


class Observed(NamedTuple):
    """A few rows that stand in for a wide factor: precision = diag(alpha) + rowsᵀrows. After `used`, zeros."""

    alpha: Array
    rows: Array
    used: int


@pytree
class Posterior:
    """The Gaussian belief about a model's weights, as `condition` returns it.

    With many features and few labels it keeps the labelled rows in place of the factor, which is then made whenever
    it is read. Flattening reads it, so a posterior's leaves are always the same.

    Attributes:
        model: the Model that was conditioned.
        mean: (m,), or (m, t) for several outputs, which share one covariance.
        factor: the upper-triangular R with RᵀR = precision, (m, m).
        ok: False, with NaN in the arrays, after a fault under jit or vmap.
    """

    model: Model
    mean: Array
    factor: Array
    ok: Array
    # What rounding took from the mean. Without it, long runs of small updates would be lost.
    _remainder: Array = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        assign(self, _remainder=_zeros_like(self.mean))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array:
            if name != "factor" or observed_by(self) is None:
                raise AttributeError(f"'Posterior' object has no attribute {name!r}")
            return run(_factor, (packed(self),), (), work=len(self.mean) ** 3)

    def __repr__(self) -> str:
        shown = {"model": self.model, "mean": self.mean, "factor": vars(self).get("factor"), "ok": self.ok}
        if observed_by(self) is not None:
            shown["factor"] = jax.ShapeDtypeStruct((len(self.mean),) * 2, self.mean.dtype)
        return printed(self, shown)

    @property
    def precision(self) -> Array:
        """S⁻¹ = S₀⁻¹ + βΦᵀΦ, (m, m)."""
        return dot(self.factor.mT, self.factor)

    @property
    def covariance(self) -> Array:
        """S, (m, m). It is computed on each access."""
        root = jnp.vectorize(invert, signature="(m,m)->(m,m)")(self.factor)
        return dot(root, root.mT)


def _zeros_like(mean: Array) -> Array:
    """Anything but an array, such as an axis for vmap, stands for itself."""
    if isinstance(mean, jax.core.Tracer):
        return jnp.zeros_like(mean)
    return jax.device_put(np.zeros(mean.shape, mean.dtype)) if isinstance(mean, jax.Array | np.ndarray) else mean


@pytree
class Separate:
    """A belief for each of several outputs, as `fit` returns it. It works wherever a Posterior does.

    Attributes:
        outputs: a Posterior for each column of y, with its own noise.
        names: the columns' names, if they had any.
        lead: the output that Variance and DOptimal look at: the one with the most left to learn.
    """

    outputs: tuple[Model | Posterior, ...]
    names: tuple[str, ...] = static()
    lead: int = static()

    @property
    def model(self) -> "Separate":
        """The outputs' Models, before any label."""
        return replace(self, outputs=tuple(packed(part).model for part in self.outputs))

    @property
    def ok(self) -> Array:
        return jnp.stack([getattr(part, "ok", True) for part in self.outputs]).all()

    def in_order(self, y: Table) -> Table:
        """Labels with the outputs' names, in the outputs' order. Columns with no names are taken by position."""
        if not (self.names and has_names(y)):
            return y
        columns = columns_of(y, "y")
        if set(self.names).isdisjoint(columns) and all(map(str.isdecimal, columns)):
            return y
        if lacking := [name for name in self.names if name not in columns]:
            raise ValueError(f"y lacks the outputs {lacking}, which were fitted. It has {list(columns)[:20]}.")
        return np.column_stack([numbers_in(columns[name], name, "y") for name in self.names])

    def with_labels(self, x: Table, y: Table) -> Iterator[tuple[Model | Posterior, Array]]:
        """Each output's belief, and its labels. One row of labels, (t,), gives a scalar for each."""
        row: Any = y
        if hasattr(row, "iloc") and row.ndim == 1 and set(self.names) == set(map(str, row.index)):
            y = np.asarray(self.in_order(dict(row.items())))[0]
        labels = as_array(self.in_order(matched(y, "y", x)), "y")
        if labels.ndim not in (1, 2) or labels.shape[-1] != len(self.outputs):
            raise ValueError(
                f"Expected y of shape (n, {len(self.outputs)}), one column per output; got {labels.shape}."
            )
        return zip(self.outputs, labels.T, strict=True)


Belief = Model | Posterior | Separate


def one_output(belief: Belief, output: int | str | None, asker: str) -> Model | Posterior:
    """The belief about one output, which must be named if there are several."""
    state, names = packed(belief), getattr(belief, "names", ())
    count = len(belief.outputs) if isinstance(belief, Separate) else 1 if state.mean is None else state.mean[0].size
    position: Any = names.index(output) if output in names else 0 if count == 1 and output is None else output
    if position not in range(count):
        choices = f"0 to {count - 1}" + f", or one of {names}" * bool(names)
        raise ValueError(
            f"This belief has {count} outputs. Say which {asker} is about with output= ({choices}); got {output!r}."
        )
    if isinstance(belief, Separate):
        return belief.outputs[position]
    if isinstance(belief, Model) or belief.mean.ndim == 1:
        return belief
    return replace(belief, mean=belief.mean[:, position], _remainder=belief._remainder[:, position])


def as_modelled(belief: Model | Posterior, x: Table, y: Table) -> Table:
    """Labels as the belief models them. Classes become indicator columns, unless they already are."""
    classes = packed(belief).model._classes
    if classes is None or is_traced(y) or shape_of(y)[1:] == (len(classes.values),):
        return y
    return classes.indicators(matched(y, "y", x))


def observed_by(belief: Belief) -> Observed | None:
    return vars(belief).get("_observed")


def thin_posterior(model: Model, mean: Array, observed: Observed, ok: Array) -> Posterior:
    return build(Posterior, model=model, mean=mean, ok=ok, _remainder=_zeros_like(mean), _observed=observed)


@pytree
class Packed:
    """A belief on its way into a kernel. A posterior has a `mean`, and either a `factor` or α and `rows`.

    `diagonal` says that the precision is diag(α) + rowsᵀrows, with no flat direction that rows could repair.
    """

    model: Model
    mean: Array | None
    factor: Array | None
    rows: tuple[Array, Array] | None
    ok: Array | None
    diagonal: bool = static()

    @property
    def basis(self) -> Basis:
        return self.model.basis


def packed(belief: Belief | Packed) -> Packed:
    if isinstance(belief, Packed):
        return belief
    if isinstance(belief, Separate):
        return packed(belief.outputs[belief.lead])
    if isinstance(belief, Model):
        proper = belief.alpha.ndim == 0 if is_traced(belief.alpha) else bool((np.asarray(belief.alpha) > 0).all())
        return Packed(belief, None, None, None, None, proper and belief.prior is None)
    if not isinstance(belief, Posterior):
        raise TypeError(f"Expected a Model or a Posterior; got {type(belief).__name__}.")
    warn_if_cut(belief.mean)
    if (observed := observed_by(belief)) is not None:
        return Packed(belief.model, belief.mean, None, (observed.alpha, observed.rows), belief.ok, True)
    if belief.factor.ndim > 2:
        raise ValueError(
            f"This is a batch of posteriors, of shape {belief.factor.shape[:-2]}, as vmap returns them. Call this "
            "function under jax.vmap too, or take one with jax.tree.map(lambda leaf: leaf[i], posteriors)."
        )
    return Packed(belief.model, belief.mean, belief.factor, None, belief.ok, False)


def unpacked(state: Packed) -> Model | Posterior:
    if state.mean is None or state.ok is None:
        return state.model
    if state.rows is not None:
        return thin_posterior(state.model, state.mean, Observed(*state.rows, len(state.rows[1])), state.ok)
    return Posterior(state.model, state.mean, cast(Array, state.factor), state.ok)


def _factor(state: Packed) -> Array:
    return weights_of(state, len(cast(Array, state.mean)), dtype_of(state)).proper()[0]


def dtype_of(belief: Belief | Packed, *arrays: Array | jax.ShapeDtypeStruct) -> np.dtype:
    """Data and posteriors set the precision; hyperparameters follow them."""
    state = packed(belief)
    return working_dtype(state.factor, *(state.rows or ()), *arrays)


def work_of(state: Belief | Packed | Basis, x: Array, passes: float = 1, picks: int = 0) -> float:
    """A rough count of the operations in some passes over these rows, and in some picks from them."""
    mean = getattr(state, "mean", None)
    if is_staging():  # the count is of no use then
        return math.inf
    basis = state if isinstance(state, Basis) else packed(state).basis
    m = count_features(basis, x, working_dtype(x)) if mean is None else len(mean)
    return (len(x) + m) * m * (passes * (m + 20 * x.shape[1]) + 4 * picks)


def featurizer(basis: Basis, dtype: np.dtype) -> Featurize:
    ready = prepared(basis, dtype)
    return lambda x: features(ready, x, dtype)


def check_width(m: int, expected: int, n_inputs: int) -> None:
    if m != expected:
        given = "(n,) or (n, 1)" if n_inputs == 1 else f"(n, {n_inputs})"
        raise ValueError(
            f"Expected inputs that give {expected} features, one per weight; inputs of shape {given} give {m}. "
            "Pass the same columns as before, with shape (n, d), or (1, d) for one row."
        )


@pytree
class Weights:
    """A belief in one dtype. Its precision is rootᵀroot, or else diag(diagonal) plus rowsᵀrows if there are `rows`."""

    mean: Array
    diagonal: Array
    root: Array | None
    beta: Array
    status: Status
    rows: Array | None = None

    def proper(self) -> tuple[Array, Status]:
        """The factor of the precision, and a fault if it is flat in some direction."""
        factor = self.root
        if factor is None:
            factor = (
                jnp.diag(jnp.sqrt(self.diagonal)) if self.rows is None else factor_of_rows(self.diagonal, self.rows)
            )
        return factor, self.unless_flat(jnp.diagonal(factor))

    def unless_flat(self, diagonal: Array) -> Status:
        return self.status.flag((diagonal == 0).any(), Fault.FLAT_PRIOR, (diagonal == 0).argmax())

    def covariance_root(self) -> tuple[Root, Status]:
        if self.rows is not None:
            return ThinRoot.of(self.diagonal, self.rows), self.unless_flat(self.diagonal)
        factor, status = self.proper()
        return DenseRoot.of(factor), status

    def penalty(self, n_outputs: int) -> Penalty:
        """The prior divided by β, so that derivatives in α and β need no pass over the data."""
        mean = jnp.broadcast_to(self.mean.reshape(len(self.mean), -1), (len(self.mean), n_outputs))
        root = self.rows if self.root is None and self.rows is not None and len(self.rows) else self.root
        return Penalty(self.diagonal / self.beta, None if root is None else root / jnp.sqrt(self.beta), mean)


def weights_for(belief: Belief | Packed, x: Array | jax.ShapeDtypeStruct, dtype: np.dtype) -> Weights:
    """The belief about the weights that inputs like x need."""
    state = packed(belief)
    m = count_features(state.basis, x, dtype)
    if state.mean is not None:
        check_width(m, len(state.mean), x.shape[1])
    return weights_of(replace(state, model=per_feature(state.model, x, dtype)), m, dtype)


def per_feature(model: Model, x: Array | jax.ShapeDtypeStruct, dtype: np.dtype) -> Model:
    """The model with one α for each feature, if it has one for each part of its basis."""
    groups = model.basis.prior_groups()
    if model.alpha.shape != (len(groups),) or len(groups) == 1:
        return model
    sizes = [count_features(group, x, dtype) for group in groups]
    return replace(model, alpha=model.alpha[np.repeat(np.arange(len(sizes)), sizes)])


def weights_of(belief: Belief | Packed, m: int, dtype: np.dtype) -> Weights:
    state = packed(belief)
    model, zeros = state.model, jnp.zeros(m, dtype)
    alpha = model.alpha if state.mean is not None else one_or_each(model.alpha, m, "alpha", "feature", dtype)
    beta = model.beta.astype(dtype)
    valid = (jnp.isfinite(alpha) & (alpha >= 0)).all() & jnp.isfinite(beta) & (beta > 0)
    status = Status.clean(dtype).flag(~valid, Fault.SETTINGS)
    if state.mean is not None:
        mean, status = state.mean.astype(dtype), status.flag(~jnp.asarray(state.ok), Fault.FAILED_BELIEF)
        if state.rows is not None:
            return Weights(mean, state.rows[0].astype(dtype), None, beta, status, state.rows[1].astype(dtype))
        return Weights(mean, zeros, jnp.asarray(state.factor, dtype), beta, status)
    if model.prior is None:
        mean = zeros if model.prior_mean is None else one_or_each(model.prior_mean, m, "prior_mean", "feature", dtype)
        return Weights(
            mean, alpha, None, beta, status, jnp.zeros((0, m), dtype) if state.diagonal and m >= WIDE else None
        )
    if len(model.prior.mean) != m:
        raise ValueError(f"Expected a prior over {m} weights, one per feature; got {len(model.prior.mean)}.")
    # Factoring in reverse order gives S₀ = UUᵀ with U upper triangular, so U⁻¹ is the precision's factor.
    reversed_root, sound = _checked_cholesky(model.prior.covariance.astype(dtype)[::-1, ::-1])
    root = invert(reversed_root.T[::-1, ::-1]) * jnp.sqrt(alpha)
    return Weights(model.prior.mean.astype(dtype), zeros, root, beta, status.then(sound))


def prior_for(belief: Belief | Packed, data: Data) -> Weights:
    state = packed(belief)
    if state.mean is not None and state.mean.shape[1:] != data.y.shape[1:]:
        expected = (len(data.y), *state.mean.shape[1:])
        raise ValueError(f"Expected y of shape {expected}, with the posterior's outputs; got {data.y.shape}.")
    return weights_for(state, data.x, dtype_of(state, data.x, data.y))
