"""Features of the Matérn 5/2 kernel, whose prior variance is about 1 even far from the data.

Take c centres (inducing points), and a small number δ, the *nugget*. The Nyström features are k(x, centres) R⁻¹, with
RᵀR = k(centres, centres) + δI. R⁻¹ is the *whitening matrix*, which the code calls `root`. If the centres include the
labelled rows, these features give the Gaussian process's mean, up to the nugget (Williams and Seeger, 2001). Away from
the centres their squared norm falls short of 1, by the *residual variance*. A few random Fourier features are scaled at
each row so that their squared norm is that variance, which is nearly zero at a centre.

Inputs have n rows and d columns, and there are w frequencies. A *width* is a length scale. A categorical column holds
*codes*, which are numbers that each stand for one level.

Phases are measured in cycles, so that a sinusoid of the phase t is sin(2πt).
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_inputs, as_parameter, broadcast_to_length, working_dtype
from .._linalg.algebra import cholesky, dot, invert_factor
from .._runtime.pytree import assign, pytree, replace, static
from .._runtime.types import ArrayLike
from ._core import Basis, check_feature_count
from ._factored import Factored
from ._linear import same_code
from ._nystrom import default_nugget, matern, whitening_matrix
from ._radial import HasWidth, scaled_squared_distances

# Up to this many categorical columns, each is a separate term of the distance, and the compiler fuses their sum.
_FEW_CATEGORIES = 16
# The nugget leaves a residual variance even at the centres. This fraction of its mean over the centres is
# subtracted at every row. The value is empirical.
_SLACK_SHARE = 0.8


@pytree
class Matern(HasWidth):
    """Nyström features of the Matérn 5/2 kernel, and then random Fourier features for the variance they leave out.

    The kernel is k = (1 + √5 r + 5r²/3) exp(−√5 r). A numeric column adds (difference / width)² to r². A categorical
    column adds 2 / width² where the codes differ, so the cost does not depend on its number of levels.

    There are c + 2w features. The first c are k(x, centers) R⁻¹, where RᵀR = k(centers, centers) + δI. The last 2w are
    an approximate sine and cosine for each of w frequencies, scaled at each row so that ‖φ(x)‖² is about 1.

    Args:
        centers: the inducing points, (c, d), or (c,) for scalar inputs.
        width: the length scale: a scalar or one per input, (d,).
        frequencies: those of the random Fourier features, in cycles per width, (d, w). Use standard normal draws,
            divided by about π times the distance between neighbouring centres, in widths.
        categorical: the positions of the columns that hold codes.
        nugget: δ, often called jitter, which lets centres repeat. By default it is c + 8 times the machine epsilon of
            `centers`, the size of the rounding error in their kernel matrix. A smaller δ is raised to the default for
            the dtype in which the features are computed.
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
        centers = as_inputs(as_parameter(centers, "centers", ndim=(1, 2)), "centers")
        frequencies = as_parameter(frequencies, "frequencies", ndim=(2,))
        categorical = tuple(sorted({as_count(column, "a position in categorical") for column in categorical}))
        n_centers, d = centers.shape
        n_frequencies = frequencies.shape[1]
        if len(frequencies) != d or n_frequencies == 0:
            raise ValueError(f"Expected frequencies of shape ({d}, w) with w >= 1; got {frequencies.shape}.")
        if categorical and categorical[-1] >= d:
            raise ValueError(f"Expected positions below {d} in categorical; got {categorical[-1]}.")
        if nugget is not None and not 0 <= nugget < 1:
            raise ValueError(f"Expected a nugget from 0 to below 1; got {nugget}.")
        check_feature_count(
            as_count(n_centers, "the number of centers", minimum=1) + 2 * n_frequencies, "This Matern basis"
        )
        assign(
            self,
            centers=centers,
            width=as_parameter(width, "width", ndim=(0, 1), must_be="positive"),
            frequencies=frequencies,
            categorical=categorical,
            nugget=default_nugget(n_centers, working_dtype(centers)) if nugget is None else float(nugget),
        )

    def kernel(self, x: Array) -> Array:
        """Return k(x, centers), (n, c), for floating inputs (n, d)."""
        return _matern_columns(x, self.centers, self.width, self.categorical)

    def features(self, x: Array) -> Array:
        """Return the features, (n, c + 2w). Each call factors the centres' kernel matrix again."""
        # The class is named because a subclass's `prepare` may return a basis that calls this method again.
        return Matern.prepare(self, x.dtype).features(x)

    def prepare(self, dtype: np.dtype) -> Basis:
        """Return the same features as a `Factored`, a basis that holds R⁻¹ ready computed."""
        # A model that was made in float64 needs a larger nugget to be factored in float32.
        nugget = max(self.nugget, default_nugget(len(self.centers), dtype))
        return _as_factored(self, whitening_matrix(self.kernel(self.centers.astype(dtype)), nugget), nugget)

    @property
    def n_inputs(self) -> int:
        """Return the number of inputs, which the centres fix."""
        return self.centers.shape[1]


@pytree
class SparseMatern(Matern):
    """The features of `Matern` as a sparse Gaussian process, for labelled rows that need not be centres.

    The variance that the centres leave out at a labelled row x, 1 − ‖k(x, centers) R⁻¹‖², is added to that row's noise.
    This is the FITC approximation (Snelson and Ghahramani, 2006). Labels never update the weights of the random Fourier
    features, so no number of labels can explain that variance away, and intervals do not become too narrow. The nugget
    may be far smaller than `Matern`'s.

    Args:
        centers: the inducing points, as for `Matern`.
        width: the length scale, as for `Matern`.
        frequencies: those of the random Fourier features, as for `Matern`.
        categorical: the positions of the columns that hold codes.
        nugget: δ, as for `Matern`. A δ below √c times the machine epsilon is replaced by `Matern`'s default.
        flag_variances: one variance for each input, (d,), which is added to the residual variance of a row where
            that input is above zero. It is for inputs that flag a missing value.
    """

    flag_variances: Array | None

    # This tells `tune` to count the residual variance as noise at each labelled row.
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
        """Return the features, (n, c + 2w), with this class's nugget and flagged variances."""
        return SparseMatern.prepare(self, x.dtype).features(x)

    def prepare(self, dtype: np.dtype) -> Basis:
        """Return the same features as a `Factored` whose Fourier features' weights are never learnt."""
        n_centers = len(self.centers)
        least_nugget = n_centers**0.5 * jnp.finfo(dtype).eps
        nugget = self.nugget if self.nugget >= least_nugget else default_nugget(n_centers, dtype)
        factor = _accurate_cholesky(self.kernel(self.centers.astype(dtype)), nugget)
        extra = None if self.flag_variances is None else _FlaggedVariance(self.flag_variances)
        return replace(_as_factored(self, invert_factor(factor), nugget), learns_waves=False, extra=extra)


@pytree
class _FlaggedVariance(Basis):
    """A basis whose one feature is `flagged_variance`, which a `Factored` adds to the residual variance."""

    variances: Array

    def features(self, x: Array) -> Array:
        """Return each row's flagged variance, (n, 1)."""
        return flagged_variance(x, self.variances)[:, None]


def flagged_variance(x: Array, variances: Array) -> Array:
    """Return for each row, (n,), the sum of the `variances`, (d,), of its inputs that are above zero."""
    return jnp.where(
        x > 0, broadcast_to_length(variances, x.shape[1], "flag_variances", unit="input", dtype=x.dtype), 0
    ).sum(1)


def _accurate_cholesky(kernel_matrix: Array, nugget: float | Array) -> Array:
    """Return the upper-triangular R with RᵀR = kernel_matrix + δI, for a kernel with k(x, x) = 1.

    With long widths every entry is nearly 1, and LAPACK's running sums would lose the small terms that follow the
    first. So the first step of the factorisation is made here, and LAPACK gets the Schur complement that it leaves.
    """
    is_diagonal = jnp.eye(len(kernel_matrix), dtype=bool)
    matrix = jnp.where(is_diagonal, 1 + nugget, kernel_matrix)
    first_row = matrix[0] * lax.rsqrt(matrix[0, 0])
    is_after_first = jnp.arange(len(matrix)) > 0
    # The complement keeps the matrix's shape, with the identity's first row and column.
    is_in_complement = is_after_first & is_after_first[:, None]
    complement = jnp.where(is_in_complement, matrix - jnp.outer(first_row, first_row), is_diagonal)
    return cholesky(complement).at[0].set(first_row)


def _as_factored(basis: Matern, root: Array, nugget: float) -> Factored:
    """Return the basis as a `Factored`, given its whitening matrix `root` = R⁻¹ and the nugget that is in R.

    Its features are [kernel(x) · root, s(x) · waves(x)], with s(x)² = 1 − ‖kernel(x) · root‖² − slack. No `plain`
    features come before them.
    """
    return Factored(
        plain=None,
        kernel=_MaternColumns(basis),
        root=root,
        waves=_MaternFourierFeatures(basis),
        n_waves=2 * basis.frequencies.shape[1],
        slack=slack_of(root, nugget),
    )


def slack_of(root: Array, nugget: float) -> Array:
    """Return the `slack` of a `Factored`: the constant that is subtracted from each row's residual variance.

    Because of the nugget δ, even the c centres have a residual variance, whose mean is δ(1 − δ‖root‖²/c) in the
    Frobenius norm. The slack is `_SLACK_SHARE` times that mean.
    """
    return _SLACK_SHARE * nugget * (1 - nugget * jnp.square(root).sum() / len(root))


def mixed_squared_distances(x: Array, centers: Array, width: Array, categorical: tuple[int, ...]) -> Array:
    """Return the squared distance in widths from each row to each centre, (n, c), summed over the columns.

    A numeric column adds (difference / width)². A categorical column adds 2 / width² where the codes differ, which is
    what its one-hot encoding would add.
    """
    if not categorical:
        return scaled_squared_distances(x, centers, width, class_name="Matern")
    if x.shape[1] != centers.shape[1]:
        raise ValueError(f"This Matern takes {centers.shape[1]} inputs; got shape {x.shape}.")
    width = broadcast_to_length(width, x.shape[1], "width", unit="input", dtype=x.dtype)
    mismatch = 2 / jnp.square(width)
    if len(categorical) <= _FEW_CATEGORIES:
        terms = [jnp.where(same_code(x[:, j, None], centers[:, j]), 0, mismatch[j]) for j in categorical]
    else:
        columns = np.array(categorical)
        terms = [jnp.where(same_code(x[:, None, columns], centers[:, columns]), 0, mismatch[columns]).sum(2)]
    numeric = np.setdiff1d(np.arange(x.shape[1]), categorical)
    if len(numeric):
        terms.append(scaled_squared_distances(x[:, numeric], centers[:, numeric], width[numeric], class_name="Matern"))
    return functools.reduce(jnp.add, terms)


@functools.partial(jax.jit, static_argnums=3, inline=True)
def _matern_columns(x: Array, centers: Array, width: Array, categorical: tuple[int, ...]) -> Array:
    """Return k(x, centers), (n, c), for the Matérn 5/2 kernel."""
    return matern(mixed_squared_distances(x, centers, width, categorical), nu=2.5)


@pytree
class _MaternColumns(Basis):
    """The kernel columns k(x, centres) of a `Matern` basis, before they are whitened."""

    basis: Matern

    def features(self, x: Array) -> Array:
        """Return k(x, centres), (n, c)."""
        return self.basis.kernel(x)


@pytree
class _MaternFourierFeatures(Basis):
    """The random Fourier features of a `Matern` basis, with unit norm at each row."""

    basis: Matern

    def features(self, x: Array) -> Array:
        """Return the approximate sines and then cosines, (n, 2w)."""
        width = broadcast_to_length(self.basis.width, x.shape[1], "width", unit="input", dtype=x.dtype)
        frequencies = self.basis.frequencies.astype(x.dtype) / width[:, None]
        is_categorical = np.isin(np.arange(x.shape[1]), self.basis.categorical)
        phases = dot(jnp.where(is_categorical, 0, x), frequencies)
        if is_categorical.any():
            # Codes have no order, so each stands for a pseudo-random number, which differs between frequencies.
            coordinates = _hash_codes(x[:, is_categorical], frequencies.shape[1])
            phases += (coordinates * frequencies[is_categorical]).sum(1)
        return unit_fourier_features(phases)


def _hash_codes(codes: Array, count: int) -> Array:
    """Hash each of the codes, (n, columns), to `count` uniform numbers of mean 0 and variance 1: (n, columns, count).

    The hash takes the bits of a code as a float32, and mixes them in two rounds of a shift, an xor and a product.
    """
    # −0 must hash as 0 does. Adding zero would turn −0 into 0, but the compiler would remove the addition.
    canonical = jnp.where(codes == 0, 0, lax.stop_gradient(codes)).astype(jnp.float32)
    bits = lax.bitcast_convert_type(canonical, jnp.uint32)[..., None]
    random_words = np.random.RandomState(0).randint(2**32, size=(2, codes.shape[1], count), dtype=np.uint32)
    # Multiplying by an odd number is invertible modulo 2³², so distinct codes stay distinct.
    odd_words = random_words | np.uint32(1)
    hashed = (bits ^ (bits >> 16) ^ odd_words[1]) * odd_words[0]
    hashed = (hashed ^ (hashed >> 15)) * odd_words[1]
    # Float32 holds the top 24 bits exactly. A uniform number on [0, 1) has a variance of 1/12.
    uniform = (hashed >> 8).astype(codes.dtype) / 2**24
    return (uniform - 0.5) * 12**0.5


def unit_fourier_features(phases: Array) -> Array:
    """Return the approximate sines and then cosines of phases (n, w) in cycles, as (n, 2w) with rows of unit norm."""
    sines = _approximate_sine(phases)
    cosines = _approximate_sine(phases + 0.25)
    scale = lax.rsqrt((sines * sines + cosines * cosines) * phases.shape[1])
    return jnp.concatenate([scale * sines, scale * cosines], axis=1)


def _approximate_sine(phases: Array) -> Array:
    """Approximate sin(2π phases) by parabolas. On a CPU, true sines would cost as much as all the other features."""
    reduced = phases - jnp.round(phases)
    # Like the sine, this is zero at the phases 0 and ±½, and ±1 at ±¼.
    return 8 * reduced * (1 - 2 * jnp.abs(reduced))
