"""Tables in Python: rows matched by index, and cells that could be misread."""

import datetime

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import jaxlinreg as jlr
from jaxlinreg.tables import Schema

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.random((40, 2)), columns=["u", "v"])
Y = np.sin(4 * X.u) + X.v + 0.05 * RNG.normal(size=40)
POOL = pd.DataFrame(RNG.random((200, 2)), columns=["u", "v"])
WEIGHTS = pd.Series(RNG.uniform(0.5, 2, 40))
LINE = jlr.Model(jlr.basis.Polynomial(1), beta=30.0)


def shuffled(table):
    return table.sample(frac=1, random_state=1)


def two_outputs():
    return jlr.fit(X, {"a": Y, "b": -Y}, model="linear")


PAIRED = {
    "fit": lambda y, w: jlr.predict(jlr.fit(X, y, noise=w / 20), POOL).mean,
    "fit to a dict": lambda y, w: jlr.predict(jlr.fit({"u": X.u, "w": w}, {"a": Y, "b": y}), X.assign(w=1)).mean,
    "suggest": lambda y, w: jlr.suggest(X, y, POOL, 3, aim="maximize", noise=w / 20).prediction,
    "condition": lambda y, w: jlr.condition(LINE, X, y, sample_weight=w, noise_scale=w**2).mean,
    "several": lambda y, w: jlr.log_evidence(two_outputs(), X, {"b": -y, "a": y.where(y > 0.5)}, sample_weight=w),
    "classes": lambda y, w: jlr.predict_mean(jlr.condition(jlr.fit(X, Y > 1, classes=True), X, y > 1), X),
    "leave_one_out": lambda y, w: jlr.leave_one_out(LINE, X, y, noise_scale=w).mean,
    "least_squares": lambda y, w: jlr.least_squares(LINE.basis, X, y, sample_weight=w).weights,
    "stream": lambda y, w: jlr.stream.condition(LINE, X, y, sample_weight=w).mean,
    "batches": lambda y, w: jlr.stream.condition(LINE, [(X, y, w)]).mean,
    "effects": lambda y, w: jlr.diagnostics.effects(jlr.design.Terms(X, "linear"), X, y, noise_scale=w).estimates,
    "findings": lambda y, w: jlr.diagnostics.findings(jlr.condition(LINE, X, Y), X, y, noise_scale=w).left_out,
    "backtest": lambda y, w: jlr.diagnostics.backtest(
        jax.random.key(0), jlr.fit, X, y, initial=10, batch_size=2, rounds=1, repeats=2, criteria=["learn"]
    ).errors["random"],
}


@pytest.mark.parametrize("call", PAIRED)
@pytest.mark.long
def test_labels_are_matched_to_a_frame_by_index(call):
    np.testing.assert_array_equal(PAIRED[call](shuffled(Y), shuffled(WEIGHTS)), PAIRED[call](Y, WEIGHTS))


@pytest.mark.parametrize("pick", [jlr.select, jlr.stream.select, lambda _, *a, **k: jlr.suggest(X, Y, *a, **k)])
@pytest.mark.slow
def test_masks_costs_and_groups_are_matched_to_a_pool_by_index(pick):
    about = {"mask": POOL.u < 0.5, "cost": 1.0 + 99 * (POOL.v > 0.5), "groups": POOL.u // 0.1}
    about = {name: shuffled(column) for name, column in about.items()}
    picks = POOL.iloc[np.asarray(pick(LINE, POOL, 10, budget=6, per_group=2, **about).indices)]
    assert len(picks) == 6 and (picks < 0.5).all(axis=None) and (picks.u // 0.1).value_counts().max() <= 2


def test_indexes_that_cannot_be_matched_are_refused_and_unrelated_ones_go_by_position():
    for x, y in ((X[5:30], Y[10:35]), (X.set_axis(X.index // 2), shuffled(Y.set_axis(Y.index // 2)))):
        with pytest.raises(ValueError, match="do not pair their rows one to one.*to_numpy"):
            jlr.condition(LINE, x, y)
    expected = jlr.condition(LINE, X[5:30].to_numpy(), Y[5:30].to_numpy()).mean
    for y in (Y[5:30].reset_index(drop=True), Y[5:30].rename(index=str)):
        np.testing.assert_array_equal(jlr.condition(LINE, X[5:30], y).mean, expected)


@pytest.mark.parametrize("form", ["{:.3f}", "{:.1e}", "{:.0%}", "{:,.0f}"])
@pytest.mark.parametrize("stray", [None, "n/a"])
def test_numbers_held_as_text_are_refused_unless_they_are_called_levels(form, stray):
    cells = [form.format(1e4 * value) for value in X.u]
    cells[7] = stray or cells[7]
    with pytest.raises(jlr.diagnostics.RowError, match=r"look like numbers.*categorical=\['u'\]") as caught:
        jlr.fit(X.assign(u=cells), Y)
    assert caught.value.rows == [7 if stray else 0]
    with pytest.raises(jlr.diagnostics.RowError, match="look like quantities"):
        jlr.fit(X, cells)
    assert Schema.of(X.assign(u=cells), categorical=["u"]).categories == (0,)
    assert Schema.of(X.assign(u=pd.Categorical(cells))).categories == (0,)


def test_a_few_whole_numbers_as_text_are_levels():
    assert Schema.of({"plate": ["1", "2", "007"] * 5}).levels == (("1", "2", "007"),)


def test_the_index_that_arrow_keeps_is_no_input():
    x = shuffled(X)
    table = pa.Table.from_pandas(x)
    assert "__index_level_0__" in table.column_names and Schema.of(table).names == ("u", "v")
    y = Y[x.index].to_numpy()
    np.testing.assert_array_equal(jlr.condition(LINE, table, y).mean, jlr.condition(LINE, x, y).mean)


@pytest.mark.parametrize("held", [pa.Table, pa.RecordBatch])
@pytest.mark.parametrize("index", [["run"], ["run", "plate"]])
def test_a_named_index_that_arrow_keeps_is_no_input(held, index):
    x = X.assign(run=np.arange(40) ** 2, plate=["a", "b"] * 20).set_index(index)[["u", "v"]]
    table = held.from_pandas(x)
    assert "run" in table.column_names and Schema.of(table).names == ("u", "v")
    assert Schema.of(table.select(["v"])).names == ("v",)
    np.testing.assert_array_equal(jlr.condition(LINE, table, Y).mean, jlr.condition(LINE, X, Y).mean)
    assert Schema.of(held.from_pandas(X.set_index("u", drop=False))).names == ("u", "v")


def test_masked_entries_in_a_dict_are_missing():
    is_hidden = np.arange(40) == 3
    for values in (X.u.to_numpy(), np.arange(40), np.array(list("ab" * 20))):
        with pytest.raises(jlr.diagnostics.RowError, match="Row 3 of x has a missing value"):
            jlr.fit({"u": np.ma.masked_array(values, is_hidden), "v": X.v}, Y)
    hidden = np.ma.masked_array(np.where(is_hidden, -999, Y), is_hidden)
    found, expected = (jlr.fit(X, {"a": own, "b": Y}) for own in (hidden, Y.mask(is_hidden)))
    np.testing.assert_array_equal(jlr.predict(found, POOL).mean, jlr.predict(expected, POOL).mean)


def test_names_that_match_no_output_are_refused():
    for y in ({"a": Y, "b": Y}, np.column_stack([Y, Y])):
        with pytest.raises(ValueError, match=r"noise names \['p', 'q'\], which y lacks"):
            jlr.fit(X, y, noise={"p": WEIGHTS, "q": WEIGHTS})
    with pytest.raises(ValueError, match="y lacks the outputs"):
        jlr.condition(two_outputs(), X, {"p": Y, "q": Y})


@pytest.mark.parametrize("held", [lambda cells: pd.Series(cells, dtype="Int64"), pa.array, pd.Categorical, list])
def test_long_integers_beside_a_null_stay_apart(held):
    table = {"lot": held([2**53, 2**53 + 1, None, 2**53 + 1])}
    codes = Schema.of(table, categorical=["lot"]).encode(table)
    np.testing.assert_array_equal(codes[:, 0], [0, 1, np.nan, 1])
    assert {run["lot"] for run in jlr.Space({"lot": [2**53, 2**53 + 1]}).grid()} == {2**53, 2**53 + 1}


def test_one_moment_is_one_level_in_any_zone_and_from_any_library():
    days = pd.Series(pd.date_range("2026-03-01", periods=3, tz=datetime.timezone(datetime.timedelta(hours=2))))
    saved = Schema(["day"], [[str(day) for day in days]])
    for schema in (Schema.of({"day": days}, categorical=["day"]), saved):
        for column in (days, days.dt.tz_convert("UTC"), pa.array(days), [day.to_pydatetime() for day in days]):
            assert schema.encode({"day": column}).ravel().tolist() == [0, 1, 2]


KINDS = ["a", "b"] * 20
ARROW = {
    "view": pa.array(KINDS, pa.string_view()),
    "array": pa.array(KINDS),
    "chunked dictionary": pa.chunked_array([pa.array(own).dictionary_encode() for own in (KINDS[:9], KINDS[9:])]),
}


@pytest.mark.parametrize("kind", ARROW)
@pytest.mark.parametrize("held", [dict, pa.table])
@pytest.mark.long
def test_arrow_columns_are_read_as_inputs_and_as_classes(kind, held):
    table = held({"u": pa.array(X.u), "kind": ARROW[kind]})
    frame = pd.DataFrame({"u": X.u, "kind": KINDS})
    found, expected = (jlr.suggest(own, Y.to_numpy(), own, 3, replace=True) for own in (table, frame))
    np.testing.assert_array_equal(found.indices, expected.indices)
    assert found.x["kind"].to_pylist() == expected.x.kind.tolist()
    assert jlr.classify(jlr.fit(frame, ARROW[kind]), frame).label.tolist() == KINDS


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["a", "b"])])
@pytest.mark.long
def test_a_polars_series_of_text_is_read_as_a_list_is(dtype):
    kinds, y = pl.Series(KINDS, dtype=dtype), Y.to_numpy()
    predicted, expected = (jlr.predict(jlr.fit(x, y), x).mean for x in (kinds, KINDS))
    np.testing.assert_array_equal(predicted, expected)
    picked, expected = (jlr.suggest(x, y, x, 2, aim="maximize", replace=True).x for x in (kinds, KINDS))
    assert picked.to_list() == expected
    groups = [jlr.select(LINE, X, 2, groups=column, per_group=1).indices for column in (kinds, KINDS)]
    np.testing.assert_array_equal(*groups)
    assert (
        jlr.classify(jlr.fit(pl.DataFrame({"u": X.u.to_numpy(), "kind": kinds}), kinds), {"u": 0, "kind": "b"}).label
        == "b"
    )
    assert jlr.tables.already_run(kinds, kinds[:1]).tolist() == [True, False] * 20
    assert jlr.tables.sites(kinds).ravel().tolist() == KINDS
    with pytest.raises(jlr.diagnostics.RowError, match="Row 1 of x has a missing value"):
        jlr.fit(pl.Series(["a", None, "b"], dtype=dtype), y[:3])


def test_a_null_in_a_chunked_dictionary_is_missing():
    column = pa.chunked_array([pa.array(own).dictionary_encode() for own in (["a", "b"], [None, "b"])])
    with pytest.raises(ValueError, match="Row 2 of runs has no finite value"):
        jlr.Space({"kind": ["a", "b"]}).contains(pa.table({"kind": column}))
    with pytest.raises(jlr.diagnostics.RowError, match="Row 2 of y has no class"):
        jlr.fit(X[:4], column)


@pytest.mark.parametrize("bounds", [(0, 1.0), (20, 80), (0.0, 1.0), (1e-5, 1, "log"), (0, 100, 5)])
def test_a_tuple_that_could_be_bounds_is_refused(bounds):
    with pytest.raises(ValueError, match="bounds or levels.*Range.*list"):
        jlr.Space({"a": bounds})
    assert len(jlr.Space({"a": list(bounds), "b": (16, 32, 64)}).grid()) == 3 * len(bounds)


def test_a_plain_array_is_loaded_whole(tmp_path):
    jlr.save(tmp_path / "file", {"times": [np.array([1700000001.5])]})
    assert jlr.load(tmp_path / "file")["times"][0].tolist() == [1700000001.5]


def test_a_wrong_shape_is_named_as_the_caller_gave_it():
    with pytest.raises(ValueError, match=r"got shape \(2,\). One row has shape \(1, 2\)"):
        jlr.predict(jlr.fit(X, Y), np.ones(2))
    with pytest.raises(ValueError, match=r"got shape \(7, 3\)"):
        jlr.select(jlr.fit(X, Y), np.ones((7, 3)), 1)


def test_what_would_not_fit_in_memory_is_refused():
    with pytest.raises(ValueError, match="over 10,000 levels.*Range"):
        jlr.Space({"a": range(10**10)})
    with pytest.raises(ValueError, match="100,000,000 columns; the limit is 1,048,576"):
        jlr.fit(sparse.csr_matrix((20, 10**8)), np.arange(20.0))
    with pytest.raises(ValueError, match="made dense. The limit is 1,073,741,824"):
        jlr.fit(sparse.csr_matrix((10**4, 10**6)), np.arange(1e4))
