"""The file that fit -o saves, and what predict makes of it."""

import numpy as np
import pandas as pd
import pytest

import jaxlinreg as jlr

from .helpers import frame

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinreg.AssumptionWarning", "ignore::jaxlinreg.PrecisionWarning")


@pytest.fixture
def table(command, rng, x64):
    """Runs with every kind of column but molecules, and the model of them. Only a pending run has lot 30."""
    table = pd.DataFrame(
        {
            "lot": [2, 10, 7] * 8,
            "dose": 10 ** rng.uniform(-2, 2, 24),
            "variant": rng.choice(["AC", "AD", "GC", "GD"], 24),
            "block": ["Mon"] * 12 + ["Tue"] * 12,
        }
    )
    table["y"] = table.lot + np.log(table.dose) + 3 * table.variant.str.endswith("D") + 2 * (table.block == "Tue")
    table["y"] += 0.01 * rng.normal(size=24)
    table.loc[23, ["lot", "y"]] = 30, np.nan
    table.to_csv("runs.csv", index=False)
    command("fit runs.csv --target y --basis linear --categorical lot --log dose --sequence variant -o model.npz")
    return table


def test_a_model_file_has_one_short_record_for_each_column_and_predicts_by_them(command, table):
    saved = jlr.load("model.npz")
    dose, lot, variant = saved["columns"]
    assert dose == {"name": "dose", "position": 1, "log": True}
    assert set(lot) == {"name", "position", "schema"} and lot["schema"].levels == (("10", "2", "30", "7"),)
    assert variant["reader"] == "sequence" and variant["schema"].levels == (("A", "G"), ("C", "D"))
    assert saved["block"]["schema"].levels == (("Mon", "Tue"),)
    table.iloc[:, ::-1].to_csv("new.csv", index=False)
    output, messages = command("predict model.npz new.csv")
    np.testing.assert_allclose(frame(output).prediction[:23], table.y[:23], atol=0.05)
    assert messages == ""
    table.assign(lot=5).to_csv("new.csv", index=False)
    assert "Column 'lot' has the levels ['5']" in command("predict model.npz new.csv")[1]


def test_a_file_with_a_record_for_each_site_still_predicts_and_is_still_replaced(command, table):
    saved = jlr.load("model.npz")
    del saved["columns"]
    saved["inputs"] = [
        {"name": "dose", "position": 1, "levels": None, "log": True},
        {"name": "lot", "position": 0, "levels": ["10", "2", "30", "7"]},
        {"name": "variant", "position": 2, "levels": ["A", "G"], "reader": "sequence", "part": 0},
        {"name": "variant", "position": 2, "levels": ["C", "D"], "reader": "sequence", "part": 1},
    ]
    jlr.save("old.npz", saved | {"codes": True, "block": {"name": "block", "position": 0, "levels": ["Mon", "Tue"]}})
    assert command("predict old.npz runs.csv") == command("predict model.npz runs.csv")
    command("fit runs.csv --target y --basis linear --columns dose -o old.npz")
