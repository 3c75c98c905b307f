"""Tables as people save them. Each must give the clean file's fit, or a message that names the cause."""

import csv
import io
import re
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

HEADER = ["heat", "solvent", "yield"]
ROWS = [[60.5 + 3 * i, ["water", "éthanol, dry"][i % 2], 31.25 + i + 10 * (i % 2) + i % 3 / 4] for i in range(12)]
FIT = "--target yield --basis linear"


def text(header=HEADER, rows=ROWS, delimiter=",", end="\n"):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator=end).writerows([header, *rows])
    return file.getvalue()


def with_cell(value, row=4, column=0):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = value
    return rows


def with_column(name, values):
    return text([name, *HEADER], [[value, *row] for value, row in zip(values, ROWS, strict=True)])


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)


@pytest.fixture
def clean(command):
    Path("clean.csv").write_text(text(), "utf-8")
    return command(f"fit clean.csv {FIT}")[0]


SAME = {
    "semicolons": text(delimiter=";"),
    "tabs": text(delimiter="\t"),
    "windows": "\ufeff" + text(end="\r\n"),
    "sep line": "sep=;\n" + text(delimiter=";"),
    "empty rows and columns": "\n" + text(["", *HEADER, ""], [["", *row, ""] for row in ROWS]) + ",,,,\n\n",
    "names": text([" YIELD", "Solvent ", "Heat"], [row[::-1] for row in ROWS]),
    "title": "Screen of May\n\n" + text(),
    "identifier": with_column("Run ID", range(12)),
    "unnamed index": with_column("", range(12)),
    "codes": with_column("vial", [f"V-{i}" for i in range(12)]),
    "notes": with_column("comments", ["cloudy", ""] * 6),
}


@pytest.mark.parametrize("name", SAME)
def test_variations_change_nothing(command, clean, name):
    Path("saved.csv").write_bytes(SAME[name].encode())
    assert command(f"fit saved.csv {FIT}")[0].lower() == clean.lower()


def test_workbooks_and_parquet_change_nothing(command, clean):
    workbook("saved.xlsx", [["Screen of May"], [], HEADER, *ROWS])
    pd.DataFrame(ROWS, columns=HEADER).to_parquet("saved.parquet")
    assert command(f"fit saved.xlsx {FIT}")[0] == command(f"fit saved.parquet {FIT}")[0] == clean
    workbook("saved.xlsx", [HEADER, *with_cell("#DIV/0!", column=2)])
    command(f"fit saved.xlsx {FIT}", error="saved.xlsx, row 5 .*column 'yield': '#DIV/0!'")
    workbook("saved.xlsx", [HEADER, *with_cell("=1+1", column=2)])
    command(f"fit saved.xlsx {FIT}", error="cell C6: the formula =1\\+1 has no saved value")


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (text(delimiter=";").replace(".", ",").encode(), "--decimal ,"),
        (text(rows=[["°C", "-", "%"], *ROWS]).encode(), "--unit-rows 1"),
        (text(rows=[["°C", "", "%"], *ROWS]).encode(), "--unit-rows 1"),
        (text().encode("cp1252"), "--encoding saved.csv=cp1252"),
        (text(delimiter="\t").encode("utf-16"), "--encoding saved.csv=utf-16"),
        (("Screen,May\n" + text()).encode(), "--skip-rows saved.csv=1"),
    ],
    ids=["decimal commas", "units", "some units", "cp1252", "utf-16", "wide title"],
)
def test_an_ambiguous_file_names_the_flag_that_reads_it(command, clean, content, flags):
    Path("saved.csv").write_bytes(content)
    command(f"fit saved.csv {FIT}", error=flags.split()[0])
    assert command(f"fit saved.csv {FIT} {flags}")[0] == clean


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (text(rows=with_cell("about 540")), re.escape("saved.csv, row 5 (line 6), column 'heat': 'about 540'")),
        (text(rows=with_cell("#DIV/0!", column=1)), "row 5 .*'solvent'.*spreadsheet error"),
        (text(rows=with_cell("")), "row 5 .*'heat'"),
        (text(rows=with_cell("Water", column=1)), "only in case"),
        (text(rows=[*ROWS, ["Total", "", 500]]), "looks like a summary"),
        (text(["heat", "Heat", "yield"]), "two columns"),
        (text(rows=[]), "no rows"),
        ("", "is empty"),
    ],
)
def test_a_faulty_cell_is_named(command, content, error):
    Path("saved.csv").write_text(content, "utf-8")
    command(f"fit saved.csv {FIT}", error=error)


def test_formulas_stay_text_negative_numbers_stay_numbers_and_new_levels_are_allowed(command):
    levels = ["=SUM(A1)", "+ base", "-OH", "@home"]
    Path("runs.csv").write_text(text(), "utf-8")
    Path("pool.csv").write_text(text(["heat", "solvent"], [[-5.5, level] for level in levels * 2]), "utf-8")
    line = f"select --labelled runs.csv --pool pool.csv {FIT} -k 4 --criterion variance"
    picks = pd.read_csv(io.StringIO(command(line)[0]))
    assert set(picks.solvent) == {f"'{level}" for level in levels}
    np.testing.assert_array_equal(picks.heat, -5.5)
    command(f"{line} -o picks.xlsx")
    cells = [row[1:3] for row in openpyxl.load_workbook("picks.xlsx").active.iter_rows(min_row=2)]
    assert {(heat.value, level.value, level.data_type) for heat, level in cells} == {(-5.5, s, "s") for s in levels}


def test_a_sheet_of_notes_is_passed_over_and_a_second_table_needs_a_flag(command, clean):
    workbook("saved.xlsx", [HEADER, *ROWS])
    book = openpyxl.load_workbook("saved.xlsx")
    book.create_sheet("Read me", 0).append(["Measured in May"])
    book.save("saved.xlsx")
    assert command(f"fit saved.xlsx {FIT}")[0] == clean
    book["Read me"].append(["heat", "yield"])
    book.save("saved.xlsx")
    command(f"fit saved.xlsx {FIT}", error="--sheet")
    assert command(f"fit saved.xlsx {FIT} --sheet Sheet")[0] == clean
