"""`fit` with many labels, with doubtful ones, and on embeddings beside ridge regression."""

import warnings

import numpy as np
from scipy.spatial.distance import pdist

import jaxlinreg as jlr

from . import campaigns, measure, sweeps
from .measure import Row, Run, data_file, first_call, peer, timed


def with_many_labels(shrink):
    """On both sides of the most labels that are factored, and with all that there are."""
    for name in sweeps.TABLES:
        table, pool, test = sweeps.split(data_file(f"large/{name}.csv.gz"), measure.seeds[0])
        before = np.inf
        for count in (6144 // shrink, 6145 // shrink, min(20_000 // shrink, len(pool))):
            run = first_call(lambda some=pool[:count], table=table: jlr.fit(table.x[some], table.y[some]))
            found = jlr.predict(run.result, table.x[test])
            miss = np.asarray(found.mean) - table.y[test]
            coverage = np.mean(np.abs(miss) < 1.96 * np.sqrt(found.variance))
            against = f"coverage {coverage:.3f}"
            yield Row(
                f"{name}, {count:,} labels", run, against, sweeps.rms(miss), "error {:.4g}", at_most=1.02 * before
            )
            before = sweeps.rms(miss)


def with_doubtful_labels(shrink):
    """On real tables: how many true labels are left out, and what a sixth of −999 costs."""
    left_out, ratios = 0, []
    for name in campaigns.TO_LEARN[::shrink]:
        table = campaigns.load(name, data_file(f"{name}.csv").parent)
        rows, test = np.split(np.random.default_rng(measure.seeds[0]).permutation(len(table.y)), [200])

        def error(labels, table=table, rows=rows, test=test):
            belief = jlr.fit(table.x[rows], labels, pool=table.x, categorical=table.categorical)
            return sweeps.rms(jlr.predict_mean(belief, table.x[test]) - table.y[test])

        with jlr.diagnostics.collecting(jlr.diagnostics.LabelWarning) as warnings:
            clean = error(table.y[rows])
        left_out += sum(len(warning.rows) for warning in warnings)
        ratios.append(error(np.where(np.arange(200) % 6 == 0, -999, table.y[rows])) / clean)
    yield Row("true labels left out", None, f"{200 * len(ratios):,} labels", left_out, "{}", at_most=1)
    form = f"{{:.3f}}, and {max(ratios):.3f} at worst"
    yield Row("error with a sixth of −999", None, "the clean table's", np.mean(ratios), form, at_most=2)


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
    scale = np.median(pdist(x[:500], "sqeuclidean"))
    level = y.mean()
    split = 4 * len(y) // 5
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


def on_embeddings(shrink, seed=1):
    for name, x, y in hidden_layers(seed):
        for n in (100, 2000 // shrink, 5000 // shrink):
            seconds, belief = timed(lambda x=x, y=y, n=n: jlr.fit(x[:n], y[:n], pool=x), 1)
            error = np.sqrt(np.mean(np.square(jlr.predict(belief, x[5000:]).mean - y[5000:])))
            line, kernel = peers_errors(x, y, n)
            against = f"the better of `BayesianRidge` {line:.3f} and kernel ridge {kernel:.3f}"
            ours = Run(seconds, 0, 0, None)
            yield Row(f"{name} layer, {n:,} labels", ours, against, error / min(line, kernel), "{:.3f}", at_most=1.03)


def rows(shrink):
    yield from with_many_labels(shrink)
    yield from with_doubtful_labels(shrink)
    yield from on_embeddings(shrink)
