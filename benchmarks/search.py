"""Searches beside their peers: a real screen, a reaction table, and `propose` on two test functions."""

import time

import jax
import numpy as np
import pandas as pd

import jaxlinreg as jlr

from . import campaigns
from .measure import Row, Run, Unavailable, data_file, peer, speed_up, timed

_WEIGHTS = np.array([1.0, 1.2, 3.0, 3.2])
_SHARPNESS = np.array(
    [[10, 3, 17, 3.5, 1.7, 8], [0.05, 10, 17, 0.1, 8, 14], [3, 3.5, 1.7, 10, 17, 8], [17, 8, 0.05, 10, 0.1, 14]]
)
_CENTRES = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def branin_regret(x):
    u, v = x.T
    return (
        (v - 5.1 * u**2 / (4 * np.pi**2) + 5 * u / np.pi - 6) ** 2
        + 10 * (1 - 1 / (8 * np.pi)) * np.cos(u)
        + 10
        - 0.397887
    )


def hartmann_regret(x):
    return 3.32237 - np.exp(-(_SHARPNESS * np.square(x[:, None] - _CENTRES)).sum(2)) @ _WEIGHTS


def least_found(function, bounds, total, seed):
    x = np.random.default_rng(seed).uniform(*np.transpose(bounds), (10, len(bounds)))
    while len(x) < total:
        y = function(x)
        criterion = jlr.criteria.ExpectedImprovement(y.min(), minimize=True)
        key = jax.random.key(1000 * seed + len(x))
        x = np.concatenate([x, jlr.propose(jlr.fit(x, y), bounds, 5, criterion=criterion, key=key).points])
    return function(x).min()


class Forest:
    """MolPAL's random forest, which takes the rows with the best predictions."""

    def __init__(self, table, rows, seed):
        forest = peer("sklearn.ensemble", "scikit-learn").RandomForestRegressor(
            100, max_depth=8, n_jobs=2, random_state=seed
        )
        self.means = forest.fit(table.x[rows], table.y[rows]).predict(table.x)

    def to_maximise(self, free, k):
        return np.argsort(np.where(free, -self.means, np.inf))[:k]


def baybe_learner(frame):
    baybe, kinds, spaces, targets = (
        peer(f"baybe{part}", "baybe") for part in ("", ".parameters", ".searchspace", ".targets")
    )
    inputs, target = frame.iloc[:, :-1], frame.columns[-1]
    parameters = [
        (kinds.NumericalDiscreteParameter if column.dtype.kind in "if" else kinds.CategoricalParameter)(
            name, sorted(set(column))
        )
        for name, column in inputs.items()
    ]
    space = spaces.SearchSpace.from_product(parameters)
    numbers = {tuple(row): i for i, row in enumerate(inputs.to_numpy(object))}

    class BayBE:
        def __init__(self, table, rows, seed):
            peer("torch", "torch").manual_seed(seed)
            self.campaign = baybe.Campaign(
                space, targets.NumericalTarget(target).to_objective(), allow_recommending_already_measured=False
            )
            self.campaign.add_measurements(frame.iloc[rows])

        def to_maximise(self, free, k):
            return [numbers[tuple(row)] for row in self.campaign.recommend(k)[inputs.columns].to_numpy(object)]

    return BayBE


def rows(shrink):
    table = campaigns.load_docking(data_file("docking.npz"))
    seeds = range(max(1, 3 // shrink))
    first = timed(lambda: campaigns.screening(table, campaigns.Suggested, [0]), 1)[0]
    seconds, share = timed(lambda: campaigns.screening(table, campaigns.Suggested, seeds), 1)
    ours = Run(seconds / len(seeds), first - seconds / len(seeds), 0, share)
    seconds, its_share = timed(lambda: campaigns.screening(table, Forest, [0]), 1)
    yield Row("docking: top 500 found with 6% labelled", None, f"random forest {its_share:.1%}", share, "{:.1%}", 0.83)
    yield speed_up("docking: one campaign", ours, "random forest", seconds, 1)
    seeds = range(max(1, 7 // shrink))
    for name, function, bounds, total, limit in (
        ("Branin", branin_regret, [[-5, 10], [0, 15]], 40, 0.03),
        ("Hartmann-6", hartmann_regret, [[0, 1]] * 6, 100, 0.2),
    ):
        regret = np.median([least_found(function, bounds, total, seed) for seed in seeds])
        yield Row(f"`propose` on {name}: median regret after {total}", None, "", regret, "{:.2g}", at_most=limit)
    table = campaigns.load("direct_arylation", (path := data_file("direct_arylation.csv")).parent)
    rounds = []
    try:
        for learner in (campaigns.Suggested, baybe_learner(pd.read_csv(path))):
            campaigns.replay(table, learner, 99, 10, 5, 8)
            start = time.perf_counter()
            best = np.mean([campaigns.replay(table, learner, seed, 10, 5, 8).max() for seed in seeds[:3]])
            rounds.append(((time.perf_counter() - start) / 8 / len(seeds[:3]), best))
    except Unavailable as reason:
        yield Row("direct_arylation: one round", None, f"BayBE: {reason}", 0, "")
        return
    yield speed_up("direct_arylation: one round", Run(rounds[0][0], 0, 0, None), "BayBE", rounds[1][0], 2)
    yield Row("its best in three campaigns", None, f"BayBE {rounds[1][1]:.1f}", rounds[0][1], "{:.1f}")
