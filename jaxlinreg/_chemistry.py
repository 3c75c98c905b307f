"""Turns SMILES into fingerprints with RDKit. Worker processes import this module, so it does not import JAX."""

import hashlib
import itertools
import re

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdFingerprintGenerator

_ATTACHMENT_POINT = Chem.MolFromSmarts("[#0]")
# InChI cannot write an attachment point, so an element that no sample holds stands for it.
_STAND_IN = 104
# The shapes of a stereocentre that InChI leaves out.
_COORDINATION_SHAPES = ("CHI_SQUAREPLANAR", "CHI_TRIGONALBIPYRAMIDAL", "CHI_OCTAHEDRAL")


def fingerprint_batch(texts: list[str], kind: str, n_bits: int, distinct: bool | str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bits that `tables.fingerprints` describes, (n, n_bits), and which texts are molecules, (n,)."""
    if kind == "morgan":
        generator = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=n_bits)
    else:
        generator = rdFingerprintGenerator.GetAtomPairGenerator(minDistance=1, maxDistance=3, fpSize=n_bits)
    bits = np.zeros((len(texts), n_bits), np.uint8)
    is_molecule = np.zeros(len(texts), bool)
    with rdBase.BlockLogs():
        for row, text in enumerate(texts):
            # RDKit would take whatever follows a space or a letter that it does not know for a name.
            molecule = Chem.MolFromSmiles(text) if re.fullmatch(r"[!-~]+( +\|[ -~]*\|)?", text) else None
            if molecule is None:
                continue
            is_molecule[row] = True
            bits[row] = generator.GetFingerprintAsNumPy(molecule)
            if distinct:
                digest = hashlib.blake2s(_name(molecule, text, distinct).encode(), digest_size=16).digest()
                bits[row, np.frombuffer(digest, "<u4") % n_bits] = 1
    return bits, is_molecule


def are_one_molecule(first: str, second: str) -> bool:
    """Says whether two SMILES spell the same molecule."""
    with rdBase.BlockLogs():
        return _canonical_cxsmiles(Chem.MolFromSmiles(first)) == _canonical_cxsmiles(Chem.MolFromSmiles(second))


def _name(molecule: Chem.Mol, smiles: str, distinct: bool | str) -> str:
    if distinct == "isomer":
        return _isomer_name(molecule, smiles)
    return _inchi(molecule) if distinct == "inchi" else Chem.MolToSmiles(molecule)


def _inchi(molecule: Chem.Mol) -> str:
    """Write the InChI with hydrogens and metals where they are drawn, so that tautomers and complexes differ."""
    molecule = Chem.Mol(molecule)
    for (position,) in molecule.GetSubstructMatches(_ATTACHMENT_POINT, maxMatches=molecule.GetNumAtoms()):
        molecule.GetAtomWithIdx(position).SetAtomicNum(_STAND_IN)
    return Chem.MolToInchi(molecule, options="-FixedH -RecMet -LargeMolecules", logLevel=None)


def _isomer_name(molecule: Chem.Mol, smiles: str) -> str:
    """Return a name that all spellings of a molecule share, and no other molecule has.

    InChI comes first, since it does not depend on RDKit's version. It is empty for a bond that InChI lacks.
    """
    # Walking over the atoms is slow, and each of those features needs one of these marks.
    if re.search(r"@[STO]|\||\*|#0", smiles) and _has_more_than_inchi_holds(molecule):
        return _canonical_cxsmiles(molecule)
    return _inchi(molecule) or _canonical_cxsmiles(molecule)


def _has_more_than_inchi_holds(molecule: Chem.Mol) -> bool:
    """Say whether the molecule has a feature that InChI would drop without a word."""
    atoms = list(molecule.GetAtoms())
    return (
        any(atom.GetChiralTag().name in _COORDINATION_SHAPES for atom in atoms)
        or any(group.GetGroupType().name != "STEREO_ABSOLUTE" for group in molecule.GetStereoGroups())
        or any(bond.GetStereo().name.startswith("STEREOATROP") for bond in molecule.GetBonds())
        or len({atom.GetAtomMapNum() for atom in atoms if atom.GetAtomicNum() == 0}) > 1
    )


def _canonical_cxsmiles(molecule: Chem.Mol) -> str:
    """Write RDKit's canonical SMILES, with the extensions for racemates, atropisomers and dative bonds.

    RDKit writes one complex in several ways if some of its ligands are alike. Numbering the donor atoms breaks those
    ties, and the least text over all such numberings does not depend on how the complex was spelt.
    """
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
