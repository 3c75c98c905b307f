"""Embeddings: `fit` on 512 hidden units of a trained network, beside BayesianRidge and tuned kernel ridge."""

import warnings

import numpy as np
from scipy.spatial.distance import pdist

import jaxlinreg as jlr

from .measure import Row, Run, peer, timed


def hidden_layers(seed):
    """A network learns one function of ten inputs. Its layers must then predict a related one."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(9000, 10)).astype(np.float32)
    mixed = x @ rng.normal(size=(10, 6)).astype(np.float32) / 3
    taught = np.column_stack([np.sin(mixed).sum(1), mixed[:, 0] * mixed[:, 1], np.abs(mixed[:, 2:]).sum(1)])
    network = peer("sklearn.neural_network", "scikit-learn").MLPRegressor(
        hidden_layer_sizes=(512, 512), max_iter=15, random_state=seed
    )
    with warnings.catch_warnings(action="ignore"):
        network.fit(x[7000:], taught[7000:])
    y = np.sin(2 * mixed[:, 0]) * mixed[:, 1] + np.tanh(mixed[:, 2] * mixed[:, 3]) + 0.2 * rng.normal(size=len(x))
    for name, weights, bias in zip(("first", "second"), network.coefs_, network.intercepts_, strict=False):
        x = np.maximum(x @ weights + bias, 0)
        yield name, x[:7000], y[:7000]


def kernel_ridge(x, y, asked):
    """A Gaussian kernel, with its width and its ridge chosen on a fifth of the rows."""
    ridge, kernel = (
        peer("sklearn.kernel_ridge", "scikit-learn").KernelRidge,
        peer("sklearn.metrics.pairwise", "scikit-learn").rbf_kernel,
    )
    scale, level, split = np.median(pdist(x[:500], "sqeuclidean")), y.mean(), 4 * len(y) // 5
    errors = {}
    for gamma in np.array([0.1, 0.3, 1, 3]) / scale:
        matrix = kernel(x.astype(float), x[:split].astype(float), gamma)
        for alpha in (0.003, 0.03, 0.3):
            model = ridge(alpha, kernel="precomputed").fit(matrix[:split], y[:split] - level)
            errors[gamma, alpha] = np.square(model.predict(matrix[split:]) + level - y[split:]).mean()
    gamma, alpha = min(errors, key=errors.get)
    return ridge(alpha, kernel="rbf", gamma=gamma).fit(x.astype(float), y - level).predict(asked) + level


def peers_errors(x, y, n):
    line = peer("sklearn.linear_model", "scikit-learn").BayesianRidge().fit(x[:n].astype(float), y[:n])
    means = line.predict(x[5000:]), kernel_ridge(x[:n], y[:n], x[5000:])
    return [np.sqrt(np.mean(np.square(mean - y[5000:]))) for mean in means]


def rows(shrink, seed=1):
    for name, x, y in hidden_layers(seed):
        for n in (100, 2000 // shrink, 5000 // shrink):
            seconds, belief = timed(lambda x=x, y=y, n=n: jlr.fit(x[:n], y[:n], pool=x), 1)
            error = np.sqrt(np.mean(np.square(jlr.predict(belief, x[5000:]).mean - y[5000:])))
            line, kernel = peers_errors(x, y, n)
            against = f"the better of `BayesianRidge` {line:.3f} and kernel ridge {kernel:.3f}"
            ours = Run(seconds, 0, 0, None)
            yield Row(f"{name} layer, {n:,} labels", ours, against, error / min(line, kernel), "{:.3f}", at_most=1.03)
