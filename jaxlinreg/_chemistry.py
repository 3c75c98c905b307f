"""Turn SMILES strings into fingerprints with RDKit, for `tables.fingerprints`.

A fingerprint hashes a molecule's fragments to bits, so different molecules can get the same one. To tell them apart, a
few more bits are hashed from an *identifier*: a text that does not depend on how the SMILES was spelt. It is the InChI,
which is IUPAC's standard identifier, or RDKit's canonical SMILES, or its CXSMILES, which is SMILES with extensions.

Worker processes import this module, so it does not import JAX.
"""

import hashlib
import itertools
import re

import numpy as np
from rdkit import Chem, rdBase
from rdkit.Chem import rdFingerprintGenerator

# An attachment point, which SMILES writes as *, is a dummy atom where a fragment joins something else.
_ATTACHMENT_POINT = Chem.MolFromSmarts("[#0]")
# InChI cannot write an attachment point, so rutherfordium, which no real sample contains, stands in for it.
_STAND_IN_ATOMIC_NUMBER = 104
# InChI leaves out these shapes of a stereocentre, which are those of metal complexes.
_COORDINATION_SHAPES = ("CHI_SQUAREPLANAR", "CHI_TRIGONALBIPYRAMIDAL", "CHI_OCTAHEDRAL")
# A SMILES is printable ASCII with no space. The extensions of CXSMILES may follow it, between bars.
_SMILES_SYNTAX = re.compile(r"[!-~]+( +\|[ -~]*\|)?")
# A SMILES needs one of these marks to write a coordination shape, an extension or an attachment point. They are
# @SP, @TB or @OH for the shapes, | for an extension, and * or #0 for an attachment point.
_MARKS_BEYOND_INCHI = re.compile(r"@[STO]|\||\*|#0")


def fingerprint_batch(texts: list[str], kind: str, n_bits: int, distinct: bool | str) -> tuple[np.ndarray, np.ndarray]:
    """Return the bits that `tables.fingerprints` describes, (n, n_bits), and which texts are molecules, (n,).

    There are n texts, and the row of a text that is not a molecule is all zeros. `kind` is "morgan" or "atom-pair".
    `distinct` chooses the identifier, as in `_identifier`, or is False to hash none.
    """
    # A fragment is an atom's surroundings out to two bonds (as in ECFP4), or two atoms that are 1 to 3 bonds apart.
    if kind == "morgan":
        generator = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=n_bits)
    else:
        generator = rdFingerprintGenerator.GetAtomPairGenerator(minDistance=1, maxDistance=3, fpSize=n_bits)
    bits = np.zeros((len(texts), n_bits), np.uint8)
    is_molecule = np.zeros(len(texts), bool)
    with rdBase.BlockLogs():
        for row, text in enumerate(texts):
            # RDKit would stop at a space or at a character that it does not know, and take the rest for a name.
            molecule = Chem.MolFromSmiles(text) if _SMILES_SYNTAX.fullmatch(text) else None
            if molecule is None:
                continue
            is_molecule[row] = True
            bits[row] = generator.GetFingerprintAsNumPy(molecule)
            if distinct:
                # The digest is read as four 32-bit integers, and each sets one bit.
                digest = hashlib.blake2s(_identifier(molecule, text, distinct).encode(), digest_size=16).digest()
                bits[row, np.frombuffer(digest, "<u4") % n_bits] = 1
    return bits, is_molecule


def are_one_molecule(first: str, second: str) -> bool:
    """Say whether two SMILES, which must both be valid, describe the same molecule."""
    with rdBase.BlockLogs():
        return _canonical_cxsmiles(Chem.MolFromSmiles(first)) == _canonical_cxsmiles(Chem.MolFromSmiles(second))


def _identifier(molecule: Chem.Mol, smiles: str, distinct: bool | str) -> str:
    """Return the kind of identifier that `distinct` asks for: "isomer", "inchi", or True for canonical SMILES."""
    if distinct == "isomer":
        return _isomer_identifier(molecule, smiles)
    if distinct == "inchi":
        return _inchi(molecule)
    return Chem.MolToSmiles(molecule)


def _inchi(molecule: Chem.Mol) -> str:
    """Write the InChI with hydrogens and metals where they are drawn, so that tautomers and complexes differ.

    Return "" if InChI cannot describe the molecule.
    """
    molecule = Chem.Mol(molecule)
    for (position,) in molecule.GetSubstructMatches(_ATTACHMENT_POINT, maxMatches=molecule.GetNumAtoms()):
        molecule.GetAtomWithIdx(position).SetAtomicNum(_STAND_IN_ATOMIC_NUMBER)
    return Chem.MolToInchi(molecule, options="-FixedH -RecMet -LargeMolecules", logLevel=None)


def _isomer_identifier(molecule: Chem.Mol, smiles: str) -> str:
    """Return an identifier that tells isomers apart, and does not depend on how the SMILES was written.

    The InChI is preferred, since it does not depend on RDKit's version. Where InChI fails, or is known to drop part of
    the structure, the identifier is the canonical CXSMILES.
    """
    # Walking over the atoms is slow, so the text is searched first.
    if _MARKS_BEYOND_INCHI.search(smiles) and _has_more_than_inchi_holds(molecule):
        return _canonical_cxsmiles(molecule)
    inchi = _inchi(molecule)
    if not inchi:  # The molecule has a kind of bond that InChI lacks, such as a dative one.
        return _canonical_cxsmiles(molecule)
    return inchi


def _has_more_than_inchi_holds(molecule: Chem.Mol) -> bool:
    """Say whether the molecule has something that InChI would silently drop.

    It looks for a coordination shape, relative stereochemistry such as a racemate's, an atropisomeric bond, or
    attachment points with different numbers.
    """
    atoms = list(molecule.GetAtoms())
    return (
        any(atom.GetChiralTag().name in _COORDINATION_SHAPES for atom in atoms)
        or any(group.GetGroupType().name != "STEREO_ABSOLUTE" for group in molecule.GetStereoGroups())
        or any(bond.GetStereo().name.startswith("STEREOATROP") for bond in molecule.GetBonds())
        or len({atom.GetAtomMapNum() for atom in atoms if atom.GetAtomicNum() == 0}) > 1
    )


def _canonical_cxsmiles(molecule: Chem.Mol) -> str:
    """Write RDKit's canonical SMILES, with the extensions for racemates, atropisomers and dative bonds.

    RDKit writes one complex in several ways if some of its ligands are alike. Numbering the donor atoms, which are
    bonded to the metal, breaks those ties. The lexicographically first text over all such numberings does not depend on
    how the complex was spelt. If there are several metal centres, only one is numbered at a time.
    """
    molecule = Chem.Mol(molecule)
    for atom in molecule.GetAtoms():
        if atom.GetAtomicNum():  # Only an attachment point's map number is part of the structure.
            atom.SetAtomMapNum(0)
    fields = Chem.CXSmilesFields
    extensions = fields.CX_ENHANCEDSTEREO | fields.CX_BOND_ATROPISOMER | fields.CX_COORDINATE_BONDS

    def write_numbered(donors: tuple[int, ...]) -> str:
        numbered = Chem.Mol(molecule)
        for number, position in enumerate(donors, 1):
            atom = numbered.GetAtomWithIdx(position)
            # The last digit numbers the donor, and those before it keep the number of an attachment point.
            atom.SetAtomMapNum(10 * atom.GetAtomMapNum() + number)
        return Chem.MolToCXSmiles(numbered, Chem.SmilesWriteParams(), extensions)

    return min(map(write_numbered, _donor_orders(molecule)))


def _donor_orders(molecule: Chem.Mol) -> list[tuple[int, ...]]:
    """Return each order of a metal centre's neighbours, its donor atoms, that sorts them by RDKit's canonical rank.

    A metal centre is an atom with one of the `_COORDINATION_SHAPES`, and an order is a tuple of atoms' positions.
    Donors that are alike have equal ranks, and so give several orders. The orders of all the centres are in one list.
    With no metal centre, the list holds one empty order.
    """
    ranks = list(Chem.CanonicalRankAtoms(molecule, breakTies=False, includeChirality=False))
    orders: list[tuple[int, ...]] = []
    for centre in molecule.GetAtoms():
        if centre.GetChiralTag().name not in _COORDINATION_SHAPES:
            continue
        for donors in itertools.permutations(atom.GetIdx() for atom in centre.GetNeighbors()):
            if all(ranks[first] <= ranks[second] for first, second in itertools.pairwise(donors)):
                orders.append(donors)
    return orders if orders else [()]
