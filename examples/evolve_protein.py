"""Evolve four sites of a protein, a plate of 96 at a time, on a generated landscape whose sites interact."""

import itertools

import numpy as np

import jaxlinreg as jlr

LETTERS = "ACDEFGHIKLMNPQRSTVWY"
rng = np.random.default_rng(0)
variants = ["".join(letters) for letters in itertools.product(LETTERS, repeat=4)]
codes = np.indices((20,) * 4).reshape(4, -1)
stability = sum(rng.normal(size=20)[site] for site in codes)
stability += sum(0.5 * rng.normal(size=(20, 20))[a, b] for a, b in itertools.combinations(codes, 2))
fitness = np.logaddexp(0, stability - 2)  # in practice, measured only for the variants that are picked

pool = jlr.tables.sites(variants)
made = rng.choice(len(pool), 96, replace=False)
for _ in range(2):
    free = ~np.isin(np.arange(len(pool)), made)
    made = np.append(made, jlr.suggest(pool[made], fitness[made], pool, 96, aim="maximize", mask=free).indices)

at_random = rng.choice(len(pool), len(made), replace=False)
print(f"Best variant: {variants[made[fitness[made].argmax()]]}")
print(f"Share of the top fitness: picked {fitness[made].max() / fitness.max():.2f}", end=", ")
print(f"random {fitness[at_random].max() / fitness.max():.2f}")
