"""Real labelling jobs: what picks to learn are worth to another model, for quantities and for classes."""

import numpy as np
import pandas as pd

import jaxlinreg as jlr

from . import measure, sweeps
from .measure import Row, data_file, first_call, slow_down


def calibration(x, y):
    found = jlr.classify(jlr.fit(x[:800], y[:800]), x[6000:])
    return 100 * np.mean(found.label == y[6000:]), 100 * float(found.probabilities.max(1).mean())


def many_classes(n):
    """Embeddings about a hundred centres, labelled by their centre or by a number."""
    rng = np.random.default_rng(0)
    classes = rng.integers(100, size=n)
    x = rng.standard_normal((n, 384), np.float32)
    x += 0.3 * rng.standard_normal((100, 384), np.float32)[classes]
    labels = {"learn": np.tanh(x[:2000, :8].sum(1)), "classify": classes[:2000]}
    return [first_call(lambda aim=aim: jlr.suggest(x[:2000], labels[aim], x, 1000, aim=aim).indices) for aim in labels]


def on_classes(shrink):
    x, y = sweeps.load_banking(data_file("large/banking77.npz"))
    found = pd.DataFrame(row for seed in measure.seeds for row in sweeps.classes(seed, (x, y)))
    accuracy = found.groupby("picks").accuracy.mean()
    peers = accuracy.drop("suggest")
    against = ", ".join(f"{name} {value:.1f}%" for name, value in peers.items())
    yield Row("Banking77: accuracy after 800 labels", None, against, accuracy["suggest"], "{:.1f}%", peers.max())
    f1 = pd.DataFrame(row for seed in range(8) for row in sweeps.rare_class(8 * measure.seeds[0] + seed, (x, y)))
    f1 = f1.groupby("picks").f1.mean()
    against = f"least margin {f1['margin']:.3f}, random {f1['random']:.3f}"
    yield Row("one class against the rest: F1", None, against, f1["suggest"], "{:.3f}", f1["margin"])
    unseen = pd.DataFrame(row for seed in measure.seeds for row in sweeps.unseen_classes(seed, (x, y)))
    unseen = unseen.groupby("picks").found.mean()
    against = f"random {unseen['random']:.1f}"
    yield Row("classes found of six with no label", None, against, unseen["suggest"], "{:.1f}", unseen["random"])
    hunts = pd.DataFrame(row for seed in range(16) for row in sweeps.hunt(16 * measure.seeds[0] + seed, (x, y)))
    hunts = hunts.groupby("picks").found.mean()
    against = f"logistic regression {hunts['likeliest']:.1f}, random {hunts['random']:.1f}"
    yield Row("rows of a rare class in 75 picks", None, against, hunts["suggest"], "{:.1f}", hunts["likeliest"])
    caught = min(sweeps.flipped(seed, (x, y)) for seed in measure.seeds)
    yield Row("flipped labels in the first 25 suspects, at worst", None, "random 0.8", caught, "{}", 20)
    accuracy, confidence = calibration(x, y)
    yield Row(
        "its mean confidence", None, f"accuracy {accuracy:.1f}%", confidence, "{:.1f}%", accuracy - 5, accuracy + 5
    )
    numeric, classes = many_classes(1_000_000 // shrink)
    yield slow_down("100 classes, 1,000,000 × 384", classes, "one number", numeric.seconds, 3)


def on_tables(shrink):
    tables = [data_file(f"large/{name}.csv.gz") for name in sweeps.TABLES]
    found = pd.DataFrame(row for seed in measure.seeds for row in sweeps.learning(seed, tables))
    logs = np.log(found.set_index("table")).groupby("table").mean()
    for (table, model), ratio in np.exp(logs).stack().items():
        yield Row(f"{table}: {model}'s error", None, "random picks", ratio, "{:.3f}", at_most=1.04)
    yield Row("the forest's, over all tables", None, "random picks", np.exp(logs.forest.mean()), "{:.3f}", at_most=0.88)


def with_targets(shrink):
    tables = [data_file(f"large/{name}.csv.gz") for name in sweeps.TABLES]
    found = pd.DataFrame(row for seed in measure.seeds for row in sweeps.shifted(seed, tables))
    for table, own in np.exp(np.log(found.set_index("table")).groupby("table").mean()).iterrows():
        against = f"random picks 1, picks for the pool {own.pool:.3f}"
        yield Row(f"{table}: error at the targets", None, against, own.targets, "{:.3f}", at_most=own.pool)


def rows(shrink):
    yield from on_classes(shrink)
    yield from on_tables(shrink)
    yield from with_targets(shrink)
