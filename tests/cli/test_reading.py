"""Tables as people save them. Each must give the clean file's fit, or a message that names the cause."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_tables_open_under_the_limit_on_size(command, runs, monkeypatch, suffix, module):
    packed = module.compress(Path("runs.csv").read_bytes().replace(b"\n", b"\r\n"))
    Path(path := f"runs.csv.{suffix}").write_bytes(packed)
    assert command(f"fit {path} --target y --basis linear")[0] == command("fit runs.csv --target y --basis linear")[0]
    Path(f"cut.csv.{suffix}").write_bytes(packed[:-20])
    command(f"fit cut.csv.{suffix} --target y", error="is truncated")
    monkeypatch.setattr("jaxlinreg._cli.files.reading.MAX_TEXT_BYTES", 300)
    command(f"fit {path} --target y", error="over 300 bytes")


def test_a_carriage_return_in_a_sheet_and_a_dictionary_of_integers(command, runs):
    with xlsxwriter.Workbook("runs.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([["kind", "y"], *zip(["a\r\nb", "c"] * 10, runs.y, strict=True)]):
            sheet.write_row(number, 0, row)
    assert "kind = a b " in command("fit runs.xlsx --target y --basis linear")[0]
    pq.write_table(pa.table({"lot": pa.array([3, 7, 9, 9] * 5).dictionary_encode(), "y": runs.y}), "runs.parquet")
    assert "lot (3 levels)" in command("fit runs.parquet --target y --basis linear")[0]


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


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (text(rows=[*ROWS, ["Mean", "", 40], ["SD", "", 5], ["n", "", 12]]), "row 13 .*'Mean' looks like a summary"),
        (text(rows=[[f"{row[0]} °C" if i != 3 else "-", *row[1:]] for i, row in enumerate(ROWS)]), "unit '°C'"),
        (text(rows=[[f"{row[0]}%", *row[1:]] for row in ROWS]), "unit '%'"),
        (text(rows=[[f"{i}:30:00", *row[1:]] for i, row in enumerate(ROWS)]), "time or a duration"),
        (text(rows=with_cell("NA", column=1)), "'NA' looks like a missing value.*--categorical"),
        (text(rows=with_cell("failed", row=0, column=2)), "'failed' is not a number. Correct it, or empty the cell"),
    ],
)
def test_summaries_units_and_gaps_are_named(command, content, error):
    test_a_faulty_cell_is_named(command, content, error)


@pytest.mark.parametrize("labels", [["Mean", "95% CI"], ["Average yield"], ["count", "mean", "std", "25%", "max"]])
@pytest.mark.parametrize("path", ["first.csv", "last.csv", "index.parquet"])
def test_summaries_below_numbered_runs_are_named_wherever_the_labels_are(command, labels, path):
    names = pd.Index([f"R{i}" for i in range(12)] + labels, name="run")
    table = pd.DataFrame([*ROWS, *[ROWS[0]] * len(labels)], names, HEADER)
    table.to_csv("first.csv")
    table.assign(run=names).to_csv("last.csv", index=False)
    table.to_parquet("index.parquet")
    command(f"fit {path} {FIT}", error="column 'run': '([Mm]ean|Average yield)' looks like a summary")


def test_other_closing_words_are_refused_only_after_numbered_runs(command, clean):
    Path("saved.csv").write_text(with_column("run", [*range(11), "Mittelwert"]), "utf-8")
    command(f"fit saved.csv {FIT}", error="'Mittelwert' follows numbered rows. If it is a summary.*If it is a run")
    for name, cells in (("state", [*"ABCDEFGHI", "SD", "TN", "TX"]), ("notes", [*range(9), "average", "", ""])):
        Path("saved.csv").write_text(with_column(name, cells), "utf-8")
        output, messages = command(f"fit saved.csv {FIT}")
        assert output == clean and "warning" not in messages


@pytest.mark.parametrize("form", ["{0}.5 minutes", "{0} mol %", "{0} ± 0.2", "{0}h {0}min", "{0} {1}M"])
def test_many_numbers_with_long_or_mixed_units_are_refused(command, form):
    Path("saved.csv").write_text(with_column("dose", [form.format(i, "mµ"[i % 2]) for i in range(12)]), "utf-8")
    command(f"fit saved.csv {FIT}", error="Column 'dose' is text.*unit to the header.*--categorical")


@pytest.mark.parametrize("word", ["PENDING", "#N/A", "<NA>"])
def test_a_target_that_is_not_in_yet_is_pending(command, clean, word):
    Path("saved.csv").write_text(text(rows=[[70, "water", word], *ROWS]), "utf-8")
    assert command(f"fit saved.csv {FIT}")[0] == clean


@pytest.mark.parametrize("first", [0, 1])
def test_a_column_that_counts_the_rows_is_refused(command, first):
    Path("saved.csv").write_text(with_column("StdOrder", first + np.arange(12) * 5 % 12), "utf-8")
    command(f"fit saved.csv {FIT}", error="pass --ignore 'StdOrder'.*--columns")


def test_formulas_that_were_never_calculated_and_those_that_were(command, clean):
    for calculated in (False, True):
        with xlsxwriter.Workbook("saved.xlsx") as book:
            (sheet := book.add_worksheet()).write_row(0, 0, HEADER)
            for i, row in enumerate(ROWS, 1):
                sheet.write_formula(i, 0, f"={row[0]}", value=row[0])
                sheet.write(i, 1, row[1])
                sheet.write_formula(i, 2, f"={row[2]}", value=row[2] * calculated)
        output = command(f"fit saved.xlsx {FIT}", error=None if calculated else "never calculated.*save it")[0]
    assert output == clean


CAPPED_READ = """
import resource, sys, openpyxl, psutil, pyarrow.dataset
from jaxlinreg._cli import arguments, messages
from jaxlinreg._cli.files import reading
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        print(len(reading.read_table(path, arguments.make_parser().parse_args(["predict", "-", path]))))
    except messages.UserError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
@pytest.mark.long
def test_formatted_blanks_are_skipped_and_huge_files_refused_under_a_cap_on_memory(tmp_path):
    book = openpyxl.Workbook()
    for row in [HEADER, *ROWS]:
        book.active.append(row)
    for place in [(1_048_576, 30), *((i + 1, 16_384) for i in range(20_000))]:
        book.active.cell(*place).number_format = "0.0"
    book.save(tmp_path / "blanks.xlsx")
    with zipfile.ZipFile(tmp_path / "blanks.xlsx") as given, zipfile.ZipFile(tmp_path / "paired.xlsx", "w") as paired:
        for name in given.namelist():  # as openpyxl writes blanks where lxml is installed
            paired.writestr(name, re.sub(rb"(<c [^>]*?) ?/>", rb"\1></c>", given.read(name)))
    with (
        zipfile.ZipFile(tmp_path / "huge.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/worksheets/sheet1.xml", "w") as sheet,
    ):
        for _ in range(21):
            sheet.write(b"<c><v>1</v></c>" * 10**6)
    zeros = pa.table({"x": np.zeros(2**24, bool)})
    with pq.ParquetWriter(tmp_path / "huge.parquet", zeros.schema) as writer:
        for _ in range(17):
            writer.write_table(zeros)
    line = [sys.executable, "-c", CAPPED_READ, "blanks.xlsx", "paired.xlsx", "huge.xlsx", "huge.parquet"]
    said = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout.splitlines()
    assert said[:2] == ["12", "12"] and ["limit" in refusal for refusal in said[2:]] == [True, True]


def written_back(command, path, output="picks.csv", flags=""):
    command(f"design --candidates {path} -n 4 --no-repeats --basis linear --columns heat {flags} -o {output} --force")
    return pd.read_csv(output, dtype=str).sort_values("row").drop(columns="row") if output.endswith("csv") else None


def test_parquet_keeps_long_ids_and_every_kind_of_index(command):
    ids = pd.array([1234567890123456789, None, 1234567890123456787, -1234567890123456781], "Int64")
    table = pd.DataFrame({"code": ids, "heat": [1.5, 2, 3, 4], "vial": list("wxyz")})
    for saved, columns in (
        (table.set_index("vial", drop=False), ["code", "heat", "vial"]),
        (table.set_index("vial").rename_axis(None), ["Unnamed: 0", "code", "heat"]),
        (table.set_index([np.array([9, 7, 8, 5]), "vial"]), ["Unnamed: 0", "vial", "code", "heat"]),
    ):
        saved.to_parquet("saved.parquet")
        back = written_back(command, "saved.parquet")
        assert back.columns.tolist() == columns and list("wxyz") in back.T.to_numpy().tolist()
        assert back.code.dropna().tolist() == [str(code) for code in ids.dropna()]


def test_parquet_lists_folders_and_integer_categories(command, clean, rng):
    pd.DataFrame(ROWS, columns=HEADER).to_parquet("folder", partition_cols=["solvent"])
    assert command(f"fit folder {FIT}")[0] == clean
    vectors = rng.random((12, 2))
    table = pd.DataFrame({"vector": list(vectors), "lot": pd.Categorical([3, 7, 9] * 4), "yield": vectors @ [1, 2]})
    table.to_parquet("saved.parquet")
    assert "Inputs: lot (3 levels), vector_0, vector_1." in command(f"fit saved.parquet {FIT}")[1]
    table.assign(vector=[[1.0]] + list(vectors[1:])).to_parquet("saved.parquet")
    command(f"fit saved.parquet {FIT}", error="row 2, column 'vector': its list has 2 numbers")


def test_parquet_bits_and_tensors_are_numbers_and_a_folder_loses_no_column(command, rng):
    bits = rng.random((12, 2)) < 0.5
    labels, outputs = bits @ [1, 2] + rng.random(12), []
    for column in (list(bits * 1.0), bits.tolist(), pa.FixedShapeTensorArray.from_numpy_ndarray(bits * 1.0)):
        pq.write_table(pa.table({"bits": column, "yield": labels}), "saved.parquet")
        outputs.append(command(f"fit saved.parquet {FIT}")[0])
    assert "bits_1" in outputs[0] and len(set(outputs)) == 1
    Path("folder").mkdir()
    pd.DataFrame(ROWS, columns=HEADER).drop(columns="heat").to_parquet("folder/a.parquet")
    pd.DataFrame(ROWS, columns=HEADER).to_parquet("folder/b.parquet")
    command(f"fit folder {FIT}", error="b.parquet has the columns 'heat'")


def test_a_sheet_is_read_whole_when_its_xml_comes_in_many_pieces(command, clean, monkeypatch):
    workbook("saved.xlsx", [HEADER, *ROWS])
    for size in (100, 131, 450):
        monkeypatch.setattr("jaxlinreg._cli.files.workbooks._BLOCK_BYTES", size)
        assert command(f"fit saved.xlsx {FIT}")[0] == clean


def test_a_written_sheet_keeps_dates_and_long_ids_or_says_what_it_cannot_hold(command):
    day = datetime.datetime(2024, 3, 1)
    workbook("saved.xlsx", [["heat", "day", "code"], *([heat, day, "-1234567890123456789"] for heat in (1.5, 2, 3, 4))])
    written_back(command, "saved.xlsx", "picks.xlsx")
    assert [cell.value for cell in openpyxl.load_workbook("picks.xlsx").active[2]][2:] == [day, "-1234567890123456789"]
    for note, error in (("a\uffff", "U\\+FFFF"), ("a" * 40_000, "32,767 characters")):
        Path("saved.csv").write_text(text(["heat", "note"], [[heat, note] for heat in (1.5, 2, 3, 4)]), "utf-8")
        command("design --candidates saved.csv -n 4 --no-repeats --basis linear -o picks.xlsx", error=error)
