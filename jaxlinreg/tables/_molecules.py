"""Turn text into a model's inputs: aligned sequences into columns of letters, and molecules into fingerprints.

RDKit and joblib are optional, so they and `_chemistry` are imported only inside the functions that need them.
"""

from collections.abc import Iterable

import numpy as np

from .._arrays.inputs import as_count
from .._runtime.errors import AssumptionWarning, RowError, warn
from .._runtime.progress import stage, tick
from ._cells import columns_of, has_column_names, spelling

# One call returns at most this many bits. Each takes a byte, so that is 8 GiB.
MAX_ENTRIES = 2**33
# A worker process is handed this many molecules at a time.
_BATCH_SIZE = 256
# Starting a worker process pays off only if it gets at least this many molecules.
_LEAST_PER_WORKER = 2048


def _read_texts(values: Iterable[str], what: str) -> list[str]:
    """Return the stripped strings of a list, a column or a table of one column. Error messages call them `what`."""
    if isinstance(values, str):
        raise TypeError(f"Expected a list or a column of {what}; got one string.")
    if has_column_names(values) or getattr(values, "ndim", 1) == 2:
        columns = columns_of(values, what)
        if len(columns) != 1:
            raise ValueError(f"Expected one column of {what}; got {len(columns)}: {list(columns)[:10]}.")
        (values,) = columns.values()
    texts = list(values.to_pylist() if hasattr(values, "to_pylist") else values)
    for row, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            shown = repr(text) if spelling(text) else "empty"  # `spelling` gives "" for None, NaN and the like.
            problem = f"is {shown}; expected text"
            raise RowError(f"Row {row} of the {what} {problem}.", [row], problem)
    return [text.strip() for text in texts]


def sites(sequences: Iterable[str]) -> np.ndarray:
    """Split aligned sequences into a column of letters for each position, (n, length). To `fit` they are categorical.

    Args:
        sequences: n strings of one length, once stripped of surrounding spaces. They are case-sensitive.

    >>> jlr.tables.sites(["VDGV", "ADGA"]).tolist()
    [['V', 'D', 'G', 'V'], ['A', 'D', 'G', 'A']]
    """
    texts = _read_texts(sequences, "sequences")
    lengths = np.array([len(text) for text in texts], int)
    usual_length = int(np.bincount(lengths).argmax()) if texts else 1
    misaligned = np.flatnonzero(lengths != usual_length)
    if len(misaligned):
        row = misaligned[0]
        problem = f"has {lengths[row]} letters, where most have {usual_length}. Align them first, with - for a gap"
        raise RowError(f"Row {row} of the sequences {problem}.", misaligned, problem)
    # Viewing fixed-width strings as strings of one character splits them into letters.
    return np.array(texts, f"U{usual_length}").view("U1").reshape(len(texts), usual_length)


def fingerprints(
    smiles: Iterable[str],
    *,
    kind: str = "atom-pair",
    n_bits: int = 2048,
    distinct: bool | str = "isomer",
    n_jobs: int = -1,
) -> np.ndarray:
    """Return RDKit's hashed fingerprint of each molecule, (n, n_bits), with a byte of 0 or 1 for each bit.

    It needs the `chem` extra. It raises if a string is not a molecule, and warns if different molecules get the same
    fingerprint.

    Args:
        smiles: n SMILES strings.
        kind: "atom-pair", of atoms one to three bonds apart, or "morgan", of radius 2, which is like ECFP4.
        n_bits: the length of each fingerprint.
        distinct: which identifier is hashed to set four more of the n_bits, so that different molecules rarely collide.
            "isomer" is the molecule's InChI, a standard identifier, or its canonical CXSMILES where InChI cannot
            describe it: with dative bonds, a metal's geometry, a racemate, an atropisomer or numbered attachment
            points. "inchi" is always the InChI. True is always the canonical SMILES, which can change with RDKit's
            version. False sets no such bits, so mirror images, salts of different metals and chains of different
            lengths can get the same fingerprint.
        n_jobs: the maximum number of worker processes, or -1 for one on each core.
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

    texts = _read_texts(smiles, "SMILES")
    n_bits = as_count(n_bits, "n_bits", minimum=8)
    if len(texts) * n_bits > MAX_ENTRIES:
        raise ValueError(f"{len(texts):,} × {n_bits:,} bits is over the limit of {MAX_ENTRIES:,}. Do them in parts.")
    n_workers = max(min(joblib.effective_n_jobs(n_jobs), len(texts) // _LEAST_PER_WORKER), 1)
    batches = [slice(start, start + _BATCH_SIZE) for start in range(0, len(texts), _BATCH_SIZE)]
    bits = np.zeros((len(texts), n_bits), np.uint8)
    is_molecule = np.zeros(len(texts), bool)
    with stage("Fingerprints", total=len(texts)):  # `stage` and `tick` report progress, if anything is listening.
        # RDKit holds the GIL, so the workers are processes.
        results = joblib.Parallel(n_workers, return_as="generator")(
            joblib.delayed(fingerprint_batch)(texts[rows], kind, n_bits, distinct) for rows in batches
        )
        for rows, result in zip(batches, results, strict=True):
            bits[rows], is_molecule[rows] = result
            tick(done=min(rows.stop, len(texts)))
    _check_all_are_molecules(texts, is_molecule)
    _warn_of_collisions(texts, bits)
    return bits


def _check_all_are_molecules(texts: list[str], is_molecule: np.ndarray) -> None:
    """Raise if RDKit could not read some of the texts, and name their rows."""
    bad_rows = np.flatnonzero(~is_molecule).tolist()
    if not bad_rows:
        return
    shown = repr(texts[bad_rows[0]][:100])
    message = f"Row {bad_rows[0]} of the SMILES, {shown}, is not a molecule. Correct it or remove it."
    if len(bad_rows) > 1:
        message += f" Nor are rows {bad_rows[1:20]}, of {len(bad_rows):,} in all."
    raise RowError(message, bad_rows, f"{shown} is not a molecule")


def _warn_of_collisions(texts: list[str], bits: np.ndarray) -> None:
    """Warn if different molecules have the same fingerprint. Two spellings of one molecule do not count."""
    from .._chemistry import are_one_molecule

    # Each text is paired with the first one that has its fingerprint.
    first_texts: dict[bytes, str] = {}
    pairs = set()
    for packed, text in zip(np.packbits(bits, axis=1), texts, strict=True):
        first_text = first_texts.setdefault(packed.tobytes(), text)
        if text != first_text:
            pairs.add((first_text, text))
    collisions = sorted(pair for pair in pairs if not are_one_molecule(*pair))
    if collisions:
        first_text, later_text = collisions[0]
        warn(
            f"{len(collisions):,} molecules get the same bits as a different one, such as {later_text[:100]!r} and "
            f"{first_text[:100]!r}, so a model cannot tell them apart. Pass more n_bits, or leave out any distinct=.",
            AssumptionWarning,
        )
