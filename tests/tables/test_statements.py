"""Bank, card and accounting exports: which rows are data, and what their amounts and dates mean."""

import csv
import datetime
import io
import random
import subprocess
import sys
from decimal import Decimal

import openpyxl
import pytest

from skillq import SkillError, tables

HEADER = "Date,Payee,Amount\n"
BODY = "2031-03-04,Bakery,-7.25\n2031-03-18,Wages,900.00\n2031-04-02,Garage,-310.00\n"
BODY_SUM = Decimal("582.75")


def read_records(content, **options):
    content = content if isinstance(content, bytes) else content.encode()
    return tables.Records.of_table(tables.read_file(content, "bank.csv", **options))


def sum_column(records, name="Amount"):
    return sum(Decimal(row[name] or 0) for row in records.rows)


def list_excluded_lines(records):
    return [row.line for row in records.excluded_rows]


@pytest.mark.parametrize("line_count", [1, 5, 70, 6000])
@pytest.mark.parametrize("line", ["Notice {}", "Field {},value", "Terms, rates, fees, and part {}"])
def test_table_is_found_below_a_preamble_of_any_length(line_count, line):
    records = read_records("".join(line.format(number) + "\n" for number in range(line_count)) + HEADER + BODY)
    assert sum_column(records) == BODY_SUM
    assert list_excluded_lines(records) == list(range(1, line_count + 1))


def test_header_row_applies_below_a_long_preamble():
    assert sum_column(read_records("Notice\n" * 90 + HEADER + BODY, header_row=91)) == BODY_SUM


@pytest.mark.parametrize(
    ("text", "expected_lines"),
    [
        (HEADER + BODY + "\n,Closing balance,1582.75\n", [6]),
        (HEADER + BODY + ",Yhteensä,582.75\n", [5]),
        (HEADER + BODY + "2031-04-02,,582.75\n", [5]),
        (HEADER + "Total,,582.75\n" + BODY, [2]),
        (HEADER + BODY + "Thank you\n共3笔记录\n已支出:2笔,317.25元\n", [5, 6, 7]),
        (HEADER + BODY.replace("00\n", "00\n,Subtotal,892.75\n", 1) + ",Subtotal,-310.00\n", [4, 6]),
        (HEADER + BODY.replace("25\n", "25\nPage 1 of 2\n" + HEADER), [3, 4]),
        (HEADER + "2031-03-01,Opening balance,100.00\n" + BODY + "2031-04-30,Closing balance,682.75\n", [2, 6]),
        (HEADER + BODY + "\n2031-03-01,Anfangssaldo,100.00\n2031-04-30,Endsaldo,682.75\n", [6, 7]),
        (HEADER + BODY + "2031-04-30,本月合计,582.75\n2031-04-30,本年累计,9582.75\n", [5, 6]),
        (HEADER + BODY + "\nCategory,Count,Sum\nFood,1,-7.25\nCar,1,-310.00\n", [6, 7, 8]),
        ("Item,Qty,Amount\nA,1,500.00\nB,2,82.75\n,Subtotal,582.75\n,VAT,58.28\n,Total,641.03\n", [4, 5, 6]),
    ],
)
def test_summary_rows_are_excluded_and_reported_by_line(text, expected_lines):
    records = read_records(text)
    assert sum_column(records) == BODY_SUM
    assert list_excluded_lines(records) == expected_lines
    assert ", ".join(map(str, expected_lines)) in records.warnings[0]


@pytest.mark.parametrize(
    "row",
    [
        "2031-04-02,Closing balance,1582.75",
        "2031-04-05,Ending balance on this statement,1582.75",
        "2031-04-30,Total,582.75",
        "2031-04-02,Razem,582.75",
    ],
)
def test_complete_row_that_may_be_a_summary_is_ambiguous_until_its_line_is_listed(row):
    text = f"{HEADER}{BODY}{row}\n"
    with pytest.raises(SkillError, match=r"AMBIGUOUS: Line 5 of bank\.csv"):
        read_records(text)
    assert len(read_records(text, keep_lines=[5]).rows) == 4
    assert sum_column(read_records(text, skip_lines={"bank.csv": [5], "other.csv": [2]})) == BODY_SUM


@pytest.mark.parametrize("payee", ["Total", "TOTAL 4411 LYON", "New Balance", "Balance transfer", "Lump sum", "合计"])
@pytest.mark.parametrize("index", [0, 1, 3])
def test_transaction_whose_payee_resembles_a_label_is_kept(payee, index):
    lines = BODY.splitlines()
    lines.insert(index, f"2031-04-09,{payee},-60.00")
    assert sum_column(read_records(HEADER + "\n".join(lines))) == BODY_SUM - 60


@pytest.mark.parametrize("step", [1, -1])
def test_dated_rows_that_only_repeat_the_running_balance_are_excluded(step):
    lines = [
        "2031-03-01,Stan początkowy,,,100.00",
        "2031-03-04,Bakery,7.25,,92.75",
        "2031-03-18,Wages,,900.00,992.75",
        "2031-03-31,Stan końcowy,,,992.75",
    ]
    assert list_excluded_lines(read_records("\n".join(["Date,Text,Debit,Credit,Balance", *lines[::step]]))) == [2, 5]


def test_repeated_amount_without_a_fee_is_no_running_balance():
    text = "Date,Amount,Fee\n2031-03-01,10.00,0.30\n2031-03-02,10.00,0.30\n2031-03-03,10.00,\n"
    assert len(read_records(text).rows) == 3


def test_complete_row_below_an_empty_line_is_kept_with_a_warning():
    records = read_records(HEADER + BODY + "\n2031-04-09,Available funds,50.00\n")
    assert len(records.rows) == 4
    assert records.warnings[0].startswith("Line 6 of bank.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$(8.00)", "-8.00"),
        ("$+8.00", "8.00"),
        ("- $8.00", "-8.00"),
        ("\uffe58.00", "8.00"),
        ("8.00元", "8.00"),
        ("-8.00 EUR", "-8.00"),
        ("CHF 1'008.50", "1008.50"),
        ("8.00 Dr", "-8.00"),
        ("2 400", "2400"),
        ("1\u202f008,50 €", "1008.50"),
        ("1,20,008.00", "120008.00"),
    ],
)
def test_amount_spellings_are_read_as_numbers(text, expected):
    assert read_records(f"Payee;Amount\nBakery;{text}\n").rows[0]["Amount"] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2031/3/4 9:10", "2031-03-04 09:10:00"),
        ("14.03.31", "2031-03-14"),
        ("2031年3月4日", "2031-03-04"),
        ("04-Mar-31", "2031-03-04"),
        ("4. März 2031", "2031-03-04"),
        ("3/14/2031 1:05 PM", "2031-03-14 13:05:00"),
    ],
)
def test_date_spellings_are_read_as_dates(text, expected):
    assert read_records(f"Date;Amount\n{text};5\n").rows[0]["Date"] == expected


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "9OO.00", "see note"])
def test_nearly_numeric_column_names_the_other_cell(cell):
    records = read_records(HEADER + BODY.replace("900.00", cell))
    assert len(records.rows) == 3
    assert f'"{cell}"' in records.warnings[0]
    assert "line 3 of bank.csv" in records.warnings[0]


def test_reading_leaves_the_csv_field_size_limit_unchanged():
    code = (
        "import csv; csv.field_size_limit(50); from skillq import tables\n"
        "table = tables.read_file(b'a,b\\n1,' + b'x' * 200_000, 'a.csv')\n"
        "print(len(table.rows[0][1]), csv.field_size_limit())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "200000 50\n"


AMOUNT_FORMATS = [
    lambda value: f"{value:.2f}",
    lambda value: f"{value:+,.2f}",
    lambda value: f"${value:,.2f}" if value > 0 else f"$({-value:,.2f})",
    lambda value: f"{abs(value):,.2f} {'Cr' if value > 0 else 'Dr'}",
    lambda value: f"{abs(value):.2f}{'' if value > 0 else '-'}",
    lambda value: f"\uffe5{value:.2f}",
    lambda value: f"{value:,.2f} EUR".translate(str.maketrans(",.", ".,")),
    lambda value: f"{value:,.2f}".translate(str.maketrans(",.", " ,")),
]
DATE_FORMATS = ["%Y-%m-%d", "%d.%m.%Y", "%d.%m.%y", "%m/%d/%Y", "%d %b %Y", "%Y/%m/%d 9:10", "%Y年%m月%d日", "%Y%m%d"]
PREAMBLE_ROWS = [["Statement"], [], ["Account", "0012345"], ["Period", "2031-03-01"], ["账单; 明细, 说明"], ["-" * 20]]
PAYEES = ["Bakery", "Total", "Smith, Jones & Co", "地铁", "Shop 24", 'The "Inn"', "Müller; Söhne"]


def generate_statement(rng):
    """Return the content of a random CSV or xlsx statement, and the amounts of its transactions."""
    format_amount = rng.choice(AMOUNT_FORMATS)
    date_format = rng.choice(DATE_FORMATS)
    amounts = [Decimal(rng.choice([-1, 1]) * rng.randint(1, 500_000)) / 100 for _ in range(rng.randint(1, 50))]
    rows = [["Date", "Payee", "Amount"]]
    subtotal_index = rng.randrange(3 * len(amounts))
    for index, amount in enumerate(amounts):
        day = datetime.date(2031, 3, 1) + datetime.timedelta(days=index + rng.randrange(20))
        rows.append([day.strftime(date_format), rng.choice(PAYEES), format_amount(amount)])
        if index == subtotal_index:
            rows.append(["", rng.choice(["Subtotal", "Mellomsum", "小计"]), format_amount(sum(amounts[: index + 1]))])
    footer_rows = [
        [],
        ["", rng.choice(["Total", "Razem", "本期合计"]), format_amount(sum(amounts))],
        ["", rng.choice(["Closing balance", "Stan konta"]), format_amount(sum(amounts) + 1000)],
        ["End of statement"],
        ["Transactions", str(len(amounts))],
    ]
    rows += rng.sample(footer_rows, rng.randint(0, 5))
    order = rng.choice([(0, 1, 2), (0, 2, 1), (1, 0, 2)])
    rows = [[row[index] for index in order] if len(row) == 3 else row for row in rows]
    rows = rng.choices(PREAMBLE_ROWS, k=rng.choice([0, 2, 9, 80])) + rows
    if rng.random() < 0.1:
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(content := io.BytesIO())
        return content.getvalue(), amounts
    csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t|")).writerows(rows)
    return text.getvalue().encode(), amounts


def test_generated_statements_give_their_amounts_or_an_error_that_names_the_option():
    errors = []
    for seed in range(500):
        content, amounts = generate_statement(random.Random(seed))
        try:
            records = read_records(content)
        except SkillError as error:
            errors.append(error)
        else:
            assert [Decimal(row["Amount"]) for row in records.rows] == amounts, seed
    assert len(errors) < 15
    for error in errors:
        assert error.code == "AMBIGUOUS"
        assert any(option in str(error) for option in ("day_first", "keep_lines", "header_row", "negative_side"))


def join_lines(text):
    return text.replace(" / ", "\n") + "\n"


@pytest.mark.parametrize(
    ("text", "summary_lines"),
    [
        (HEADER + BODY + "2031-04-22,New balance,1713.19", [5]),
        (HEADER + BODY + "2031-04-30,CLOSING BAL,13.19", [5]),
        (HEADER + BODY + "2031-04-30,Loppusaldo,1713.19", [5]),
        (HEADER + BODY + "2031-04-30,Остаток,1582.75", [5]),
        (HEADER + BODY + "2031-04-30,,1713.19", [5]),
        ("Начало: 1130.44 /  / " + HEADER + BODY + "2031-04-30,Остаток,1713.19", [7]),
        (HEADER + "2031-03-01,Starting bal.,1130.44 / " + BODY, [2]),
        (HEADER + "2031-04-30,Razem,582.75 / " + BODY, [2]),
        (HEADER + BODY + "2031-04-30,Money out,-317.25 / 2031-04-30,Money in,900.00", [5, 6]),
        (HEADER + BODY + "2031-04-30,In,900.00 / 2031-04-30,Out,317.25 / 2031-04-30,Net,582.75", [5, 6, 7]),
        (HEADER + BODY + "2031-04-30,Entries,3", [5]),
        (HEADER + "2031-03-04,Wages,582.75 / 2031-03-31,Total,582.75", [3]),
        (
            HEADER + "2031-03-04,A,-7.25 / 2031-03-18,B,900.00 / 2031-03-31,March,892.75 / "
            "2031-04-02,C,-300.50 / 2031-04-03,D,-9.50 / 2031-04-30,April,-310.00",
            [4, 7],
        ),
        (
            HEADER + "2031-03-04,A,-7.25 / 2031-03-04,Stan,123.19 / 2031-03-18,B,900.00 / 2031-03-18,Stan,1023.19 / "
            "2031-04-02,C,-310.00 / 2031-04-02,Stan,713.19",
            [3, 5, 7],
        ),
        (
            HEADER + "2031-03-04,A,100.00 / 2031-03-18,B,200.00 / 2031-03-31,March,300.00 / "
            "2031-04-02,C,282.75 / 2031-04-30,April,282.75",
            [4, 6],
        ),
        (HEADER + BODY.replace("900.00\n", "900.00\n2031-03-31,Month end balance,2023.19\n"), [4]),
        (
            "Date,Payee,Amount,Side / 2031-03-04,A,7.25,D / 2031-03-18,B,500.00,C / 2031-04-02,C,75.50,D / "
            "2031-04-30,Net,417.25,C",
            [5],
        ),
        ("Item,Amount / All items,582.75 / A,500.00 / B,80.00 / C,2.75", [2]),
        ("Item,Amount / A,194.25 / B,194.25 / C,194.25 / All items,582.76", [5]),
        ("Item,Amount / A,500.00 / B,80.00 / C,2.75 / Mean,194.25", [5]),
        ("Item,Amount / A,500.00 / B,82.75 / Total,582.75 / Largest,500.00", [5]),
        ("Ref,Payee,Amount / T1,A,500.00 / T2,B,80.00 / T3,C,2.75 / ,Stan konta,13.19", [5]),
    ],
)
def test_summary_that_fits_the_columns_is_ambiguous_until_its_lines_are_skipped(text, summary_lines):
    with pytest.raises(SkillError, match=rf"AMBIGUOUS: Line {summary_lines[0]} of bank\.csv") as error:
        read_records(join_lines(text))
    assert ", ".join(map(str, summary_lines[1:])) in error.value.message
    assert sum_column(read_records(join_lines(text), skip_lines=summary_lines)) == BODY_SUM
    kept_records = read_records(join_lines(text), keep_lines=summary_lines)
    assert set(list_excluded_lines(kept_records)).isdisjoint(summary_lines)


RUNNING_BALANCE = (
    "Date,Payee,Amount,Balance / 2031-03-04,A,-7.25,92.75 / 2031-03-18,B,900.00,992.75 / 2031-04-02,C,-310.00,682.75"
)


@pytest.mark.parametrize(
    ("text", "expected_lines"),
    [
        (RUNNING_BALANCE + " / 2031-04-09,Stan,682.75,682.75", [5]),
        (RUNNING_BALANCE + " / 2031-04-09,Stan,682.75,", [5]),
        ("Region,Amount / Total,582.75 / North,500.00 / South,82.75", [2]),
        ("No,Name,Amount / A-1,Ann,500.00 / A-2,Bob,82.75 / Subtotal,,582.75 / VAT,,58.28 / Due,,641.03", [4, 5, 6]),
        (
            "Account,Amount / Sales,900.00 / Fees,82.75 / Total Income,982.75 / Parts,-100.00 / Gross Profit,882.75 / "
            "Rent,-200.00 / Wages,-100.00 / Total Expenses,-300.00 / Net Income,582.75",
            [4, 6, 9, 10],
        ),
        (
            HEADER + "2031-03-04,A,-7.25 / 2031-03-18,B,900.00 / 2031-03-31,Total March,892.75 / "
            "2031-04-02,C,-300.50 / 2031-04-03,D,-9.50 / 2031-04-30,Total April,-310.00",
            [4, 7],
        ),
        (HEADER + BODY.replace("900.00\n", "900.00\n2031-03,Month,892.75\n"), [4]),
        (HEADER + BODY + "2031-05-01 10:22,Page 1 of 1", [5]),
    ],
)
def test_summary_that_the_arithmetic_proves_is_excluded(text, expected_lines):
    records = read_records(join_lines(text))
    assert sum_column(records) == BODY_SUM
    assert list_excluded_lines(records) == expected_lines


@pytest.mark.parametrize(
    "text",
    [
        RUNNING_BALANCE + " / 2031-04-30,Total,582.75,1265.50",
        RUNNING_BALANCE + " / 2031-04-30,New Balance,990.00,1672.75",
        RUNNING_BALANCE + " / ,Pharmacy,-3.00,679.75",
        HEADER + BODY + "2031-04-30,Interest on balance,2.13",
        HEADER + BODY + "2031-04-30,Wages,900.00",
        HEADER + BODY + "########,Tea,-2.00 / 2031-04-09,Tea,-1.00",
        HEADER + BODY + "47945,Tea,-2.00 / 2031-04-09,Tea,-1.00",
        "时间,对方,收/支,金额,支付方式 / 2031-03-01,甲,支出,90.00,余额 / 2031-03-05,乙,支出,4.00,银行卡 / "
        "2031-03-09,丙,支出,7.00,银行卡 / 2031-03-31,,支出,60.00,账户余额",
        "Date,Payee,Memo,Amount / 2031-03-01,Shell,Fuel,60.00 / 2031-03-08,Total,,60.00 / 2031-03-09,Inn,Meal,7.00",
        "Class,Room,Seats / Yoga,A,20 / Spin,B,15 / Balance,A,12",
        "Name,Born,Age / Ada,1815-12-10,36 / Alan,1912-06-23,41 / Grace,1906-12-09,85 / Homer,,",
    ],
)
def test_data_row_that_resembles_a_summary_is_kept(text):
    assert read_records(join_lines(text)).excluded_rows == []


def test_account_named_like_a_balance_stays_in_a_trial_balance():
    text = "Account,Debit,Credit / Bank,900.00, / Opening Balance Equity,,600.00 / Sales,,450.00 / Rent,150.00, / "
    records = read_records(join_lines(text + "TOTAL,1050.00,1050.00"))
    assert sum_column(records, "Credit") == 1050


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (HEADER + "2031-03-04,A,1.10 / ,B,2.20 / 2031-03-05,C,9.10 / 2031-03-06,D,3.40", "Line 3 .* has no date"),
        (HEADER + "Pending,Taxi,-12.00 / " + BODY, "Line 2 .* has no date"),
        (
            "Date,Account,Debit,Credit / 2031-03-04,Rent,80.00, / ,Bank,,80.00 / 2031-03-05,Fuel,5.00, / ,Bank,,5.00",
            "Line 3 .* has no date.* line 5",
        ),
        (
            "Date,Account,Memo,Debit,Credit / 2031-03-04,Rent,Flat,80.00, / ,Bank,Flat,,80.00 / "
            "2031-03-05,Fuel,Van,5.00, / ,Bank,Van,,5.00",
            "Line 5 .* has no date",
        ),
        (HEADER + "2031-03-02,-50.00 / " + BODY, "Line 2 .* amount in a text column"),
        (HEADER + '2031-03-01,"27 screen,100.00 / 2031-03-02,Disk 3.5",20.00 / ' + BODY, "quotation mark"),
        (
            "Date,Item,Amount,Note / 2031-03-04,A,10.00,x / 2031-03-05,B,1,500.00 / 2031-03-06,C,2.00,y",
            '"1,500.00" without quotation',
        ),
        ("Store,Week 1,Week 2 / Leeds,closed,shut / York,5,6 / Bath,7,8", "Set header_row to 1 or 2"),
        ("Store,2030,2031 / Leeds,closed,closed / York,5,6 / Bath,7,8", "Set header_row to 1 or 2"),
        (HEADER + "31/03/14,A,1.00 / 31/03/15,B,5.00", "Set day_first"),
        ("日期,金额 / 25/03/14,1.00", "Set day_first"),
    ],
)
def test_table_with_two_readings_is_ambiguous(text, expected_message):
    with pytest.raises(SkillError, match=f"(?s)AMBIGUOUS.*{expected_message}"):
        read_records(join_lines(text))


def test_second_table_with_swapped_columns_is_not_offered_for_joining():
    text = "Date,Debit,Credit / 2031-03-04,1.00, / 2031-03-05,,2.00 /  / Date,Credit,Debit / 2031-03-06,4.00,"
    with pytest.raises(SkillError, match="header_row") as error:
        read_records(join_lines(text))
    assert "skip_lines" not in error.value.message


def test_date_that_is_merged_across_rows_applies_to_each():
    workbook = openpyxl.Workbook()
    for row in (["Date", "Payee", "Amount"], [datetime.date(2031, 3, 4), "A", 10], [None, "B", 19]):
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.save(content := io.BytesIO())
    assert [row["Date"] for row in read_records(content.getvalue()).rows] == ["2031-03-04", "2031-03-04"]


def test_summaries_are_found_in_a_table_longer_than_the_scanned_rows():
    rows = "".join(f"Item {'abc'[number % 3]},{number % 89}.37\n" for number in range(25_000))
    total = sum(Decimal(f"{number % 89}.37") for number in range(25_000))
    with pytest.raises(SkillError, match=r"Line 2 .* the sum of the rows below"):
        read_records(f"Item,Amount\nEverything,{total}\n{rows}")


def build_directed_statement(title, debit, credit):
    return join_lines(
        f"Date,Payee,{title},Amount,Balance / 2031-03-04,A,{debit},7.25,92.75 / 2031-03-18,B,{credit},900.00,992.75 / "
        f"2031-04-02,C,{debit},310.00,682.75"
    )


@pytest.mark.parametrize(
    ("title", "debit", "credit"),
    [
        ("收/支", "支出", "收入"),
        ("Kz", "S", "H"),
        ("Type", "Debit", "Credit"),
        ("Af Bij", "Af", "Bij"),
        ("X", "", "CR"),
    ],
)
def test_direction_column_gives_a_warning_or_signs_the_amounts(title, debit, credit):
    content = build_directed_statement(title, debit, credit).encode()
    assert "Set negative_side" in read_records(content).warnings[0]
    for negative_side, expected_sum in (("debit", BODY_SUM), ("credit", -BODY_SUM)):
        records = tables.Records.of_table(tables.read_file(content, "bank.csv"), negative_side=negative_side)
        assert sum_column(records) == expected_sum
        assert sum_column(records, "Balance") == Decimal("1768.25")
        assert records.warnings == []
        assert tables.load(records.rows, None, negative_side=negative_side).rows == records.rows


def test_running_balance_reveals_a_direction_column_in_any_language():
    content = build_directed_statement("Suunta", "Otto", "Pano").encode()
    assert '"Suunta"' in read_records(content).warnings[0]
    assert sum_column(tables.Records.of_table(tables.read_file(content, "a"), negative_side="debit")) == BODY_SUM


@pytest.mark.parametrize(
    "text",
    [
        build_directed_statement("收/支", "支出", "支出"),
        join_lines("Payee,Card type,Amount / A,Debit,7.25 / B,Credit,9.00"),
        join_lines("Item,Size,Amount / A,S,7.25 / B,M,9.00 / C,H,1.00"),
        build_directed_statement("Type", "Debit", "Credit").replace("Debit,", "Debit,-"),
    ],
)
def test_amounts_of_one_direction_or_with_signs_give_no_warning(text):
    assert read_records(text).warnings == []
