"""D-optimal split-plot designs, by exchange (Jones and Goos, 2007).

A *run* is one experiment, and a *whole plot*, or *plot*, is a group of runs, such as those of one oven load. They share
a *setting*, which is one value for each hard-to-change input, and a random shift whose variance is η times the noise's.
The other inputs are *easy* to change. A plot of s runs with features φᵢ adds Σφᵢφᵢᵀ − η/(1 + sη) (Σφᵢ)(Σφᵢ)ᵀ to the
information matrix.

A sweep gives each plot its best setting, and then each of its runs the best candidate with that setting. Iterated local
search repeats sweeps from many random starts, and *kicks* runs to random candidates to leave a local optimum. A design
is held as its runs' positions among the candidates, with every plot padded to the size of the largest. A setting's
*members* are the candidates that have it. Shapes use n for runs, d for inputs and m for features.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_parameter, default_float, host_array
from .._linalg.algebra import dot
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.pytree import pytree
from .._runtime.types import ArrayLike
from ..basis._function import BasisLike, as_basis
from ._arguments import as_seed, block_numbers, block_sizes
from ._exchange import least_gain
from ._local_search import hashed_uniforms, iterated_local_search, uniform_integers

# This caps the entries of the members' features or inputs, with every setting padded to the most members.
_MAX_ENTRIES = 2**25
# The search may take about this many multiplications before the numbers of starts and sweeps are cut.
_EFFORT = 3e10
# The limits on starts and sweeps are empirical.
_MAX_STARTS = 48
_MAX_SWEEPS = 60
# This makes the information of a poor start invertible. The whitened features have a mean square of 1.
_RIDGE = 1e-3


@pytree
class SplitPlotDesign:
    """A design of n runs in whole plots.

    Attributes:
        points: the candidates at `indices`, (n, d).
        indices: the runs' positions among the candidates, (n,).
        plots: each run's whole plot, counted from 0, (n,).
        value: the design's D-criterion, det(information / n)^(1/m) for m features, which allows for the plots' random
            shifts.
    """

    points: Array
    indices: Array
    plots: Array
    value: Array


def split_plot(
    basis: BasisLike,
    candidates: ArrayLike,
    n: int,
    *,
    hard: Sequence[int],
    plots: int | Sequence[int],
    ratio: float = 1.0,
    key: Array | None = None,
) -> SplitPlotDesign:
    """Choose n runs in whole plots, inside which the hard-to-change inputs stay the same. It does not run under jit.

    Args:
        basis: the model's features.
        candidates: inputs, (rows, d). One may be run more than once.
        n: the number of runs.
        hard: the positions of the inputs that are hard to change.
        plots: a number of whole plots of about equal size, or their sizes.
        ratio: the variance of a plot's random shift, divided by the noise variance.
        key: a JAX random key, for the starts. The same key, or none, gives the same design.

    >>> square = [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]]
    >>> sorted(jlr.design.split_plot(jlr.basis.Polynomial(1), square, 4, hard=[0], plots=2).indices.tolist())
    [0, 1, 2, 3]
    """
    x = host_array(candidates, "candidates").astype(float)
    if x.ndim != 2 or not len(hard) or not all(as_count(column, "a position in hard") < x.shape[1] for column in hard):
        raise ValueError(f"Expected candidates (rows, d) and positions below d in hard; got {x.shape} and {hard}.")
    # Runs are shared out among plots as they are among the blocks of other designs.
    sizes = block_sizes(plots, as_count(n, "n", 1))
    eta = as_parameter(ratio, "ratio", ndim=(0,), must_be="zero or positive")
    phi = np.asarray(as_basis(basis)(x), float)
    m = phi.shape[1]
    if not np.isfinite(phi).all() or np.linalg.matrix_rank(phi) < m:
        raise ValueError(f"These candidates cannot determine all {m} features. Add candidates, or drop features.")
    members = _members_of_settings(x[:, list(hard)])
    if members.size * max(m, x.shape[1]) > _MAX_ENTRIES:
        raise ValueError(f"{len(x):,} candidates with {m:,} features are too many for a split plot. Use fewer.")

    orthonormal, factor = np.linalg.qr(phi)
    whitened = (orthonormal * len(x) ** 0.5).astype(default_float())
    ranges = np.ptp(x, axis=0)
    easy = np.delete(x / np.where(ranges > 0, ranges, 1), list(hard), axis=1).astype(default_float())
    problem = _SplitPlotProblem(*jax.device_put((whitened, easy, members, eta)))
    indices, information = run_program(_find_split_plot, (problem, as_seed(key)), (), work=MODERATE_WORK, sizes=sizes)

    eigenvalues = np.linalg.eigvalsh(np.asarray(information, float))
    if eigenvalues[0] < _RIDGE:
        raise ValueError(f"{n} runs in {len(sizes)} whole plots cannot determine all {m} features. Add runs or plots.")
    # The last two terms undo the whitening, and make the value per run.
    log_value = np.log(eigenvalues).mean() + 2 * np.log(np.abs(factor.diagonal())).mean() - np.log(n * len(x))
    points = x[np.asarray(indices)].astype(default_float())
    return SplitPlotDesign(*jax.device_put((points, indices, block_numbers(sizes), np.exp(log_value))))


def _members_of_settings(hard_inputs: np.ndarray) -> np.ndarray:
    """Return the positions of the candidates with each setting, (settings, members).

    A setting with fewer members than the most repeats them, to fill its row.
    """
    _, settings, counts = np.unique(hard_inputs, axis=0, return_inverse=True, return_counts=True)
    if len(counts) * counts.max() > _MAX_ENTRIES:
        raise ValueError(f"{len(counts):,} hard settings are too many for a split plot. Use fewer candidates.")
    groups = np.split(np.argsort(settings.ravel(), kind="stable"), np.cumsum(counts)[:-1])
    return np.array([np.resize(group, counts.max()) for group in groups], np.int32)


@pytree
class _SplitPlotProblem:
    """The candidates of a split-plot design, as the search sees them.

    Attributes:
        phi: their features, whitened to be orthogonal over the candidates with a mean square of 1, (rows, m).
        easy: their easy inputs, each divided by its range.
        members: the positions of the candidates with each setting, (settings, members).
        eta: η, the variance of a plot's random shift divided by the noise variance.
    """

    phi: Array
    easy: Array
    members: Array
    eta: Array

    def plot_information(self, runs: Array, is_real: Array) -> Array:
        """Return each plot's information, (plots, m, m), from its runs' positions, (plots, size).

        `is_real` is False where a plot is padded.
        """
        phi = jnp.where(is_real[..., None], self.phi[runs], 0)
        sums = phi.sum(-2)
        shrinkage = self.eta / (1 + is_real.sum(-1) * self.eta)
        return jax.vmap(dot)(phi.swapaxes(1, 2), phi) - shrinkage[:, None, None] * sums[:, :, None] * sums[:, None]

    def with_ridge(self, information: Array) -> Array:
        """Return the information with enough added to its diagonal to make it invertible."""
        return information + _RIDGE * jnp.eye(self.phi.shape[1], dtype=information.dtype)

    def loss(self, information: Array) -> Array:
        """Return −log det of the information, with the ridge."""
        _, log_det = jnp.linalg.slogdet(self.with_ridge(information))
        return -log_det

    def under_each_setting(self, runs: Array) -> Array:
        """Return for each setting the candidates whose easy inputs are nearest to these runs', (settings, runs)."""
        distances = jnp.square(self.easy[self.members][:, None] - self.easy[runs][:, None]).sum(-1)
        return jnp.take_along_axis(self.members, distances.argmin(2).astype(jnp.int32), axis=1)

    def best_replacement(self, information: Array, runs: Array, is_kept: Array, old: Array, members: Array) -> Array:
        """Return the one of `members` that best replaces the run `old` in a plot. All are positions of candidates.

        `runs` are the plot's runs, and `is_kept` marks those that are neither `old` nor padding. `information` is the
        whole design's, with the old run.

        If the plot has k other runs, a run adds (1 + kη) / (1 + kη + η) times (φ − c)(φ − c)ᵀ to the information, with
        c = η Σφᵢ / (1 + kη). So the best run has the greatest leverage of φ − c in the design without the old run.
        """
        inflation = 1 + is_kept.sum() * self.eta
        offset = self.eta / inflation * jnp.where(is_kept[:, None], self.phi[runs], 0).sum(0)
        old_row = self.phi[old] - offset
        without_old = information - inflation / (inflation + self.eta) * jnp.outer(old_row, old_row)
        covariance = jnp.linalg.inv(self.with_ridge(without_old))
        rows = self.phi[members] - offset
        return members[(dot(rows, covariance) * rows).sum(1).argmax()]


def _find_split_plot(problem: _SplitPlotProblem, seed: Array, *, sizes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the best design's runs, (n,), and its whitened information. `split_plot` compiles this function."""
    is_real_on_host = np.arange(max(sizes)) < np.array(sizes)[:, None]
    is_real = jnp.asarray(is_real_on_host)

    def information(design: Array) -> Array:
        return problem.plot_information(design.reshape(is_real.shape), is_real).sum(0)

    n_starts, n_sweeps = _search_size(problem, *is_real.shape)
    designs, losses = iterated_local_search(
        seed,
        _random_starts(problem, seed, n_starts, *is_real.shape),
        functools.partial(_sweep, problem, is_real),
        lambda design: problem.loss(information(design)),
        n_sweeps=n_sweeps,
        tolerance=least_gain(like=problem.phi),  # a smaller gain may be rounding error
        uniforms_per_run=2,
    )
    best = designs[losses.argmin()]
    return best[np.flatnonzero(is_real_on_host)], information(best)


def _search_size(problem: _SplitPlotProblem, n_plots: int, plot_size: int) -> tuple[int, int]:
    """Return how many starts the effort allows, and how many sweeps for each."""
    n_settings, n_members = problem.members.shape
    m = problem.phi.shape[1]
    n_runs = n_plots * plot_size
    # This roughly counts the multiplications to try each run's members and each plot's settings, plus a fixed overhead.
    sweep_cost = n_runs * m * m * (n_members + n_runs + m) + n_plots * n_settings * m**3 + 1e6
    total_sweeps = _EFFORT / sweep_cost
    n_starts = int(np.clip(total_sweeps / _MAX_SWEEPS, 2, _MAX_STARTS))
    return n_starts, int(np.clip(total_sweeps / n_starts, 4, _MAX_SWEEPS))


def _random_starts(problem: _SplitPlotProblem, seed: Array, n_starts: int, n_plots: int, plot_size: int) -> Array:
    """Return designs, (starts, plots × size), in which each plot has a random setting and random runs with it."""
    n_settings, n_members = problem.members.shape
    uniforms = hashed_uniforms(seed, stream=0, shape=(n_starts, n_plots, plot_size + 1), dtype=problem.phi.dtype)
    settings = uniform_integers(uniforms[..., :1], n_settings)
    member_numbers = uniform_integers(uniforms[..., 1:], n_members)
    return problem.members[settings, member_numbers].reshape(n_starts, -1)


def _sweep(problem: _SplitPlotProblem, is_real: Array, uniforms: Array, design: Array, is_kicked: Array) -> Array:
    """Improve each plot in turn, first its setting and then each run. Return the new design, (plots × size,).

    A run that is kicked takes a random candidate. If it is the first of its plot, the plot takes a random setting too.
    `uniforms` has two random numbers for each run: one for that candidate, and one for that setting.
    """
    n_plots, plot_size = is_real.shape
    n_settings, n_members = problem.members.shape

    def improve_plot(runs_by_plot: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
        plot_number, plot_uniforms, kicks = step
        other_information = problem.plot_information(runs_by_plot, is_real).at[plot_number].set(0).sum(0)
        offers = problem.under_each_setting(runs_by_plot[plot_number])
        offered_information = problem.plot_information(offers, jnp.broadcast_to(is_real[plot_number], offers.shape))
        losses = problem.loss(other_information + offered_information)
        setting = jnp.where(kicks[0], uniform_integers(plot_uniforms[0, 1], n_settings), losses.argmin())
        members = problem.members[setting]

        def improve_run(position: Array, runs: Array) -> Array:
            information = other_information + problem.plot_information(runs[None], is_real[plot_number][None])[0]
            is_kept = is_real[plot_number].at[position].set(False)
            best = problem.best_replacement(information, runs, is_kept, runs[position], members)
            new = jnp.where(kicks[position], members[uniform_integers(plot_uniforms[position, 0], n_members)], best)
            return runs.at[position].set(jnp.where(is_real[plot_number, position], new, runs[position]))

        return runs_by_plot.at[plot_number].set(lax.fori_loop(0, plot_size, improve_run, offers[setting])), None

    steps = jnp.arange(n_plots), uniforms.reshape(n_plots, plot_size, 2), is_kicked.reshape(is_real.shape)
    runs_by_plot, _ = lax.scan(improve_plot, design.reshape(is_real.shape), steps)
    return runs_by_plot.ravel()
