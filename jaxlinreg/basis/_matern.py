"""Features of the Matérn 5/2 kernel whose prior variance is 1 everywhere.

Nyström's features, k(x, centres) R⁻¹ with RᵀR = k(centres, centres) + δI, give the kernel's mean wherever the centres
include the labelled rows (Williams and Seeger, 2001). Away from the centres they leave variance out. A few waves carry
it: they are scaled, row by row, to the length that is missing, so they vanish at the centres.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_inputs, as_parameter, one_or_each, working_dtype
from .._linalg.algebra import cholesky, dot, invert_factor
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count
from ._factored import Factored
from ._linear import same_code
from ._nystrom import inverse_root, matern, rounding_of
from ._radial import HasWidth, scaled_distances

# Up to this many categories, each is a term of one fused sum.
_FEW_CATEGORIES = 16


@pytree
class Matern(HasWidth):
    """Nyström's features of the Matérn 5/2 kernel, and then waves that carry the variance which those leave out.

    A number adds (difference / width)² to the squared distance. A category adds 2 / width² where the codes differ,
    so categories interact, at a cost that does not depend on their levels. There are c + 2w features.

    Args:
        centers: (c, d), or (c,) for scalar inputs.
        width: a scalar or one per input, (d,).
        frequencies: of w waves, in turns per width, (d, w). Normal draws over about π times the centres' spacing.
        categorical: the positions of the columns that hold codes.
        nugget: δ, which is added to the diagonal of the centres' kernel matrix, so that centres may repeat. By
            default it is c + 8 times the machine epsilon of `centers`, the size of that matrix's own rounding.
    """

    centers: Array
    width: Array
    frequencies: Array
    categorical: tuple[int, ...] = static()
    nugget: float = static()

    def __init__(
        self,
        centers: ArrayLike,
        width: ArrayLike,
        frequencies: ArrayLike,
        *,
        categorical: Iterable[int] = (),
        nugget: float | None = None,
    ) -> None:
        rows = as_inputs(as_parameter(centers, "centers", ndim=(1, 2)), "centers")
        waves = as_parameter(frequencies, "frequencies", ndim=(2,))
        codes = tuple(sorted({as_count(column, "a position in categorical") for column in categorical}))
        d = rows.shape[1]
        if len(waves) != d or waves.shape[1] == 0:
            raise ValueError(f"Expected frequencies of shape ({d}, w) with w >= 1; got {waves.shape}.")
        if codes and codes[-1] >= d:
            raise ValueError(f"Expected positions below {d} in categorical; got {codes[-1]}.")
        if nugget is not None and not 0 <= nugget < 1:
            raise ValueError(f"Expected a nugget from 0 to below 1; got {nugget}.")
        check_feature_count(as_count(len(rows), "the number of centers", 1) + 2 * waves.shape[1], "This Matern basis")
        assign(
            self,
            centers=rows,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            frequencies=waves,
            categorical=codes,
            nugget=rounding_of(len(rows), working_dtype(rows)) if nugget is None else float(nugget),
        )

    def kernel(self, x: Array) -> Array:
        """k(x, centers), (n, c), for floating inputs (n, d)."""
        return _kernel(x, self.centers, self.width, self.categorical)

    def features(self, x: Array) -> Array:
        return Matern.prepare(self, x.dtype).features(x)

    def prepare(self, dtype: np.dtype) -> Basis:
        # A model that was made in float64 needs a larger nugget to be factored in float32.
        nugget = max(self.nugget, rounding_of(len(self.centers), dtype))
        return _factored(self, inverse_root(self.kernel(self.centers.astype(dtype)), nugget), nugget)

    @property
    def n_inputs(self) -> int:
        return self.centers.shape[1]


@pytree
class SparseMatern(Matern):
    """`Matern`, for labelled rows that need not be centres.

    What the centres leave out at a labelled row counts as that row's own noise (Snelson and Ghahramani, 2006), so no
    number of labels can use up the waves, and intervals stay honest. The nugget may be far smaller than `Matern`'s.

    Args:
        centers: as for `Matern`.
        width: as for `Matern`.
        frequencies: as for `Matern`.
        categorical: as for `Matern`.
        nugget: δ. One that is below √c times the machine epsilon is replaced by `Matern`'s default.
        flag_variances: for each input, (d,), more variance that is a row's own where that input is above zero. It is
            for inputs that flag a missing value.
    """

    flag_variances: Array | None

    _leaves_variance_out = True

    def __init__(
        self,
        centers: ArrayLike,
        width: ArrayLike,
        frequencies: ArrayLike,
        *,
        categorical: Iterable[int] = (),
        nugget: float | None = None,
        flag_variances: ArrayLike | None = None,
    ) -> None:
        Matern.__init__(self, centers, width, frequencies, categorical=categorical, nugget=nugget)
        if flag_variances is not None:
            flag_variances = as_parameter(flag_variances, "flag_variances", ndim=(1,), must_be="zero or positive")
        assign(self, flag_variances=flag_variances)

    def features(self, x: Array) -> Array:
        return SparseMatern.prepare(self, x.dtype).features(x)

    def prepare(self, dtype: np.dtype) -> Basis:
        count = len(self.centers)
        nugget = self.nugget if self.nugget >= count**0.5 * jnp.finfo(dtype).eps else rounding_of(count, dtype)
        factor = kernel_factor(self.kernel(self.centers.astype(dtype)), nugget)
        extra = None if self.flag_variances is None else _FlaggedVariance(self.flag_variances)
        return replace(_factored(self, invert_factor(factor), nugget), learns_waves=False, extra=extra)


@pytree
class _FlaggedVariance(Basis):
    variances: Array

    def features(self, x: Array) -> Array:
        return flagged_variance(x, self.variances)[:, None]


def flagged_variance(x: Array, variances: Array) -> Array:
    """For each row, the sum of the variances of its inputs that are above zero."""
    return jnp.where(x > 0, one_or_each(variances, x.shape[1], "flag_variances", "input", x.dtype), 0).sum(1)


def kernel_factor(matrix: Array, nugget: float | Array) -> Array:
    """The factor of a kernel matrix plus δI.

    With long widths every entry is nearly 1, and LAPACK's running sums would lose the small terms that follow the
    first. So the first step is taken apart.
    """
    is_diagonal = jnp.eye(len(matrix), dtype=bool)
    shifted = jnp.where(is_diagonal, 1 + nugget, matrix)
    first = shifted[0] * lax.rsqrt(shifted[0, 0])
    is_later = jnp.arange(len(matrix)) > 0
    rest = jnp.where(is_later & is_later[:, None], shifted - jnp.outer(first, first), is_diagonal)
    return cholesky(rest).at[0].set(first)


def _factored(basis: Matern, root: Array, nugget: float) -> Factored:
    n_waves = 2 * basis.frequencies.shape[1]
    return Factored(None, _KernelColumns(basis), root, _Waves(basis), n_waves, slack_of(root, nugget))


def slack_of(root: Array, nugget: float) -> Array:
    """The nugget leaves this much variance out at an average centre. Most is rounding, which no wave need carry."""
    return 0.8 * nugget * (1 - nugget * jnp.square(root).sum() / len(root))


def squared_distances(x: Array, centers: Array, width: Array, categorical: tuple[int, ...]) -> Array:
    """From each row to each centre, in widths, (n, c)."""
    if not categorical:
        return scaled_distances(x, centers, width, "Matern")
    if x.shape[1] != centers.shape[1]:
        raise ValueError(f"This Matern takes {centers.shape[1]} inputs; got shape {x.shape}.")
    width = one_or_each(width, x.shape[1], "width", "input", x.dtype)
    steps = 2 / jnp.square(width)
    if len(categorical) <= _FEW_CATEGORIES:
        terms = [jnp.where(same_code(x[:, j, None], centers[:, j]), 0, steps[j]) for j in categorical]
    else:
        columns = np.array(categorical)
        terms = [jnp.where(same_code(x[:, None, columns], centers[:, columns]), 0, steps[columns]).sum(2)]
    if len(numeric := np.setdiff1d(np.arange(x.shape[1]), categorical)):
        terms.append(scaled_distances(x[:, numeric], centers[:, numeric], width[numeric], "Matern"))
    return functools.reduce(jnp.add, terms)


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _kernel(x: Array, centers: Array, width: Array, categorical: tuple[int, ...]) -> Array:
    return matern(squared_distances(x, centers, width, categorical), 2.5)


@pytree
class _KernelColumns(Basis):
    of: Matern

    def features(self, x: Array) -> Array:
        return self.of.kernel(x)


@pytree
class _Waves(Basis):
    """Two waves a quarter of a turn apart for each frequency, with unit length in all."""

    of: Matern

    def features(self, x: Array) -> Array:
        width = one_or_each(self.of.width, x.shape[1], "width", "input", x.dtype)
        rates = self.of.frequencies.astype(x.dtype) / width[:, None]
        is_code = np.isin(np.arange(x.shape[1]), self.of.categorical)
        turns = dot(jnp.where(is_code, 0, x), rates)
        if is_code.any():
            turns += (_scattered(x[:, is_code], rates.shape[1]) * rates[is_code]).sum(1)
        return unit_waves(turns)


def _scattered(codes: Array, count: int) -> Array:
    """For each code, `count` numbers of unit variance that depend on it as if by chance: (n, columns, count)."""
    # Adding zero would not survive the compiler, and −0 must hash as 0 does.
    plain = jnp.where(codes == 0, 0, lax.stop_gradient(codes)).astype(jnp.float32)
    bits = lax.bitcast_convert_type(plain, jnp.uint32)[..., None]
    odd = np.random.RandomState(0).randint(2**32, size=(2, codes.shape[1], count), dtype=np.uint32) | np.uint32(1)
    mixed = (bits ^ (bits >> 16) ^ odd[1]) * odd[0]
    mixed = (mixed ^ (mixed >> 15)) * odd[1]
    return ((mixed >> 8).astype(codes.dtype) / 2**24 - 0.5) * 12**0.5


def unit_waves(turns: Array) -> Array:
    first = _wave(turns)
    second = _wave(turns + 0.25)
    scale = lax.rsqrt((first * first + second * second) * turns.shape[1])
    return jnp.concatenate([scale * first, scale * second], axis=1)


def _wave(turns: Array) -> Array:
    """Parabolas in the shape of a sine, which on a CPU would cost as much as all the other features."""
    phase = turns - jnp.round(turns)
    return 8 * phase * (1 - 2 * jnp.abs(phase))
