"""A Suggestion as text, as HTML and as a data frame."""

import datetime
import pickle
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import jaxlinreg as jlr

from ..problems import CLASSES, POOL, Y, suggested

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning")

RESULTS = ["prediction", "low", "high", "chance", "score"]
FRAME = pd.DataFrame(POOL, columns=["u", "v"])


def printed(new):
    """Return the printed headings, and the rows. No cell may be empty or hold a space."""
    headings, *rows = (line.split() for line in repr(new).splitlines()[1:])
    return headings, rows


def html_rows(new):
    return [[cell.text or "" for cell in row] for row in ElementTree.fromstring(new._repr_html_()).iter("tr")]


def test_text_html_and_frame_have_the_picks_and_their_predictions(monkeypatch):
    new = suggested(aim="maximize")
    expected = np.column_stack([new.indices, POOL[new.indices], new.prediction, new.low, new.high])
    frame = new.to_frame()
    assert list(frame) == ["x0", "x1", *RESULTS]
    np.testing.assert_array_equal(frame.reset_index(), np.column_stack([expected, new.chance, new.scores]))
    copy = pickle.loads(pickle.dumps(new))
    pd.testing.assert_frame_equal(copy.to_frame(), frame)

    monkeypatch.setitem(sys.modules, "pandas", None)
    headings, rows = printed(new)
    assert headings == list(frame)[:5] and html_rows(new) == [["", *headings], *rows] and repr(copy) == repr(new)
    np.testing.assert_allclose(np.array(rows, float), expected, 1e-5)
    right_edges = [[cell.end() for cell in re.finditer(r"\S+", line)][-5:] for line in repr(new).splitlines()[1:]]
    assert right_edges == right_edges[:1] * 6
    with pytest.raises(ImportError, match="to_frame needs pandas"):
        new.to_frame()


FORMS = {
    "frame": lambda frame: frame,
    "dict": lambda frame: frame.to_dict("list"),
    "series": lambda frame: dict(frame.items()),
    "records": lambda frame: frame.to_dict("records"),
    "arrow": pa.Table.from_pandas,
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
    "array": lambda frame: frame[["u", "v"]].to_numpy(),
    "lists": lambda frame: frame[["u", "v"]].to_numpy().tolist(),
    "sparse": lambda frame: sparse.csr_matrix(frame[["u", "v"]].to_numpy()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_pool_gives_its_rows_even_if_the_budget_buys_none(form):
    pool = FRAME[40:100].assign(note=[f"n{row}" for row in range(60)])
    names = ["u", "v"] if form in ("array", "lists", "sparse") else list(pool)
    new = jlr.suggest(FRAME[:40], Y[:40], FORMS[form](pool), 3)
    frame, index = new.to_frame(), new.indices + (40 if form in ("frame", "series") else 0)
    assert list(frame) == [*names, *RESULTS] and frame.index.tolist() == index.tolist()
    assert frame[names].to_numpy().tolist() == pool[names].iloc[new.indices].to_numpy().tolist()
    assert frame.u.dtype.kind == "f" and [int(row[0]) for row in printed(new)[1]] == index.tolist()

    nothing = jlr.suggest(FRAME[:40], Y[:40], FORMS[form](pool), 3, cost=np.ones(60), budget=0.5)
    assert nothing.to_frame().empty and list(nothing.to_frame())[:2] == ["u", "v"]
    assert "0 runs" in repr(nothing) and len(html_rows(nothing)) == 1


@pytest.mark.parametrize("form", [dict, pa.table, pl.DataFrame])
def test_long_integers_with_gaps_and_time_zones_are_kept(form):
    noon = datetime.datetime(2024, 1, 1, 12, tzinfo=datetime.UTC)
    pool = FRAME[40:100].to_dict("list") | {"id": [2**60 + 1, None] * 30, "made": [noon] * 60}
    new = jlr.suggest(FRAME[:40], Y[:40], form(pool), 31)
    frame = new.to_frame()
    assert frame.id.tolist() == [pool["id"][row] for row in new.indices] and frame.made.tolist() == [noon] * 31


def test_a_users_columns_and_index_are_kept_whatever_they_are_called():
    pool = FRAME[40:100].assign(prediction="mine", prediction_=7, score=pd.Categorical(["a", "b"] * 30))
    pool = pool.set_axis(["plate"] * 60)
    new = jlr.suggest(FRAME[:40], Y[:40], pool, 3)
    frame = new.to_frame()
    assert list(frame) == [*pool, "prediction__", "low", "high", "chance", "score_"]
    pd.testing.assert_frame_equal(frame[list(pool)], pool.iloc[new.indices])
    np.testing.assert_array_equal(frame[["prediction__", "score_"]].T, [new.prediction, new.scores])
    assert printed(new)[0] == list(frame)[:-2]


def test_users_text_stays_text_on_one_line():
    cells = {"<b>&": "<i>a</i>", "lines": "a\nb", "水温": "高", "long": "x" * 500, "vector": [np.zeros(20)] * 60}
    pool = FRAME[40:100].assign(**cells).set_axis(["<r>"] * 60)
    new = jlr.suggest(FRAME[:40], {"<y>": Y[:40]}, pool, 1)
    headings, row = html_rows(new)
    assert headings[3:9] == [*cells, "prediction_<y>"] and row[0] == "<r>"
    assert row[3:8] == ["<i>a</i>", r"a\nb", "高", "x" * 37 + "...", "[20 values]"]
    # Each of these characters is as wide as two letters.
    _, heading_line, row_line = (re.sub("[水温高]", "ww", line) for line in repr(new).splitlines())
    assert heading_line.index("long") == row_line.index("xxx")


def test_of_many_rows_and_columns_the_ends_are_printed_and_close_inputs_look_different():
    times = 1.7e9 + np.arange(60)
    pool = FRAME[40:100].assign(**{f"c{column}": column for column in range(30)}, time=times)
    new = jlr.suggest(FRAME[:40], Y[:40], pool, 30)
    headings, rows = printed(new)
    assert headings == ["u", "v", "c0", "c1", "...", "c27", "c28", "c29", "time", *RESULTS[:3]]
    assert set(rows.pop(8)) == {"..."} and "to_frame()" in repr(new) and new.to_frame().shape == (30, 38)
    assert [float(row[9]) for row in rows] == times[np.r_[new.indices[:8], new.indices[-8:]]].tolist()


def test_each_output_has_its_columns_and_a_requirement_shows_the_chance():
    y = {"f": Y[:40], "g": POOL[:40, 0] + 0.2 * np.sin(np.arange(40) ** 2)}
    new = pickle.loads(pickle.dumps(jlr.suggest(POOL[:40], y, POOL, 3, aim="maximize", require={"g": (None, 0.5)})))
    frame = new.to_frame()
    for field in RESULTS[:3]:
        np.testing.assert_array_equal(frame[[f"{field}_f", f"{field}_g"]], getattr(new, field))
    headings, rows = printed(new)
    assert headings[2:] == ["prediction_f", "low_f", "high_f", "prediction_g", "low_g", "high_g", "chance"]
    np.testing.assert_allclose([float(row[-1]) for row in rows], new.chance, atol=1e-3)


@pytest.mark.slow
def test_classes_have_no_interval_and_tags_have_a_column_each():
    new = suggested(y=CLASSES)
    headings, rows = printed(new)
    assert headings == ["x0", "x1", "prediction"]
    assert [row[-1] for row in rows] == new.to_frame().prediction.tolist() == new.prediction.tolist()
    tagged = suggested(y=pd.DataFrame(POOL > 0.5, columns=["right", "top"]), aim="classify")
    assert printed(tagged)[0][2:] == ["prediction_right", "prediction_top"]
    np.testing.assert_array_equal(tagged.to_frame()[["prediction_right", "prediction_top"]], tagged.prediction)


def test_a_space_with_no_labels_shows_every_parameter_in_order_and_leaves_absent_ones_empty():
    parameters = {"decay": jlr.Range(0, 1), "depth": jlr.Range(1, 9, step=1), "kind": ["a", "b"]}
    space = jlr.Space(parameters, when={"decay": {"kind": ["b"]}, "depth": {"kind": ["a"]}})
    assert printed(jlr.suggest([], [], space, 1))[0] == list(parameters)
    new = jlr.suggest([], [], space, 4)
    frame = new.to_frame()
    assert frame.index.tolist() == [0, 1, 2, 3] and frame.prediction.isna().all() and set(frame.kind) == {"a", "b"}
    assert [row.dropna().to_dict() for _, row in frame[list(parameters)].iterrows()] == new.x
    assert {type(depth) for depth in frame.depth.dropna()} == {int}
    assert [row[2] for row in html_rows(new)[1:]] == [str(run.get("depth", "")) for run in new.x]
