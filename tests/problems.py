"""Problems that several test modules share. One shape of problem needs one set of compiled programs."""

import jax
import numpy as np
from scipy import special, stats
from scipy.spatial.distance import cdist

import jaxlinreg as jlr
from jaxlinreg import Range, Space

PLACES = {
    "memory": jlr.select,
    "disk": lambda *arguments, **options: jlr.stream.select(*arguments, chunk_size=256, **options),
    "shards": lambda belief, pool, k, **options: jlr.select(belief, by_rows(pool), k, **options),
}


def by_rows(pool):
    return jax.device_put(pool, jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), jax.P("rows")))


def log_improvement(gap, deviation):
    z = gap / deviation
    tail = stats.norm.logpdf(z) + np.log1p(
        z * (np.pi / 2) ** 0.5 * special.erfcx(np.abs(z) / 2**0.5).clip(max=-1 / np.minimum(z, -1e-9))
    )
    with np.errstate(all="ignore"):
        return np.log(deviation) + np.where(z < 0, tail, np.log(stats.norm.pdf(z) + z * stats.norm.cdf(z)))


POOL = np.random.default_rng(0).random((1000, 2), np.float32)
FREE = np.arange(1000) >= 40


def bowl(x):
    return 3 - 4 * np.square(x - [0.7, 0.3]).sum(1)


Y = (bowl(POOL) + 0.01 * np.random.default_rng(1).normal(size=1000)).astype(np.float32)


def suggested(k=5, y=Y, pool=POOL, **options):
    return jlr.suggest(POOL[:40], y[:40], pool, k, **{"mask": FREE, **options})


SQUARE = Space({"u": Range(0, 1), "v": Range(0, 1)})


def points(runs):
    return np.array([list(run.values()) for run in runs])


def truth(x):
    return np.sin(4 * x[:, 0]) + x[:, 1]


def problem(seed=0, n=40):
    rng = np.random.default_rng(seed)
    x, asked = rng.random((n, 2)), rng.random((500, 2))
    return x, truth(x) + 0.05 * rng.normal(size=n), asked


def wavy(x):
    return np.sin(5 * x[:, 0]) * np.cos(4 * x[:, 1]) + np.sin(3 * x.sum(1))


def limited(rng, require, k, pool=POOL[40:100]):
    x = POOL[:40]
    y = {"f": x.sum(1) + 1e-3 * rng.normal(size=40), "g": x[:, 0] + 1e-3 * rng.normal(size=40)}
    return jlr.suggest(x, y, pool, k, aim={"f": "maximize"}, require={"g": require})


CENTRES = np.array([[0.2, 0.2], [0.8, 0.3], [0.5, 0.85]])
NAMES = np.array(["ant", "bee", "cat"])
DISTANCES = cdist(POOL, CENTRES)
CLASSES = NAMES[DISTANCES.argmin(1)]
TWINS = [
    ("[K+].[K+].[O-]C([O-])=O", "[Cs+].[Cs+].[O-]C([O-])=O"),
    ("CC(C)(C)[O-].[Na+]", "CC(C)(C)[O-].[K+]"),
    ("Cl[Pd]Cl", "Cl[Ni]Cl"),
    ("C[C@H](N)C(=O)O", "C[C@@H](N)C(=O)O"),
    ("C/C=C/C", "C/C=C\\C"),
    ("C" * 15 + "C(=O)O", "C" * 17 + "C(=O)O"),
]
