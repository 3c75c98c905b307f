"""A baseline: the least that a search of a numeric pool needs, in plain JAX and float32, with no checks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

TUNING_ROWS = 512
COVARIANCE_ROWS = 1024
INDUCING_ROWS = 128
SCREENED_ROWS = 49_152
SHORTLIST_ROWS = 3072
TILE = 512
Parameters = dict[str, Array]


def hyperparameters(z: Array) -> Parameters:
    """Maps standard normal coordinates to the length scales and variances, which thus have log-normal priors."""
    xp = z.__array_namespace__()
    length_scale = (len(z) - 4) ** 0.5 * xp.exp(0.2 + 0.7 * z[0] + 0.8 * z[4:])
    variances = {"signal": xp.exp(1.5 * z[1]), "linear": xp.exp(1.5 * z[2] - 0.5), "noise": xp.exp(2 * z[3] - 3)}
    return {"length_scale": length_scale, **variances}


@jax.jit
def kernel(p: Parameters, a: Array, b: Array) -> Array:
    """A constant, a linear trend and a Matérn 5/2 kernel."""
    a, b = a / p["length_scale"], b / p["length_scale"]
    dots = a @ b.T
    r = jnp.sqrt(5 * jnp.maximum((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * dots, 1e-12))
    return 1 + p["linear"] * dots + p["signal"] * (1 + r + r * r / 3) * jnp.exp(-r)


@jax.jit
@jax.value_and_grad
def loss(z: Array, x: Array, y: Array, is_real: Array) -> Array:
    """The negative log posterior. Only the kernel is differentiated (Rasmussen and Williams, eq. 5.9)."""
    p = hyperparameters(z)
    noise = p["noise"] + 1e-4 * (1 + p["signal"])
    gram = kernel(p, x, x) * is_real[:, None] * is_real + jnp.diag(is_real * noise + 1 - is_real)
    lower = jnp.linalg.cholesky(lax.stop_gradient(gram))
    inverse = cho_solve((lower, True), jnp.eye(len(x)))
    dual = inverse @ y
    slope = ((inverse - dual[:, None] * dual) * gram).sum()
    return (y @ dual + 2 * jnp.log(jnp.diag(lower)).sum() + slope - lax.stop_gradient(slope) + z @ z) / 2


@jax.jit
def factor(p: Parameters, x: Array, y: Array) -> tuple[Array, Array]:
    lower = lax.linalg.cholesky(kernel(p, x, x) + p["noise"] * jnp.eye(len(x)), symmetrize_input=False)
    return lower, cho_solve((lower, True), y)


@jax.jit
def kernel_times(p: Parameters, x: Array, centres: Array, weights: Array) -> Array:
    return lax.map(lambda tile: kernel(p, tile, centres) @ weights, x.reshape(-1, TILE, x.shape[1])).ravel()


@jax.jit
def posterior_covariance(p: Parameters, lower: Array, labelled: Array, x: Array) -> Array:
    whitened = solve_triangular(lower, kernel(p, labelled, x), lower=True)
    return kernel(p, x, x) - whitened.T @ whitened


@functools.partial(jax.jit, static_argnums=3)
def greedy_upper_bound(covariance: Array, mean: Array, noise: Array, k: int) -> Array:
    def pick(step: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        downdates, variance, mean, picks = state
        best = jnp.argmax(mean + jnp.sqrt(jnp.maximum(variance, 0)))
        u = (covariance[best] - downdates[:, best] @ downdates) / jnp.sqrt(jnp.maximum(variance[best], 0) + noise)
        return downdates.at[step].set(u), variance - u * u, mean.at[best].set(-jnp.inf), picks.at[step].set(best)

    start = jnp.zeros((k, len(mean))), jnp.diag(covariance), mean, jnp.zeros(k, int)
    return lax.fori_loop(0, k, pick, start)[3]


def padded(rows: np.ndarray, multiple: int) -> np.ndarray:
    return np.concatenate([rows, np.zeros((-len(rows) % multiple, *rows.shape[1:]), rows.dtype)])


def tuned(x: np.ndarray, y: np.ndarray) -> Parameters:
    # A search's labels crowd at the top, and the few low ones say most about which inputs matter.
    low = np.flatnonzero(y < (y.min() + y.max()) / 2)[:64]
    rows = np.r_[low, np.setdiff1d(np.arange(len(y)), low)][:TUNING_ROWS]
    data = [padded(part, TUNING_ROWS if len(y) > 128 else 128) for part in (x[rows], y[rows], np.ones(len(rows), "f4"))]

    def objective(z: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(part, float) for part in loss(z.astype("f4"), *data)]

    options = {"maxfun": 40, "ftol": 1e-4}
    p = hyperparameters(
        scipy.optimize.minimize(objective, np.zeros(x.shape[1] + 4), jac=True, method="L-BFGS-B", options=options).x
    )
    p["noise"] = max(p["noise"], 2.4e-7 * len(x) * (1 + p["signal"]))  # what float32 can factor
    return {name: np.asarray(value, "f4") for name, value in p.items()}


def suggest(x: np.ndarray, y: np.ndarray, pool: np.ndarray, k: int, mask: np.ndarray) -> np.ndarray:
    """The positions of k rows of the pool that are likely to have high labels."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(x))
    sample = pool[rng.integers(len(pool), size=4096)]
    x, pool, sample = (
        ((rows - sample.mean(0)) / sample.std(0)).astype("f4", copy=False) for rows in (x[order], pool, sample)
    )
    y = ((y[order] - y.mean()) / y.std()).astype("f4")
    p = tuned(x, y)
    lower, dual = factor(p, x, y)
    tiles = padded(x, 1024).reshape(-1, 1024, x.shape[1]), padded(np.asarray(dual), 1024).reshape(-1, 1024)

    def exact_mean(rows: np.ndarray) -> np.ndarray:
        return sum(np.asarray(kernel_times(p, padded(rows, TILE), *tile)) for tile in zip(*tiles, strict=True))[
            : len(rows)
        ]

    candidates = np.flatnonzero(mask)
    if len(candidates) > SCREENED_ROWS:
        anchors = np.concatenate([x[:512], sample])[:1024]
        features = np.asarray(kernel(p, anchors, anchors[:INDUCING_ROWS]), float)
        ridge = 1e-7 * np.abs(features).max() ** 2 * np.eye(INDUCING_ROWS)
        weights = np.linalg.solve(features.T @ features + ridge, features.T @ exact_mean(anchors)).astype("f4")
        rough_mean = np.asarray(kernel_times(p, padded(pool, TILE), anchors[:INDUCING_ROWS], weights))[candidates]
        candidates = candidates[np.argpartition(-rough_mean, SCREENED_ROWS)[:SCREENED_ROWS]]
    mean = exact_mean(pool[candidates])
    best = np.argsort(-mean)[:SHORTLIST_ROWS]
    if len(x) > COVARIANCE_ROWS:  # the mean rests on every label, and the covariance on some
        x = x[:COVARIANCE_ROWS]
        lower = factor(p, x, y[:COVARIANCE_ROWS])[0]
    covariance = posterior_covariance(p, lower, x, pool[candidates[best]])
    return candidates[best][np.asarray(greedy_upper_bound(covariance, mean[best], p["noise"], k))]
