"""D-optimal split-plot designs, by exchange (Jones and Goos, 2007).

The runs of a whole plot share their hard-to-change settings, and a random shift whose variance is η times the noise's.
A plot of s runs with features φᵢ then adds Σφᵢφᵢᵀ − η/(1 + sη) (Σφᵢ)(Σφᵢ)ᵀ to the information. A sweep gives each plot
its best hard setting, and then each run its best candidate with that setting.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.inputs import as_count, as_parameter, default_float, host_array
from .._linalg.algebra import dot, epsilon
from .._runtime.devices import MODERATE_WORK, run_program
from .._runtime.pytree import pytree
from .._runtime.types import ArrayLike
from ..basis._function import BasisLike, as_basis
from ._exchange import search, uniforms
from ._problem import as_seed, block_numbers, block_sizes

MAX_ENTRIES = 2**25
_EFFORT = 3e10
# Makes the information of a poor start invertible. The features have unit variance.
_RIDGE = 1e-3


@pytree
class SplitPlotDesign:
    """`points` are the candidates at `indices`, and `plots` their whole plots. `value` is D, with the plots' shifts."""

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
        ratio: the variance between plots over that between runs.
        key: a JAX random key, for the starts. The same key, or none, gives the same design.

    >>> square = [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]]
    >>> sorted(jlr.design.split_plot(jlr.basis.Polynomial(1), square, 4, hard=[0], plots=2).indices.tolist())
    [0, 1, 2, 3]
    """
    x = host_array(candidates, "candidates").astype(float)
    if x.ndim != 2 or not len(hard) or not all(as_count(column, "a position in hard") < x.shape[1] for column in hard):
        raise ValueError(f"Expected candidates (rows, d) and positions below d in hard; got {x.shape} and {hard}.")
    sizes = block_sizes(plots, as_count(n, "n", 1))
    eta = as_parameter(ratio, "ratio", ndim=(0,), must_be="zero or positive")
    phi = np.asarray(as_basis(basis)(x), float)
    m = phi.shape[1]
    if not np.isfinite(phi).all() or np.linalg.matrix_rank(phi) < m:
        raise ValueError(f"These candidates cannot determine all {m} features. Add candidates, or drop features.")
    members = _members(x[:, list(hard)])
    if members.size * max(m, x.shape[1]) > MAX_ENTRIES:
        raise ValueError(f"{len(x):,} candidates with {m:,} features are too many for a split plot. Use fewer.")
    whitened, root = np.linalg.qr(phi)
    ranges = np.ptp(x, axis=0)
    easy = np.delete(x / np.where(ranges > 0, ranges, 1), list(hard), axis=1)
    whitened = (whitened * len(x) ** 0.5).astype(default_float())
    table = _PlotTable(*jax.device_put((whitened, easy.astype(default_float()), members, eta)))
    indices, information = run_program(_searched, (table, as_seed(key)), (), work=MODERATE_WORK, sizes=sizes)
    values = np.linalg.eigvalsh(np.asarray(information, float))
    if values[0] < _RIDGE:
        raise ValueError(f"{n} runs in {len(sizes)} whole plots cannot determine all {m} features. Add runs or plots.")
    log_value = np.log(values).mean() + 2 * np.log(np.abs(root.diagonal())).mean() - np.log(n * len(x))
    results = x[np.asarray(indices)].astype(default_float()), indices, block_numbers(sizes), np.exp(log_value)
    return SplitPlotDesign(*jax.device_put(results))


def _members(hard: np.ndarray) -> np.ndarray:
    """The candidates of each hard setting, (settings, most), repeated to fill the row."""
    _, setting, counts = np.unique(hard, axis=0, return_inverse=True, return_counts=True)
    if len(counts) * counts.max() > MAX_ENTRIES:
        raise ValueError(f"{len(counts):,} hard settings are too many for a split plot. Use fewer candidates.")
    groups = np.split(np.argsort(setting.ravel(), kind="stable"), np.cumsum(counts)[:-1])
    return np.array([np.resize(group, counts.max()) for group in groups], np.int32)


@pytree
class _PlotTable:
    """The candidates' whitened features, their easy inputs in ranges, their `_members`, and η."""

    phi: Array
    easy: Array
    members: Array
    eta: Array

    def of_plots(self, slots: Array, is_real: Array) -> Array:
        """The information of each plot, from its runs' candidates, (plots, most)."""
        phi = jnp.where(is_real[..., None], self.phi[slots], 0)
        sums = phi.sum(-2)
        share = self.eta / (1 + is_real.sum(-1) * self.eta)
        return jax.vmap(dot)(phi.swapaxes(1, 2), phi) - share[:, None, None] * sums[:, :, None] * sums[:, None]

    def ridged(self, information: Array) -> Array:
        return information + _RIDGE * jnp.eye(self.phi.shape[1], dtype=information.dtype)

    def loss(self, information: Array) -> Array:
        return -jnp.linalg.slogdet(self.ridged(information))[1]

    def under_each_setting(self, runs: Array) -> Array:
        """The candidates nearest these runs, (settings, runs)."""
        gaps = jnp.square(self.easy[self.members][:, None] - self.easy[runs][:, None]).sum(-1)
        return jnp.take_along_axis(self.members, gaps.argmin(2).astype(jnp.int32), axis=1)

    def best_run(self, information: Array, plot: Array, is_other: Array, old: Array, members: Array) -> Array:
        """To a plot's other runs, a run adds a multiple of (φ − centre)(φ − centre)ᵀ."""
        spread = 1 + is_other.sum() * self.eta
        centre = self.eta / spread * jnp.where(is_other[:, None], self.phi[plot], 0).sum(0)
        own = self.phi[old] - centre
        covariance = jnp.linalg.inv(self.ridged(information - spread / (spread + self.eta) * jnp.outer(own, own)))
        rows = self.phi[members] - centre
        return members[(dot(rows, covariance) * rows).sum(1).argmax()]


def _searched(table: _PlotTable, seed: Array, *, sizes: tuple[int, ...]) -> tuple[Array, Array]:
    is_real = jnp.asarray(np.arange(max(sizes)) < np.array(sizes)[:, None])
    n_settings, most = table.members.shape
    m = table.phi.shape[1]

    def information(design: Array) -> Array:
        return table.of_plots(design.reshape(is_real.shape), is_real).sum(0)

    def at_random(luck: Array, count: int) -> Array:
        return (luck * count).astype(jnp.int32).clip(max=count - 1)

    def sweep(luck: Array, design: Array, kicked: Array) -> Array:
        def improve_plot(slots: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
            plot, own_luck, own_kicks = step
            rest = table.of_plots(slots, is_real).at[plot].set(0).sum(0)
            moved = table.under_each_setting(slots[plot])
            losses = table.loss(rest + table.of_plots(moved, jnp.broadcast_to(is_real[plot], moved.shape)))
            setting = jnp.where(own_kicks[0], at_random(own_luck[0, 1], n_settings), losses.argmin())
            members = table.members[setting]

            def improve_run(position: Array, runs: Array) -> Array:
                now = rest + table.of_plots(runs[None], is_real[plot][None])[0]
                best = table.best_run(now, runs, is_real[plot].at[position].set(False), runs[position], members)
                new = jnp.where(own_kicks[position], members[at_random(own_luck[position, 0], most)], best)
                return runs.at[position].set(jnp.where(is_real[plot, position], new, runs[position]))

            return slots.at[plot].set(lax.fori_loop(0, max(sizes), improve_run, moved[setting])), None

        steps = jnp.arange(len(sizes)), luck.reshape(*is_real.shape, 2), kicked.reshape(is_real.shape)
        return lax.scan(improve_plot, design.reshape(is_real.shape), steps)[0].ravel()

    affordable = _EFFORT / (is_real.size * m * m * (most + is_real.size + m) + len(sizes) * n_settings * m**3 + 1e6)
    starts = int(np.clip(affordable / 60, 2, 48))
    luck = uniforms(seed, 0, (starts, len(sizes), max(sizes) + 1), table.phi.dtype)
    designs = table.members[at_random(luck[..., :1], n_settings), at_random(luck[..., 1:], most)].reshape(starts, -1)
    sweeps = int(np.clip(affordable / starts, 4, 60))
    designs, losses = search(
        seed, designs, sweep, lambda design: table.loss(information(design)), sweeps, 64 * epsilon(table.phi), 2
    )
    best = designs[losses.argmin()]
    return best[np.flatnonzero(np.arange(max(sizes)) < np.array(sizes)[:, None])], information(best)
