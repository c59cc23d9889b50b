import io

import pandas


def run(table: str) -> dict[str, object]:
    frame = pandas.read_csv(io.StringIO(table))
    return {"total": int(frame.groupby("region")["amount"].sum().sum())}
