import csv
import io
import json
import re


def run(table: str) -> dict[str, object]:
    rows = list(csv.DictReader(io.StringIO(table)))
    total = sum(int(re.sub(r"\D", "", row["amount"])) for row in rows)
    return {"total": total, "first": json.dumps(rows[0])}
