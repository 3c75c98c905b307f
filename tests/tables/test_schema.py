"""Names and levels: every belief reads inputs and outputs by its own."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import jaxlinreg as jlr
from jaxlinreg.basis import Encoded, Identity, Linear
from jaxlinreg.criteria import ExpectedImprovement, Requirement
from jaxlinreg.tables import Schema, already_run, fingerprints, sites

from .. import reference
from ..problems import POOL, Y, bowl, suggested
from ..reference import close

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")

FRAME = pd.DataFrame({"heat": [60.0, 70, 80, 90], "base": ["K", "Na", "Li", "K"], "dose": [0.5, 1.0, 1.0, 0.5]})
ENCODED = [[60, 0, 0.5], [70, 2, 1], [80, 1, 1], [90, 0, 0.5]]


def line_on(frame, y, **options):
    schema = Schema.of(frame, **options)
    levels = {column: schema.codes[column] for column in schema.categories}
    return jlr.condition(jlr.Model(Encoded(Linear(1.0, levels), schema), beta=100.0), frame, y)


def test_every_form_of_a_table_reads_alike():
    schema, shuffled = Schema.of(FRAME.astype({"dose": "category"})), FRAME[["dose", "base", "heat"]]
    assert schema.levels == (None, ("K", "Li", "Na"), ("0.5", "1"))
    tables = (
        shuffled,
        shuffled.astype(object),
        shuffled.to_dict("list"),
        shuffled.to_dict("records"),
        pa.table(shuffled),
    )
    for table in (*tables, FRAME.to_numpy(), FRAME.to_numpy().tolist(), np.array(ENCODED)):
        assert schema.encode(table).tolist() == ENCODED
    assert schema.encode(shuffled.iloc[1]).tolist() == schema.encode(dict(shuffled.iloc[1])).tolist() == ENCODED[1:2]
    assert Schema.of(pa.table({"n": pa.array([3, 5]).dictionary_encode()})).levels == (("3", "5"),)


@pytest.mark.slow
def test_levels_that_are_numbers_read_the_same_from_an_array():
    for values in (np.arange(12), 2**60 + np.arange(12)):
        frame = pd.DataFrame({"c": pd.Categorical(values)})
        for belief in (line_on(frame, np.arange(12.0)), line_on(values, np.arange(12.0), categorical=[0])):
            np.testing.assert_allclose(jlr.predict(belief, values).mean - 0, np.arange(12) - 5.5, atol=0.1)
            close(jlr.stream.score(belief, values, chunk_size=5), jlr.score(belief, frame))


def test_a_series_is_one_row_matched_by_name():
    belief, row = line_on(FRAME[:3], [1.0, 2.0, 3.0]), FRAME.iloc[2][["dose", "heat", "base"]]
    close(jlr.condition(belief, row, 5.0).mean, jlr.condition(belief, FRAME[2:3], [5.0]).mean, 100)
    close(jlr.predict(belief, row).mean, jlr.predict(belief, FRAME[2:3]).mean)


def test_a_requirement_reads_by_its_own_names_and_levels():
    belief = line_on(FRAME, [1.0, 2.0, 3.0, 4.0])
    other = pd.concat([FRAME, FRAME[:1].assign(base="Cs")])[["dose", "base", "heat"]]
    limit = Requirement(line_on(other, [0.0, 1.0, -1.0, 0.1, 0.0]), below=0.1)
    plain, weighted = (
        jlr.score(belief, FRAME, criterion=ExpectedImprovement(0.0, requiring=own)) for own in ([], [limit])
    )
    close(weighted, np.asarray(plain) * np.exp(limit.log_chance(FRAME)), 100)
    with pytest.raises(ValueError, match=r"needs the columns \['dose'\]"):
        jlr.score(
            line_on(FRAME[["heat", "base"]], np.ones(4)), FRAME, criterion=ExpectedImprovement(0, requiring=[limit])
        )


@pytest.mark.parametrize("names", [("p", "q"), (1, 0)])
def test_outputs_are_matched_by_name(names):
    x, y = np.arange(4.0), pd.DataFrame({names[0]: [1.0, 2, 3, 4], names[1]: [0.0, -5, np.nan, -15]})
    both = jlr.Separate((jlr.Model(Identity(), beta=1e3),) * 2, tuple(map(str, names)), 0)
    swapped = y[list(names[::-1])]
    for belief in (
        jlr.condition(both, x, swapped),
        jlr.stream.condition(both, x, swapped),
        jlr.stream.condition(both, [(x, swapped)]),
    ):
        close([part.mean[0] for part in belief.outputs], [20 / 14, -5], 10)
    with pytest.raises(ValueError, match="lacks the outputs"):
        jlr.condition(both, x, y.rename(columns={names[0]: "other"}))


@pytest.mark.parametrize("name", ["mask", "cost", "noise_scale"])
def test_a_series_in_another_order_than_the_pool_is_matched_by_its_index(name):
    values = {"mask": [True, False, False, False], "cost": [1e-9, 1, 1, 1], "noise_scale": [1e-9, 1, 1, 1]}[name]
    series = pd.Series(values, index=[1, 3, 2, 0])
    picked = jlr.select(jlr.Model(Identity()), FRAME[["heat"]], 1, criterion=jlr.criteria.DOptimal(), **{name: series})
    assert picked.indices.tolist() == [1]


def test_terms_of_a_table_read_later_tables_by_name():
    terms = jlr.design.Terms(FRAME, "linear")
    by_position = jlr.design.Terms(ENCODED, "linear", levels={1: ["K", "Li", "Na"]})
    assert terms.labels() == ["constant", "heat", "base", "dose"]
    close(terms(FRAME[["dose", "base", "heat"]]), by_position.matrix(ENCODED))


def test_a_sparse_pool_gives_the_dense_result_and_is_never_dense_whole(rng, monkeypatch):
    pool = (rng.normal(size=(300, 4)) * (rng.random((300, 4)) < 0.5)).astype(np.float32)
    belief, sizes, toarray = (
        jlr.condition(jlr.Model(Identity()), sparse.csc_array(pool[:9]), pool[:9, 0]),
        [],
        sparse.csr_array.toarray,
    )
    monkeypatch.setattr(sparse.csr_array, "toarray", lambda self: sizes.append(self.shape[0]) or toarray(self))
    monkeypatch.setattr("jaxlinreg._arrays.passes.MAX_CHUNK_ROWS", 20)
    monkeypatch.setattr("jaxlinreg._arrays.sources._BLOCK_ENTRIES", 200)
    precision = np.eye(4) + pool[:9].astype(float).T @ pool[:9]
    reference.assert_greedy(jlr.select(belief, sparse.csr_array(pool), 6), pool, precision, 1)
    close(jlr.predict(belief, sparse.csr_array(pool)).latent_variance, reference.variances(pool, precision))
    assert 0 < max(sizes) < 150


def test_sites_are_categories_and_a_sequence_of_another_length_is_named():
    assert Schema.of(sites(pd.Series(["AC-", " AGT"]))).levels == (("A",), ("C", "G"), ("-", "T"))
    with pytest.raises(ValueError, match="Row 0 of the sequences has 2 letters, where most have 3"):
        sites(["AC", "ACG", "ACT"])
    with pytest.raises(ValueError, match="Row 1 of the sequences is empty"):
        sites(["AC", None])


def test_fingerprints_equal_a_published_screens_and_a_bad_smiles_is_named():
    smiles = pd.read_csv(reference.shared("data/docking_10k.csv.gz"), nrows=50).iloc[:, 0]
    with np.load(reference.shared("data/docking_10k.npz")) as file:
        np.testing.assert_array_equal(fingerprints(smiles, distinct=False), np.unpackbits(file["bits"][:50], axis=1))
    for bad in ("C1CC", "CC O"):
        with pytest.raises(ValueError, match=f"Row 1 of the SMILES, '{bad}', is not a molecule"):
            fingerprints(["CCO", bad], kind="morgan")


def test_gaps_and_dates_are_the_same_in_every_form():
    codes = Schema.of(table := pa.table({"a": pa.array(["x", None, "y"]).dictionary_encode()})).encode(table)
    np.testing.assert_array_equal(codes.ravel(), [0, np.nan, 1])
    days = pd.Series(pd.to_datetime(["2020-01-01", None, "2020-01-02 03:00"], format="mixed"))
    schema = Schema.of(days.astype("datetime64[s]").to_frame("day"), categorical=["day"])
    for form in (days.astype("datetime64[us]"), days.astype(object)):
        np.testing.assert_array_equal(schema.encode(form.to_frame("day")).ravel(), [0, np.nan, 1])


@pytest.mark.slow
def test_odd_columns_are_read_or_refused_by_name():
    with pytest.raises(jlr.diagnostics.RowError, match="Row 1 of x has no vector of 2"):
        jlr.fit(pd.DataFrame({"v": [[1.0, 2.0], [3.0]]}), [1, 2])
    assert Schema.of(pd.Series([3, 5, 3], dtype="category")).levels == (("3", "5"),)
    assert suggested(pool=sparse.dok_array(POOL)).indices.tolist() == suggested().indices.tolist()
    flags = pd.Series(pd.array([None, *(Y[1:] > 2.5)], "boolean"))
    assert np.median(bowl(suggested(y=flags, aim="maximize").x)) > 2.5


def test_runs_are_found_despite_gaps_and_the_order_of_columns():
    pool = pd.DataFrame({"u": [1.0, np.nan, 3.0, 3.0], "v": [4.0, 5.0, 6.0, 6.0], "kind": list("aabc")})
    assert already_run(pool, pool[1:3][["kind", "v", "u"]]).tolist() == [False, True, True, False]
    assert already_run(pool[["u", "v"]].to_numpy(), [[1, 4], [np.nan, 9]]).tolist() == [True, False, False, False]


def test_an_unseen_text_is_not_taken_for_the_level_minus_one():
    schema = Schema.of({"setting": [-1, 0, 1]}, categorical=["setting"])
    with pytest.warns(jlr.AssumptionWarning, match="high"):
        known, unseen = np.asarray(schema.encode({"setting": ["-1", "high"]}))[:, 0]
    assert known == -1 and unseen not in (-1, 0, 1)
