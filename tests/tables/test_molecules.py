"""Molecules and sequences as inputs."""

import hashlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxlinreg as jlr
from jaxlinreg.tables import fingerprints, sites

from ..problems import TWINS

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")


def test_molecules_and_sequences_come_from_a_table_of_one_column():
    assert sites(pd.DataFrame({"seq": ["AC", "GT"]})).tolist() == [["A", "C"], ["G", "T"]]
    assert fingerprints(pa.table({"smiles": ["CCO"]}), n_bits=np.int64(512)).shape == (1, 512)
    with pytest.raises(ValueError, match="one column of sequences; got 2"):
        sites(pd.DataFrame({"seq": ["AC"], "name": ["GT"]}))


@pytest.mark.parametrize("kind", ["atom-pair", "morgan"])
def test_fingerprints_tell_molecules_apart_and_not_spellings(kind):
    different = [
        ("C[C@H](N)C(=O)O", "C[C@@H](N)C(=O)O"),
        ("CC(=O)[O-].[Na+]", "CC(=O)[O-].[K+]"),
        ("C/C=C/C", "C/C=C\\C"),
        ("C" * 12, "C" * 13),
        ("*[C@H](N)C", "*[C@@H](N)C"),
    ]
    alike = [("C[C@H](N)C(=O)O", "OC(=O)[C@@H](N)C"), ("c1ccccc1", "C1=CC=CC=C1"), ("[Na+].[Cl-]", "[Cl-].[Na+]")]
    for pair in different + alike:
        assert np.array_equal(*fingerprints(pair, kind=kind)) == (pair in alike), pair


def test_the_extra_bits_come_from_the_molecules_standard_name():
    expected = fingerprints(["OCC"], distinct=False)
    digest = hashlib.blake2s(b"InChI=1/C2H6O/c1-2-3/h3H,2H2,1H3", digest_size=16).digest()
    expected[0, np.frombuffer(digest, "<u4") % 2048] = 1
    np.testing.assert_array_equal(fingerprints(["OCC"]), expected)


@pytest.mark.parametrize("pair", TWINS)
def test_molecules_that_differ_are_told_apart_or_warned_of(pair):
    with pytest.warns(jlr.AssumptionWarning, match="same bits.*leave out any distinct"):
        fingerprints(pair, distinct=False)
    assert not np.array_equal(*fingerprints(pair))


def test_text_that_rdkit_would_cut_short_is_refused_in_every_row():
    with pytest.raises(jlr.diagnostics.RowError, match=r"Row 0 .* rows \[2, 3\]") as caught:
        fingerprints(["CC\tO", "CCO", "CCé", "C(C"])
    assert caught.value.rows == [0, 2, 3]


# Each list holds spellings of one substance. Around a square, SP1 puts the first and third neighbours opposite each
# other, SP2 the first and second, and SP3 the first and fourth.
ISOMERS = {
    "cisplatin": [
        "[NH3]->[Pt@SP1](<-[NH3])(Cl)Cl",
        "[NH3]->[Pt@SP3](<-[NH3])(Cl)Cl",
        "Cl[Pt@SP2](<-[NH3])(Cl)<-[NH3]",
    ],
    "transplatin": ["[NH3]->[Pt@SP2](<-[NH3])(Cl)Cl", "Cl[Pt@SP1](<-[NH3])(Cl)<-[NH3]"],
    "either platin": ["[NH3]->[Pt](<-[NH3])(Cl)Cl", "Cl[Pt](Cl)(<-[NH3])<-[NH3:4]"],
    "its palladium twin": ["[NH3]->[Pd](<-[NH3])(Cl)Cl"],
    "cis, with plain bonds": ["N[Pt@SP1](N)(Cl)Cl", "N[Pt@SP3](N)(Cl)Cl"],
    "trans, with plain bonds": ["N[Pt@SP2](N)(Cl)Cl"],
    "one octahedral isomer": ["F[Co@OH1](F)(F)(Cl)(Cl)Cl"],
    "the other": ["F[Co@OH1](F)(Cl)(F)(Cl)Cl"],
    "L-alanine": ["C[C@H](N)C(=O)O", "C[C@H](N)C(=O)O |a:1|", "C[C@H](N)C(=O)O |$methyl;;;;;$|"],
    "D-alanine": ["C[C@@H](N)C(=O)O"],
    "the racemate": ["C[C@H](N)C(=O)O |&1:1|", "C[C@@H](N)C(=O)O |&1:1|", "OC(=O)[C@H](N)C |&2:3|"],
    "one of the two": ["C[C@H](N)C(=O)O |o1:1|"],
    "an atropisomer": ["Cc1cccc(F)c1-c1c(C)cccc1Cl |wU:7.6|"],
    "its mirror image": ["Cc1cccc(F)c1-c1c(C)cccc1Cl |wD:7.6|"],
    "a linker": ["[*:1]CO[*:2]", "[*:2]OC[*:1]"],
    "that linker reversed": ["[*:2]CO[*:1]"],
}


@pytest.mark.filterwarnings("error::jaxlinreg.AssumptionWarning")
@pytest.mark.parametrize("kind", ["atom-pair", "morgan"])
def test_isomers_that_inchi_cannot_describe_get_bits_of_their_own(kind):
    names, spellings = zip(*((name, text) for name, texts in ISOMERS.items() for text in texts), strict=True)
    bits = fingerprints(spellings, kind=kind)
    np.testing.assert_array_equal((bits[:, None] == bits).all(2), np.equal.outer(names, names))


@pytest.mark.parametrize(
    ("form", "n_codes", "n_isomers"),
    [
        ("F[Pt@SP{}](F)(Cl)Cl", 3, 2),
        ("F[Co@OH{}](F)(F)(Cl)(Cl)Cl", 30, 2),
        ("F[Co@OH{}](F)(Cl)(Cl)(Br)Br", 30, 6),
        ("F[Co@OH{}](Cl)(Br)(I)(O)N", 30, 30),
        ("F[P@TB{}](F)(Cl)(Cl)Cl", 20, 3),
    ],
)
def test_a_complex_has_as_many_fingerprints_as_textbooks_give_it_isomers(form, n_codes, n_isomers):
    bits = fingerprints([form.format(code + 1) for code in range(n_codes)])
    assert len(np.unique(bits, axis=0)) == n_isomers


def test_inchi_alone_keeps_its_bits_and_warns_of_what_it_merges():
    for pair in (("cisplatin", "transplatin"), ("L-alanine", "the racemate")):
        with pytest.warns(jlr.AssumptionWarning, match="same bits"):
            assert np.array_equal(*fingerprints([ISOMERS[name][0] for name in pair], distinct="inchi"))
    ordinary = [text for pair in TWINS for text in pair]
    np.testing.assert_array_equal(fingerprints(ordinary), fingerprints(ordinary, distinct="inchi"))


@pytest.mark.slow
def test_worker_processes_keep_the_order_of_a_long_list_and_name_its_bad_rows():
    smiles = [f"[{1 + number // 30}CH3]{'C' * (number % 30)}O" for number in range(4200)]
    bits = fingerprints(smiles, n_jobs=2)
    for row in (0, 255, 256, 2100, 4199):
        np.testing.assert_array_equal(bits[row], fingerprints([smiles[row]])[0])
    smiles[300] = smiles[4100] = "C1C"
    with pytest.raises(ValueError, match=r"Row 300 .* Nor are rows \[4100\]"):
        fingerprints(smiles, n_jobs=2)
