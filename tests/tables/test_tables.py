"""Reading and writing tables in CSV, JSON and xlsx files."""

import csv
import datetime
import io
from decimal import Decimal

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skillq import SkillError, tables

CLEAN = 'id,date,payee,amount\n007,2030-01-15,"Water, Inc",1234.50\n008,2030-02-03,=1+1,-20.00\n009,2030-02-04,,\n'
ROWS = [
    {"id": "007", "date": "2030-01-15", "payee": "Water, Inc", "amount": "1234.50"},
    {"id": "008", "date": "2030-02-03", "payee": "=1+1", "amount": "-20.00"},
    {"id": "009", "date": "2030-02-04", "payee": None, "amount": None},
]


def read_rows(content, name="a.csv", **options):
    return tables.Records.of_table(
        tables.read_file(content if isinstance(content, bytes) else content.encode(), name), **options
    ).rows


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Bills\n\n" + CLEAN.replace("\n", "\n\n") + ",,,\n",
        "Bills,2030,,\nPrinted today,,,\n" + CLEAN,
        CLEAN + "Total,,,1214.50\n",
        CLEAN + "Total due,,,1214.50\n\nExported today\n",
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("1234.50", "1.23450E+03").replace("-20.00", "20.00-"),
        CLEAN.replace("1234", "\uff11\uff12\uff13\uff14").replace("2030-01", "\uff12\uff10\uff13\uff10\uff0d01"),
        "," + CLEAN.replace("\n", ",\n,"),
        "id;date;payee;amount\n007;15.01.2030;Water, Inc;1.234,50\n008;03.02.2030;=1+1;-20,00\n009;4.2.2030",
        "sep=;\nid;date;payee;amount\n007;15/01/2030;Water, Inc;1 234,50 €\n008;03/02/2030;=1+1;-20,00 €\n009;04/02/2030;;-",
        "id\tdate\tpayee\tamount\n007\t1/15/2030\tWater, Inc\t$1,234.50\n008\t2/3/2030\t'=1+1\t($20.00)\n009\t2/4/2030\t\tN/A",
        "id | date | payee | amount\n007 | 15 Jan 2030 | Water, Inc | 1234.50\n008 | February 3, 2030 | =1+1 | -20.00\n009 | 2030/02/04 ||",
    ],
)
def test_csv_dialects_and_locales_give_the_same_rows(text):
    assert read_rows(text) == ROWS


@pytest.mark.parametrize(
    ("text", "expected_row"),
    [
        ('[{"price": 1.234, "note": "1,5"}]', {"price": "1.234", "note": "1.5"}),
        ('{"a": 1.10}\n{"a": 2}\n', {"a": "1.10"}),
        ("id,amount,\nA,$5.00,paid\nB,$6.00,due\n", {"id": "A", "amount": "5.00", "column 3": "paid"}),
        ("a,b,c\n100 200,2030-01-005,+4912\n", {"a": "100 200", "b": "2030-01-005", "c": "+4912"}),
        ("a;b\nx;+5,00\n", {"a": "x", "b": "5.00"}),
        ("name,amount\nAnn,pending\nBob,2\nCy,3\n", {"name": "Ann", "amount": "pending"}),
        ("region,2029,2030\nNorth,1,2\n", {"region": "North", "2029": "1", "2030": "2"}),
    ],
)
def test_first_row_keeps_ids_and_exact_numbers(text, expected_row):
    assert read_rows(text)[0] == expected_row


def test_header_row_overrides_header_detection():
    assert tables.read_file(b"Bills, January\n\nname,city\nAnn,Oslo", "a", header_row=2).columns == ["name", "city"]
    assert tables.read_file(b"Rent,100\nGas,5", "a", header_row=0).rows == [["Rent", "100"], ["Gas", "5"]]


def test_formula_without_a_stored_value_is_rejected():
    workbook = openpyxl.Workbook()
    for row in (["a", "b"], [1, "=A2*2"]):
        workbook.active.append(row)
    workbook.save(content := io.BytesIO())
    with pytest.raises(SkillError, match="formula in B2"):
        read_rows(content.getvalue())


def test_fetch_rejects_files_in_different_currencies(client):
    assert client.run("bills.fetch", files={"a": "id,amount\nx,$5", "b": "id,amount\ny,€5"}).error.code == "AMBIGUOUS"


def test_profile_excludes_the_total_of_a_generated_report(client):
    report = client.run("report.generate", {"rows": [{"n": "5"}, {"n": "6"}], "totals": ["n"]})
    profile = client.run("data.profile", files={"r": client.job(report.job_id).read_file("report.xlsx")})
    assert profile.data["columns"][-1]["sum"] == "11"


def test_python_run_returns_a_large_result_as_a_file(client):
    large = client.run("python.run", {"code": "list(range(50000))"})
    assert (large.data["result"], large.files[0].name) == (None, "result.json")


def test_workbook_gives_the_same_rows_as_csv():
    workbook = openpyxl.Workbook()
    for row in (
        ["Bills"],
        [],
        list(ROWS[0]),
        [7, datetime.date(2030, 1, 15), "Water, Inc", 1234.5],
        ["008", "2030-02-03", "=1+1", 0.1 - 20.1],
        ["009", "2030-02-04"],
    ):
        workbook.active.append(row)
    workbook.active["A4"].number_format, workbook.active["C5"].data_type = "000", "s"
    workbook.active["D4"].number_format = workbook.active["D5"].number_format = "#,##0.00"
    workbook.create_sheet("Empty")
    workbook.save(content := io.BytesIO())
    assert read_rows(content.getvalue(), "a.xlsx") == ROWS


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("a;b\nx;1.234\n", "may mean 1.234 or 1234. Set decimal"),
        ("a,b\nx,03/04/2030\n", "Set day_first"),
        ("a,b\nx,1\ny,1,5\nz,2\n", "Row 2 of a.csv has 3 cells"),
        ("a,b\nx,1,5\ny,2,5\n", "has 3 cells, and the header has 2"),
        ('a,b\nx,"open\ny,2\n', "never closed"),
        ("a,b\né,1".encode("cp1252"), "CSV UTF-8"),
        ("a,b\nx,1".encode("utf-16"), "CSV UTF-8"),
        ("a,b\nx,1\ny,2\nTotal,4\n", "or the sum"),
        ("a,b\nShell,50\nTotal,50\n", "may be data"),
        ('id,rate,pages\n1,1.085,"1,2"\n', "Set decimal"),
        ("2030-01-01,Rent,100\n2030-01-02,Gas,5\n", "looks like data"),
        ("name,city\nSmith, John,Berlin\nDoe, Jo,Oslo\n", "has 3 cells"),
        ("Bills, January 2030\nname,amount\nA,1\nB,2\n", "Set header_row"),
        ("a,b\n,EUR\nx,1\ny,2\n", "second header"),
        ("\n,,\n", "is empty"),
        ("<!DOCTYPE html>", "web page"),
        (b"PK\3\4", "not a readable xlsx"),
    ],
)
def test_unreadable_or_ambiguous_file_raises_an_error_that_names_the_cause(content, expected_message):
    with pytest.raises(SkillError, match=expected_message):
        read_rows(content)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a\n1,5\n2,25\n", ["1.5", "2.25"]),
        ("a\nx, y\nz\nw\n", ["x, y", "z", "w"]),
        ("a\n$5\n€5\n", ["$5", "€5"]),
        ("a\n", []),
    ],
)
def test_single_column_is_not_split_at_commas(text, values):
    assert read_rows(text) == [{"a": value} for value in values]


CELLS = st.text("ab=+-@',;\"\n|é", min_size=1, max_size=5).filter(lambda text: text == text.strip())


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6))
def test_written_csv_reads_back_unchanged_and_has_no_formula(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    tables.write_csv(path, tables.Records(["x", "y"], [{"x": x, "y": y} for x, y in rows]))
    assert tables.read_file(path.read_bytes(), "a.csv").rows == [list(row) for row in rows]
    assert not any(cell[0] in "=+-@" for row in csv.reader(io.StringIO(path.read_text("utf-8-sig"))) for cell in row)


@given(st.lists(st.decimals(-(10**20), 10**20, places=2), min_size=1, max_size=5), st.booleans())
def test_amounts_stay_exact_with_either_decimal_mark(amounts, is_european):
    texts = [f"{amount:,f}".translate(str.maketrans(",.", ".,") if is_european else {}) for amount in amounts]
    assert [Decimal(row["b"]) for row in read_rows("a;b\n" + "".join(f"x;{text}\n" for text in texts))] == amounts


def test_large_results_pass_from_skill_to_skill_as_files(client):
    def run_skill(skill, params, **files):
        result = client.run(skill, params, files=files)
        assert result.ok, result.error
        assert len(str(result.data)) < 3000
        return result.data, client.job(result.job_id).read_file

    ledger = "id;note;amount\n" + "".join(f"{n % 5000:06};=A{n % 5000};0,10\n" for n in range(6000))
    fetched, files = run_skill("bills.fetch", {}, ledger=ledger)
    assert fetched["count"] == 6000
    assert "rows" not in fetched
    assert len(fetched["preview"]) == 5
    cleaned, files = run_skill("data.clean", {"rules": ["drop_duplicates"]}, a=files(fetched["file"]))
    matched, _ = run_skill(
        "match.two_sources", {"left_file": "a", "right_file": "b"}, a=files(cleaned["file"]), b=ledger
    )
    assert (matched["matched"], matched["only_right"]["count"], matched["only_left"]["count"]) == (5000, 1000, 0)
    report, files = run_skill("report.generate", {"totals": ["amount"], "title": "=B1"}, a=files(cleaned["file"]))
    assert report["totals"] == {"amount": "500.00"}
    sheet = openpyxl.load_workbook(io.BytesIO(files("report.xlsx"))).active
    assert [(cell.value, cell.data_type) for cell in (sheet["A1"], *sheet[5])] == [
        ("=B1", "s"),
        ("000001", "s"),
        ("=A1", "s"),
        (0.1, "n"),
    ]
    assert [cell.value for cell in sheet[5004]] == ["Total", None, 500]
