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
    with pytest.warns(jlr.AssumptionWarning, match="same bits.*Leave distinct out"):
        fingerprints(pair, distinct=False)
    assert not np.array_equal(*fingerprints(pair))


def test_text_that_rdkit_would_cut_short_is_refused_in_every_row():
    with pytest.raises(jlr.diagnostics.RowError, match=r"Row 0 .* rows \[2, 3\]") as caught:
        fingerprints(["CC\tO", "CCO", "CCé", "C(C"])
    assert caught.value.rows == [0, 2, 3]
