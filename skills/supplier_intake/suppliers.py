"""The supplier records. These are functions, because a sandbox cannot reach a database on this machine."""

import contextlib
import difflib
import re
import sqlite3
from collections.abc import Collection, Iterator
from datetime import date
from pathlib import Path

import pydantic

import skillq
from skillq import tables

PROJECT_DIRECTORY = Path(__file__).parent
SCHEMA = """
CREATE TABLE IF NOT EXISTS certificates (
    supplier_id TEXT, kind TEXT, expires TEXT, file TEXT, job_id TEXT, PRIMARY KEY (supplier_id, kind)
)"""
LEGAL_FORMS = {"ltd", "limited", "inc", "llc", "gmbh", "ag", "sa", "bv", "co", "corp", "plc"}


class Match(pydantic.BaseModel):
    supplier_id: str
    supplier: str
    certain: bool


class Stored(pydantic.BaseModel):
    updated: bool


@contextlib.contextmanager
def open_database() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(PROJECT_DIRECTORY / "suppliers.db")) as connection, connection:
        connection.execute(SCHEMA)
        yield connection


def normalize_name(name: str, ignored_words: Collection[str] = ()) -> str:
    words = re.findall(r"\w+", name.casefold().replace(".", ""))
    return " ".join(word for word in words if word not in ignored_words)


@skillq.skill(name="supplier.match", domain="suppliers")
def match_supplier(holder: str) -> Match:
    """Find a company in suppliers.csv. Use when a document names a supplier."""
    content = (PROJECT_DIRECTORY / "suppliers.csv").read_bytes()
    suppliers = tables.Records.of_table(tables.read_file(content, "suppliers.csv"))
    name_column = suppliers.column("name")
    id_column = suppliers.column("id")
    rows = [row for row in suppliers.rows if row[name_column]]
    exact_rows = [row for row in rows if normalize_name(row[name_column]) == normalize_name(holder)]
    rows_by_name = {normalize_name(row[name_column], LEGAL_FORMS): row for row in rows}
    similar_names = difflib.get_close_matches(normalize_name(holder, LEGAL_FORMS), rows_by_name, n=1, cutoff=0.85)
    if not exact_rows and not similar_names:
        raise skillq.SkillError("UNKNOWN_SUPPLIER", f'"{holder}" is not in suppliers.csv. Add it, then retry the job.')
    row = exact_rows[0] if exact_rows else rows_by_name[similar_names[0]]
    return Match(supplier_id=row[id_column], supplier=row[name_column], certain=len(exact_rows) == 1)


@skillq.skill(name="supplier.record_certificate", domain="suppliers")
def record_certificate(supplier_id: str, kind: str, expires: date, file: str) -> Stored:
    """Store a certificate, unless one that lasts longer is there. Use when a supplier has sent one."""
    with open_database() as connection:
        cursor = connection.execute(
            """INSERT INTO certificates VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
               SET expires = excluded.expires, file = excluded.file, job_id = excluded.job_id
               WHERE excluded.expires >= expires""",
            [supplier_id, kind, expires.isoformat(), file, skillq.current_job().id],
        )
    return Stored(updated=cursor.rowcount > 0)
