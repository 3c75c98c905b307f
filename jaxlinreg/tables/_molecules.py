"""Molecules and aligned sequences as inputs."""

from collections.abc import Iterable

import numpy as np

from .._arrays.inputs import as_count
from .._runtime.errors import AssumptionWarning, RowError, warn
from .._runtime.progress import stage, tick
from ._cells import columns_of, has_names, spelling

MAX_ENTRIES = 2**33
# A worker is handed this many molecules at a time, and is only worth starting for several such batches.
_BATCH = 256
_LEAST_PER_WORKER = 2048


def _texts(values: Iterable[str], what: str) -> list[str]:
    if isinstance(values, str):
        raise TypeError(f"Expected a list or a column of {what}; got one string.")
    if has_names(values) or getattr(values, "ndim", 1) == 2:
        columns = columns_of(values, what)
        if len(columns) != 1:
            raise ValueError(f"Expected one column of {what}; got {len(columns)}: {list(columns)[:10]}.")
        (values,) = columns.values()
    texts = list(values.to_pylist() if hasattr(values, "to_pylist") else values)
    for row, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            problem = f"is {repr(text) if spelling(text) else 'empty'}; expected text"
            raise RowError(f"Row {row} of the {what} {problem}.", [row], problem)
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
        problem = f"has {lengths[odd[0]]} letters, where most have {usual}. Align them first, with - for a gap"
        raise RowError(f"Row {odd[0]} of the sequences {problem}.", odd, problem)
    return np.array(texts, f"U{usual}").view("U1").reshape(len(texts), usual)


def fingerprints(
    smiles: Iterable[str],
    *,
    kind: str = "atom-pair",
    n_bits: int = 2048,
    distinct: bool | str = "isomer",
    n_jobs: int = -1,
) -> np.ndarray:
    """RDKit's hashed fingerprint of each molecule, as bits in bytes, (n, n_bits). It needs the `chem` extra.

    Args:
        smiles: n SMILES strings.
        kind: "atom-pair", of atoms one to three bonds apart, or "morgan", of radius 2.
        n_bits: the length of each.
        distinct: what four more bits are hashed from. "isomer" is the molecule's InChI, a standard name, or its
            canonical CXSMILES where InChI cannot describe it: with dative bonds, a metal's geometry, a racemate, an
            atropisomer or numbered attachment points. "inchi" is always the InChI. True is always the canonical
            SMILES. Canonical SMILES can change with RDKit's version. False sets none, so mirror images, salts of
            different metals and chains of different lengths can get the same bits, which brings a warning.
        n_jobs: the most processes that share a long list, or -1 for one on each core.
    """
    try:
        import joblib

        from .._chemistry import fingerprint_batch
    except ModuleNotFoundError as error:
        message = "Fingerprints need RDKit and joblib: pip install 'jaxlinreg[chem]'"
        raise ModuleNotFoundError(message, name=error.name) from error

    if kind not in ("atom-pair", "morgan"):
        raise ValueError(f'Expected a kind of "atom-pair" or "morgan"; got {kind!r}.')
    if distinct not in ("isomer", "inchi", True, False):
        raise ValueError(f'Expected "isomer", "inchi", True or False for distinct; got {distinct!r}.')

    texts = _texts(smiles, "SMILES")
    n_bits = as_count(n_bits, "n_bits", 8)
    if len(texts) * n_bits > MAX_ENTRIES:
        raise ValueError(f"{len(texts):,} × {n_bits:,} bits is over the limit of {MAX_ENTRIES:,}. Write them in parts.")
    n_workers = max(min(joblib.effective_n_jobs(n_jobs), len(texts) // _LEAST_PER_WORKER), 1)
    batches = [slice(start, start + _BATCH) for start in range(0, len(texts), _BATCH)]
    bits = np.zeros((len(texts), n_bits), np.uint8)
    is_molecule = np.zeros(len(texts), bool)
    with stage("Fingerprints", len(texts)):
        # RDKit holds the interpreter's lock, so the workers are processes.
        results = joblib.Parallel(n_workers, return_as="generator")(
            joblib.delayed(fingerprint_batch)(texts[rows], kind, n_bits, distinct) for rows in batches
        )
        for rows, result in zip(batches, results, strict=True):
            bits[rows], is_molecule[rows] = result
            tick(min(rows.stop, len(texts)))
    if bad := np.flatnonzero(~is_molecule).tolist():
        shown = repr(texts[bad[0]][:100])
        others = f" Nor are rows {bad[1:20]}, of {len(bad):,} in all." * (len(bad) > 1)
        message = f"Row {bad[0]} of the SMILES, {shown}, is not a molecule. Correct it or remove it."
        raise RowError(message + others, bad, f"{shown} is not a molecule")
    _warn_of_merged(texts, bits)
    return bits


def _warn_of_merged(texts: list[str], bits: np.ndarray) -> None:
    from .._chemistry import are_one_molecule

    firsts: dict[bytes, str] = {}
    pairs = {
        (firsts.setdefault(row.tobytes(), text), text) for row, text in zip(np.packbits(bits, 1), texts, strict=True)
    }
    if merged := sorted(pair for pair in pairs if pair[0] != pair[1] and not are_one_molecule(*pair)):
        warn(
            f"{len(merged):,} molecules get the same bits as a different one, such as {merged[0][1][:100]!r} and "
            f"{merged[0][0][:100]!r}, so a model cannot tell them apart. Leave distinct out, or pass more n_bits.",
            AssumptionWarning,
        )
