"""Read and write the CSV, xlsx and JSON tables that banks and spreadsheets export. It can be imported in a sandbox.

Cells are text, so ids keep their zeros and amounts stay exact. Only xlsx files need a package: openpyxl.
"""

from skillq.tables.amounts import PLAIN_NUMBER
from skillq.tables.cells import holds_data
from skillq.tables.csv_reader import find_file
from skillq.tables.csv_writer import deliver, deliver_sources, report_reading, write_csv
from skillq.tables.currencies import is_same_currency
from skillq.tables.dates import parse_compact_date
from skillq.tables.exclusion import exclude_rows
from skillq.tables.header_detection import from_rows
from skillq.tables.records import Records, load, load_sources, read_file, text_of
from skillq.tables.table import ExcludedRow, Table
from skillq.tables.type_inference import Column, collect_warnings, read_columns

__all__ = [
    "PLAIN_NUMBER",
    "Column",
    "ExcludedRow",
    "Records",
    "Table",
    "collect_warnings",
    "deliver",
    "deliver_sources",
    "exclude_rows",
    "find_file",
    "from_rows",
    "holds_data",
    "is_same_currency",
    "load",
    "load_sources",
    "parse_compact_date",
    "read_columns",
    "read_file",
    "report_reading",
    "text_of",
    "write_csv",
]
