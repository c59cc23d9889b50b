"""The starter skills report the rows that they exclude, and fail on the columns that they cannot read."""

import pytest

ROWS = "Date,Invoice,Amount\n2031-03-04,A-1,7.25\n2031-03-18,A-2,900.00\n2031-04-02,A-3,310.00\n"
STATEMENT = ROWS + ",Closing balance,5000.00\n"
SIDES = {"left_file": "a.csv", "right_file": "b.csv"}


@pytest.mark.parametrize(
    ("skill", "params", "field", "expected"),
    [
        ("data.profile", {"file": "a.csv"}, "rows", 3),
        ("bills.fetch", {"file": "a.csv", "period": "2031-03"}, "count", 2),
        ("bills.fetch", {}, "count", 6),
        ("data.clean", {"file": "a.csv", "rules": ["trim"]}, "count", 3),
        ("match.two_sources", SIDES, "rate", 1.0),
        ("report.generate", {"file": "a.csv", "totals": ["Amount"]}, "totals", {"Amount": "1217.25"}),
    ],
)
def test_starter_reports_the_excluded_line(client, skill, params, field, expected):
    data = client.run(skill, params, files={"a.csv": STATEMENT, "b.csv": ROWS}).data
    assert data[field] == expected
    assert [(row["file"], row["line"]) for row in data["excluded_rows"]] == [("a.csv", 5)]
    assert data["warnings"] == ["Excluded as not data: line 5 of a.csv."]


@pytest.mark.parametrize(
    "dates", [("2031/3/4 9:10", "2031/4/2 18:00"), ("14.03.31", "02.04.31"), ("20310304", "20310402")]
)
def test_period_accepts_date_spellings(client, dates):
    text = "Date;Amount\n{};1,50\n{};2,25\n".format(*dates)
    rows = client.run("bills.fetch", {"period": "2031-03"}, files={"a.csv": text}).data["rows"]
    assert [row["Amount"] for row in rows] == ["1.50"]


def test_period_names_a_mistyped_date_and_counts_rows_without_one(client):
    mistyped = client.run("bills.fetch", {"period": "2031"}, files={"a.csv": ROWS.replace("03-18", "13-18")})
    assert '"2031-13-18" in line 3' in mistyped.error.message
    text = "Invoice,Paid,Amount\nA-1,2031-03-04,1.50\nA-2,,2.75\nA-3,2031-03-09,8.00\n"
    undated = client.run("bills.fetch", {"period": "2031"}, files={"a.csv": text})
    assert "period excluded 1 of the rows of a.csv" in undated.data["warnings"][-1]


@pytest.mark.parametrize(
    ("skill", "params"),
    [
        ("match.two_sources", SIDES),
        ("match.two_sources", SIDES | {"keys": ["Date", "Amount"]}),
        ("report.generate", {"file": "a.csv", "totals": ["Amount"]}),
    ],
)
def test_unread_column_fails_the_job_and_names_the_cell(client, skill, params):
    text = ROWS.replace("900.00", "#DIV/0!")
    assert (
        '"#DIV/0!" in line 3 of a.csv' in client.run(skill, params, files={"a.csv": text, "b.csv": text}).error.message
    )


def test_match_compares_amounts_and_dates_by_value(client):
    other = "Date;Invoice;Amount\n20310304;A-1;7,25 EUR\n20310318;A-2;900,00 EUR\n20310402;A-3;310,00 EUR\n"
    assert client.run("match.two_sources", SIDES, files={"a.csv": ROWS, "b.csv": other}).data["rate"] == 1.0
    inline = {"left": [{"id": 1, "amount": "$(1,005.00)"}], "right": [{"id": "1", "amount": -1005}]}
    assert client.run("match.two_sources", inline).data["rate"] == 1.0


def test_match_rejects_text_opposite_numbers_but_not_mixed_identifiers(client):
    left = [{"id": "1", "code": "17", "amount": "5.00"}, {"id": "2", "code": "18", "amount": "6.00"}]
    left.append({"id": "new", "code": "B-4", "amount": "7.00"})
    assert client.run("match.two_sources", {"left": left, "right": left}).data["rate"] == 1.0
    right = [row | {"amount": "five coins"} for row in left]
    assert '"five coins"' in client.run("match.two_sources", {"left": left, "right": right}).error.message


def test_monthly_reconcile_passes_on_warnings_and_currencies(client):
    data = client.run("monthly_reconcile", files={"ledger.csv": ROWS, "bank.csv": STATEMENT}, timeout=60).data
    assert data["rate"] == 1.0
    assert data["warnings"] == ["Excluded as not data: line 5 of bank.csv."]
    files = {"ledger.csv": "invoice,amount\nA-1,$5.00\n", "bank.csv": "invoice,amount\nA-1,€5.00\n"}
    assert "different currencies" in client.run("monthly_reconcile", files=files, timeout=60).error.message


def test_report_prints_the_warnings_of_earlier_steps(client, publish_workflow):
    name = publish_workflow("""
        steps:
          - {id: fetch, skill: bills.fetch}
          - {id: clean, skill: data.clean, params: {rules: [trim]}}
          - {id: report, skill: report.generate, params: {totals: [Amount]}}
    """)
    assert "line 5 of a.csv" in client.run(name, files={"a.csv": STATEMENT}).data["markdown"]


def build_pdf(rows):
    """Return a one-page PDF with `rows` in a ruled table."""
    content = "".join(
        f"{50 + 120 * column} {700 - 20 * index} 120 20 re S "
        f"BT /F 10 Tf {55 + 120 * column} {706 - 20 * index} Td ({cell}) Tj ET\n"
        for index, row in enumerate(rows)
        for column, cell in enumerate(row)
    )
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>>",
        f"<</Length {len(content)}>>\nstream\n{content}endstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF\n".encode()


def test_pdf_table_excludes_its_title_and_balance(client):
    files = {"a.pdf": build_pdf([["Statement", "", ""], *(line.split(",") for line in STATEMENT.splitlines())])}
    (table,) = client.run("pdf.extract_tables", files=files).data["tables"]
    assert [row["Amount"] for row in table["rows"]] == ["7.25", "900.00", "310.00"]
    assert [row["line"] for row in table["excluded_rows"]] == [1, 6]
    assert client.run("pdf.extract_tables", {"keep_lines": "all"}, files=files).data["tables"][0]["count"] == 4


DIRECTED_ROWS = "Date,Direction,Amount\n2031-03-04,Debit,7.25\n2031-03-18,Credit,900.00\n2031-04-02,Debit,310.00\n"


def test_profile_sums_each_direction_separately(client):
    data = client.run("data.profile", files={"a.csv": DIRECTED_ROWS}).data
    assert data["columns"][2]["sums_by_direction"] == {"Debit": "317.25", "Credit": "900.00"}
    assert "Set negative_side" in data["warnings"][0]
    signed = client.run("data.profile", {"negative_side": "debit"}, files={"a.csv": DIRECTED_ROWS}).data
    assert signed["columns"][2]["sum"] == "582.75"


@pytest.mark.parametrize("is_inline", [False, True])
def test_report_total_of_mixed_directions_needs_negative_side(client, is_inline):
    files = {"a.csv": DIRECTED_ROWS}
    params = {"totals": ["Amount"]}
    if is_inline:
        params["rows"] = client.run("bills.fetch", files=files).data["rows"]
    assert client.run("report.generate", params, files=files).error.code == "AMBIGUOUS"
    signed = client.run("report.generate", params | {"negative_side": "debit"}, files=files)
    assert signed.data["totals"] == {"Amount": "582.75"}


@pytest.mark.parametrize(("cells", "option"), [(("1.500", "2.250"), "decimal"), (("9.00", "2.00 CR"), "negative_side")])
def test_profile_warns_about_a_column_with_two_readings(client, cells, option):
    data = client.run("data.profile", files={"a.csv": "Payee;Amount\nA;{}\nB;{}\n".format(*cells)}).data
    assert f"Set {option}" in data["warnings"][0]


def test_match_rejects_amounts_that_agree_only_with_a_thousands_separator(client):
    files = {"a.csv": "invoice,amount\nA,1500\nB,2250\n", "b.csv": "invoice,amount\nA,1.500\nB,2.250\n"}
    assert "Set decimal" in client.run("match.two_sources", SIDES, files=files).error.message
    assert client.run("match.two_sources", SIDES | {"decimal": ","}, files=files).data["rate"] == 1.0


def test_period_that_selects_nothing_names_the_range_of_dates(client):
    data = client.run("bills.fetch", {"period": "2030-01"}, files={"a.csv": ROWS}).data
    assert "from 2031-03-04 to 2031-04-02" in data["warnings"][0]


def test_monthly_reconcile_takes_reading_options_for_each_file(client):
    bank = "Gebucht;Gültig;Invoice;Amount\n04.03.2031;05.03.2031;A-1;7,25\n18.03.2031;01.04.2031;A-2;900\n"
    files = {"ledger.csv": ROWS, "bank.csv": bank.encode("cp1252")}
    params = {"month": "2031-03", "encoding": {"bank.csv": "cp1252"}}
    assert "Set date_column" in client.run("monthly_reconcile", params, files=files, timeout=60).error.message
    params |= {"date_column": {"bank.csv": "Gebucht"}, "decimal": {"bank.csv": ","}, "header_row": 1}
    assert client.run("monthly_reconcile", params, files=files, timeout=60).data["rate"] == 1.0


def test_period_needs_no_date_column_if_every_choice_selects_the_same_rows(client):
    text = "Booked,Value date,Amount\n2031-03-04,2031-03-05,1.50\n2031-04-02,2031-04-03,2.75\n"
    assert client.run("bills.fetch", {"period": "2031-03"}, files={"a.csv": text}).data["count"] == 1
