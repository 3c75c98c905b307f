"""Molecules and aligned sequences as inputs."""

from collections.abc import Iterable

import numpy as np

from .._runtime.inputs import as_count
from .._runtime.progress import stage, tick
from ._cells import spelling

MAX_ENTRIES = 2**33


def _texts(values: Iterable[str], what: str) -> list[str]:
    if isinstance(values, str):
        raise TypeError(f"Expected a list or a column of {what}; got one string.")
    texts = list(values.to_pylist() if hasattr(values, "to_pylist") else values)
    for row, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"Row {row} of the {what} is {repr(text) if spelling(text) else 'empty'}; expected text.")
    return [text.strip() for text in texts]


def sites(sequences: Iterable[str]) -> np.ndarray:
    """A column of letters for each position of aligned sequences, (n, length), which `fit` reads as categories.

    Args:
        sequences: n strings of one length. Capital and small letters differ.

    >>> jlr.tables.sites(["VDGV", "ADGA"]).tolist()
    [['V', 'D', 'G', 'V'], ['A', 'D', 'G', 'A']]
    """
    texts = _texts(sequences, "sequences")
    lengths = np.array([len(text) for text in texts], int)
    usual = int(np.bincount(lengths, minlength=2).argmax()) or 1
    if len(odd := np.flatnonzero(lengths != usual)):
        raise ValueError(
            f"Row {odd[0]} of the sequences has {lengths[odd[0]]} letters, where most have {usual}. "
            "Align them first, with a letter such as - for a gap."
        )
    return np.array(texts, f"U{usual}").view("U1").reshape(len(texts), usual)


def fingerprints(smiles: Iterable[str], *, kind: str = "atom-pair", n_bits: int = 2048) -> np.ndarray:
    """RDKit's hashed fingerprint of each molecule, as bits in bytes, (n, n_bits). It needs the `chem` extra.

    Args:
        smiles: n SMILES strings.
        kind: "atom-pair", of atoms one to three bonds apart, or "morgan", of radius 2.
        n_bits: the length of each.
    """
    try:
        from rdkit import Chem, rdBase
        from rdkit.Chem import rdFingerprintGenerator as generators
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Fingerprints need RDKit: pip install 'jaxlinreg[chem]'", name="rdkit") from error

    if kind not in ("atom-pair", "morgan"):
        raise ValueError(f'Expected a kind of "atom-pair" or "morgan"; got {kind!r}.')
    texts = _texts(smiles, "SMILES")
    if len(texts) * as_count(n_bits, "n_bits", 8) > MAX_ENTRIES:
        raise ValueError(f"{len(texts):,} × {n_bits:,} bits is over the limit of {MAX_ENTRIES:,}. Write them in parts.")
    if kind == "morgan":
        generator = generators.GetMorganGenerator(radius=2, fpSize=n_bits)
    else:
        generator = generators.GetAtomPairGenerator(minDistance=1, maxDistance=3, fpSize=n_bits)
    bits = np.zeros((len(texts), n_bits), np.uint8)
    with rdBase.BlockLogs(), stage("Fingerprints", len(texts)):
        for row, text in enumerate(texts):
            # RDKit would take whatever follows a space for a name.
            molecule = None if " " in text and "|" not in text else Chem.MolFromSmiles(text)
            if molecule is None:
                raise ValueError(
                    f"Row {row} of the SMILES, {text[:100]!r}, is not a molecule. Correct it or remove it."
                )
            bits[row] = generator.GetFingerprintAsNumPy(molecule)
            tick()
    return bits
