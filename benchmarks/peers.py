"""Against bmdal-reg: k = 1,000 from 100,000 × 256 relu."""

import contextlib
import io

import jax
import numpy as np

from jaxlinreg.criteria import Coverage, IOptimal, Variance

from . import workloads
from .measure import Row, Unavailable, peer, speed_up, timed
from .selection import K, selecting


def bmdal_seconds(pool, labelled, method, transforms, **settings):
    np.__dict__.setdefault("Inf", np.inf)  # bmdal-reg predates NumPy 2
    algorithms = peer("bmdal_reg.bmdal.algorithms", "bmdal-reg torch")
    wrap, torch = peer("bmdal_reg.bmdal.feature_data", "bmdal-reg").TensorFeatureData, peer("torch", "torch")
    device = "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"
    data = {name: wrap(torch.as_tensor(rows, device=device)) for name, rows in (("train", labelled), ("pool", pool))}

    def call():
        return algorithms.select_batch(K, [None], data, None, "linear", transforms, method, **settings)[0].cpu()

    with contextlib.redirect_stdout(io.StringIO()):
        return timed(call, 1)[0]


def rows(shrink):
    pool = workloads.make_pool("relu", 100_000 // shrink)
    labelled, given_labels = pool[: workloads.LABELLED], [("train", [0.1, 1.0])]
    for criterion, method, transforms, settings, target in (
        (Variance(), "maxdet", given_labels, {"maxdet_sigma": 0.1}, 30),
        (IOptimal(), "bait", given_labels, {"bait_sigma": 0.1}, 50),
        (Coverage(labelled), "lcmd", [], {}, 10),
    ):
        name, ours = type(criterion).__name__, selecting(pool, criterion=criterion)
        try:
            yield speed_up(name, ours, method, bmdal_seconds(pool, labelled, method, transforms, **settings), target)
        except Unavailable as reason:
            yield Row(name, ours, f"{method}: {reason}", 0, "")
