"""Tune six mixed parameters of a scikit-learn model with `suggest`, beside an even spread. It needs that extra."""

import warnings

import jax
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVR

import jaxlinreg as jlr

X, Y = make_friedman1(200, noise=1.0, random_state=0)
SCALERS = {"standard": StandardScaler, "range": MinMaxScaler}
PARAMETERS = {
    "scaler": list(SCALERS),
    "kernel": ["rbf", "poly", "sigmoid"],
    "C": jlr.Range(0.1, 1000, log=True),
    "gamma": jlr.Range(0.001, 3, log=True),
    "epsilon": jlr.Range(0.1, 3, step=0.1),
    "degree": jlr.Range(2, 5, step=1),
}
BATCHES = (10, 5, 5, 5, 5, 5, 5)
SEEDS = range(3)
SPACE = jlr.Space(PARAMETERS, when={"degree": {"kernel": ["poly"]}})


def error(scaler: str, **settings: object) -> float:
    """The cross-validated error, or NaN where the solver gave up."""
    model = make_pipeline(SCALERS[scaler](), SVR(coef0=1.0, max_iter=50_000, **settings))
    with warnings.catch_warnings(record=True, action="always", category=ConvergenceWarning) as gave_up:
        scores = cross_val_score(model, X, Y, cv=3, scoring="neg_root_mean_squared_error")
    return np.nan if gave_up else -scores.mean()


def study(batches: tuple[int, ...], seed: int) -> tuple[list[dict[str, object]], list[float]]:
    """Every trial's settings and error."""
    runs, errors = [], []
    for k in batches:
        # Some settings diverge hugely. Those runs count as failed, which is what we want, so the warning is not shown.
        with jlr.diagnostics.collecting(jlr.diagnostics.LabelWarning):
            new = jlr.suggest(runs, errors, SPACE, k, aim="minimize", key=jax.random.key(seed)).x
        runs += new
        errors += [error(**run) for run in new]
    return runs, errors


def main() -> None:
    print(f"Errors in {sum(BATCHES)} trials, as means over {len(SEEDS)} studies, since luck counts for much in one.")
    for name, batches in (("Suggested", BATCHES), ("Unguided", (sum(BATCHES),))):
        runs, errors = zip(*(study(batches, seed) for seed in SEEDS), strict=True)
        print(f"{name}: best {np.nanmin(errors, 1).mean():.3f}, median {np.nanmedian(errors, 1).mean():.3f}")
        print("  best settings:", np.ravel(runs)[np.nanargmin(errors)])


if __name__ == "__main__":
    main()
