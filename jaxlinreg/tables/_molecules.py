"""Molecules and aligned sequences as inputs."""

import hashlib
import itertools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from .._runtime.errors import AssumptionWarning, RowError, warn
from .._runtime.inputs import as_count
from .._runtime.progress import stage, tick
from ._cells import columns_of, has_names, spelling

if TYPE_CHECKING:
    from rdkit.Chem import Mol

MAX_ENTRIES = 2**33
# InChI cannot write an attachment point, so an element that no sample holds stands for it.
_STAND_IN = 104
# The shapes of a stereocentre that InChI leaves out.
_COORDINATION_SHAPES = ("CHI_SQUAREPLANAR", "CHI_TRIGONALBIPYRAMIDAL", "CHI_OCTAHEDRAL")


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
    smiles: Iterable[str], *, kind: str = "atom-pair", n_bits: int = 2048, distinct: bool | str = "isomer"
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
    """
    try:
        from rdkit import Chem, rdBase
        from rdkit.Chem import rdFingerprintGenerator as generators
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("Fingerprints need RDKit: pip install 'jaxlinreg[chem]'", name="rdkit") from error

    if kind not in ("atom-pair", "morgan"):
        raise ValueError(f'Expected a kind of "atom-pair" or "morgan"; got {kind!r}.')
    if distinct not in ("isomer", "inchi", True, False):
        raise ValueError(f'Expected "isomer", "inchi", True or False for distinct; got {distinct!r}.')

    def name_of(molecule: "Mol", text: str) -> str:
        if distinct == "isomer":
            return _isomer_name(molecule, text)
        return _inchi(molecule) if distinct == "inchi" else Chem.MolToSmiles(molecule)

    texts = _texts(smiles, "SMILES")
    n_bits = as_count(n_bits, "n_bits", 8)
    if len(texts) * n_bits > MAX_ENTRIES:
        raise ValueError(f"{len(texts):,} × {n_bits:,} bits is over the limit of {MAX_ENTRIES:,}. Write them in parts.")
    if kind == "morgan":
        generator = generators.GetMorganGenerator(radius=2, fpSize=n_bits)
    else:
        generator = generators.GetAtomPairGenerator(minDistance=1, maxDistance=3, fpSize=n_bits)
    bits = np.zeros((len(texts), n_bits), np.uint8)
    bad = []
    with rdBase.BlockLogs(), stage("Fingerprints", len(texts)):
        for row, text in enumerate(texts):
            # RDKit would take whatever follows a space or a letter that it does not know for a name.
            molecule = Chem.MolFromSmiles(text) if re.fullmatch(r"[!-~]+( +\|[ -~]*\|)?", text) else None
            if molecule is None:
                bad.append(row)
                continue
            bits[row] = generator.GetFingerprintAsNumPy(molecule)
            if distinct:
                digest = hashlib.blake2s(name_of(molecule, text).encode(), digest_size=16).digest()
                bits[row, np.frombuffer(digest, "<u4") % n_bits] = 1
            tick()
        if bad:
            shown = repr(texts[bad[0]][:100])
            others = f" Nor are rows {bad[1:20]}, of {len(bad):,} in all." * (len(bad) > 1)
            message = f"Row {bad[0]} of the SMILES, {shown}, is not a molecule. Correct it or remove it."
            raise RowError(message + others, bad, f"{shown} is not a molecule")
        _warn_of_merged(texts, bits)
    return bits


def _inchi(molecule: "Mol") -> str:
    """With hydrogens and metals where they are drawn, so that tautomers and complexes differ too."""
    from rdkit import Chem

    molecule = Chem.Mol(molecule)
    for (position,) in molecule.GetSubstructMatches(Chem.MolFromSmarts("[#0]"), maxMatches=molecule.GetNumAtoms()):
        molecule.GetAtomWithIdx(position).SetAtomicNum(_STAND_IN)
    return Chem.MolToInchi(molecule, options="-FixedH -RecMet -LargeMolecules", logLevel=None)


def _isomer_name(molecule: "Mol", smiles: str) -> str:
    """A name that all spellings of a molecule share, and no other molecule has.

    InChI comes first, since it does not depend on RDKit's version. It is empty for a bond that InChI lacks.
    """
    # Walking over the atoms is slow, and each of those features needs one of these marks.
    if re.search(r"@[STO]|\||\*|#0", smiles) and _has_more_than_inchi_holds(molecule):
        return _canonical_cxsmiles(molecule)
    return _inchi(molecule) or _canonical_cxsmiles(molecule)


def _has_more_than_inchi_holds(molecule: "Mol") -> bool:
    """Whether the molecule has a feature that InChI would drop without a word."""
    atoms = list(molecule.GetAtoms())
    return (
        any(atom.GetChiralTag().name in _COORDINATION_SHAPES for atom in atoms)
        or any(group.GetGroupType().name != "STEREO_ABSOLUTE" for group in molecule.GetStereoGroups())
        or any(bond.GetStereo().name.startswith("STEREOATROP") for bond in molecule.GetBonds())
        or len({atom.GetAtomMapNum() for atom in atoms if atom.GetAtomicNum() == 0}) > 1
    )


def _canonical_cxsmiles(molecule: "Mol") -> str:
    """RDKit's canonical SMILES, with the extensions for racemates, atropisomers and dative bonds.

    RDKit writes one complex in several ways if some of its ligands are alike. Numbering the donor atoms breaks those
    ties, and the least text over all such numberings does not depend on how the complex was spelt.
    """
    from rdkit import Chem

    molecule = Chem.Mol(molecule)
    for atom in molecule.GetAtoms():
        if atom.GetAtomicNum():  # only an attachment point's number is part of the structure
            atom.SetAtomMapNum(0)
    ranks = list(Chem.CanonicalRankAtoms(molecule, breakTies=False, includeChirality=False))
    numberings = [
        donors
        for centre in molecule.GetAtoms()
        if centre.GetChiralTag().name in _COORDINATION_SHAPES
        for donors in itertools.permutations(atom.GetIdx() for atom in centre.GetNeighbors())
        if all(ranks[first] <= ranks[second] for first, second in itertools.pairwise(donors))
    ]
    fields = Chem.CXSmilesFields
    extensions = fields.CX_ENHANCEDSTEREO | fields.CX_BOND_ATROPISOMER | fields.CX_COORDINATE_BONDS

    def written(donors: tuple[int, ...]) -> str:
        numbered = Chem.Mol(molecule)
        for number, position in enumerate(donors, 1):
            atom = numbered.GetAtomWithIdx(position)
            atom.SetAtomMapNum(10 * atom.GetAtomMapNum() + number)  # an attachment point keeps its own number too
        return Chem.MolToCXSmiles(numbered, Chem.SmilesWriteParams(), extensions)

    return min(map(written, numberings or [()]))


def _warn_of_merged(texts: list[str], bits: np.ndarray) -> None:
    from rdkit import Chem

    def canonical(text: str) -> str:
        return _canonical_cxsmiles(Chem.MolFromSmiles(text))

    firsts: dict[bytes, str] = {}
    pairs = {
        (firsts.setdefault(row.tobytes(), text), text) for row, text in zip(np.packbits(bits, 1), texts, strict=True)
    }
    if merged := sorted(pair for pair in pairs if pair[0] != pair[1] and canonical(pair[0]) != canonical(pair[1])):
        warn(
            f"{len(merged):,} molecules get the same bits as a different one, such as {merged[0][1][:100]!r} and "
            f"{merged[0][0][:100]!r}, so a model cannot tell them apart. Leave distinct out, or pass more n_bits.",
            AssumptionWarning,
        )
