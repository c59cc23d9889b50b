"""python.run returns pandas and numpy values with their labels, digits and elements."""

import pytest

SETUP = """import numpy as np, pandas as pd
df = pd.DataFrame({"r": ["a", "b", "a"], "x": [1, 2, 3]})
"""
RESULTS = {
    "df": [{"r": "a", "x": 1}, {"r": "b", "x": 2}, {"r": "a", "x": 3}],
    "df[df.x > 2]": [{"r": "a", "x": 3}],
    "df.describe().head(2)": [{"index": "count", "x": 3.0}, {"index": "mean", "x": 2.0}],
    "df[['x']].corr()": [{"index": "x", "x": 1.0}],
    "df.head(1).T": [{"index": "r", "0": "a"}, {"index": "x", "0": 1}],
    "df.groupby('r').agg({'r': 'count'})": [{"r_label": "a", "r": 2}, {"r_label": "b", "r": 1}],
    "df.groupby('r').agg({'x': ['min', 'max']}).head(1)": [{"r": "a", "x_min": 1, "x_max": 3}],
    "df.groupby([2030, 2031, 2030] * np.ones(3, int))[['x']].sum()": [{"index": 2030, "x": 4}, {"index": 2031, "x": 2}],
    "pd.DataFrame([[1, 2]], columns=['a', 'a'])": [{"a": 1, "a.1": 2}],
    "df.set_index('r').x": [{"r": "a", "x": 1}, {"r": "b", "x": 2}, {"r": "a", "x": 3}],
    "df.groupby('r').x.sum()": {"a": 4, "b": 2},
    "pd.Series([0.1 + 0.2, 1e-20, np.nan, np.inf])": {"0": 0.1 + 0.2, "1": 1e-20, "2": None, "3": "inf"},
    "{'top': df.describe().head(1), 'total': df.x.sum()}": {"top": [{"index": "count", "x": 3.0}], "total": 6},
    "df.r.unique()": ["a", "b"],
    "df.columns": ["r", "x"],
    "np.arange(2000)": list(range(2000)),
    "np.array([[1.5, np.nan]])": [[1.5, None]],
    "np.array(['2030-01-02'], dtype='datetime64[ns]')": ["2030-01-02T00:00:00.000000000"],
    "np.ma.array([1, 2], mask=[False, True])": [1, None],
    "df.x.where(df.x > 1).iloc[0]": None,
    "{1: 'a', '1': 'b'}": [[1, "a"], ["1", "b"]],
}


@pytest.mark.parametrize("expression", RESULTS)
def test_result_keeps_labels_and_values(client, expression):
    result = client.run("python.run", {"code": SETUP + expression})
    assert result.data == {"result": RESULTS[expression]}, result
