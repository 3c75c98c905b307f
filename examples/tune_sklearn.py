"""Tune a scikit-learn model's hyperparameters with `propose`, beside random search. It needs the `sklearn` extra."""

import jax
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVR

import jaxlinreg as jlr

NAMES, LOG_BOUNDS = ("C", "gamma", "epsilon"), np.array([[-1.0, 3.0], [-3.0, 1.0], [-2.0, 1.0]])
X, Y = make_friedman1(200, noise=1.0, random_state=0)


def errors(points: np.ndarray) -> np.ndarray:
    models = (SVR(**dict(zip(NAMES, 10.0**point, strict=True))) for point in points)
    return np.array(
        [-cross_val_score(model, X, Y, cv=3, scoring="neg_root_mean_squared_error").mean() for model in models]
    )


def main() -> None:
    at_random = np.random.default_rng(0).uniform(*LOG_BOUNDS.T, (24, 3))
    points, found = at_random[:8], errors(at_random[:8])
    for key in jax.random.split(jax.random.key(0), 4):
        criterion = jlr.criteria.ExpectedImprovement(found.min(), minimize=True)
        batch = np.asarray(
            jlr.propose(jlr.fit(points, found), LOG_BOUNDS, 4, criterion=criterion, key=key).points, float
        )
        points, found = np.concatenate([points, batch]), np.append(found, errors(batch))
    print(
        "Best settings:",
        ", ".join(f"{name}={10**value:.3g}" for name, value in zip(NAMES, points[found.argmin()], strict=True)),
    )
    print(f"Cross-validated error after 24 trials: proposed {found.min():.3f}, random {errors(at_random).min():.3f}")


if __name__ == "__main__":
    main()
