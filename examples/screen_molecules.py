"""Find the greasiest of some thousands of amides from their SMILES, with few labels. It needs the `chem` extra."""

import itertools

import numpy as np
from rdkit import Chem
from rdkit.Chem.Crippen import MolLogP

import jaxlinreg as jlr

ENDS = ["C", "CC", "C(C)C", "O", "OC", "N", "F", "Cl", "Br", "C#N", "C(=O)O", "C(F)(F)F", "S(=O)(=O)C", "N(C)C"]
RINGS = ["c1ccc({})cc1", "c1ccc({})nc1", "c1csc({})n1", "C1CCC({})CC1"]
sides = [ring.format(end) for ring in RINGS for end in ENDS]
smiles = [f"O=C({acid})N{amine}" for acid, amine in itertools.product(sides, repeat=2)]
log_p = np.array([MolLogP(Chem.MolFromSmiles(text)) for text in smiles])  # it stands in for an assay

pool = jlr.tables.fingerprints(smiles, distinct=True)
made = np.random.default_rng(0).choice(len(pool), 60, replace=False)
free = ~np.isin(np.arange(len(pool)), made)
new = jlr.suggest(pool[made], log_p[made], pool, 60, aim="maximize", mask=free)

is_top = log_p >= np.quantile(log_p, 0.98)
print(f"First pick: {smiles[new.indices[0]]}")
print(f"Of the top 2%, in 60 molecules: picked {is_top[new.indices].sum()}, random {is_top[made].sum()}")
