"""Convert the value of the code to JSON without losing labels, digits or elements."""

import datetime
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from skillq.runtime.encoding import encode


def convert_value(value: Any, variables: Sequence[Any] = ()) -> Any:
    """Convert `value` to JSON types. `variables`, the code's globals, may include the source of a DataFrame's rows."""
    if value is None or type(value) in (int, bool):
        return value
    if _is_instance(value, "pandas", "DataFrame"):
        return _convert_frame(value, keeps_labels=not _has_row_numbers(value, variables))
    if _is_instance(value, "pandas", "Series"):
        return _convert_series(value)
    if _is_instance(value, "pandas", "Index") or _is_instance(value, "pandas.api.extensions", "ExtensionArray"):
        return [_convert_cell(item) for item in value]
    if _is_instance(value, "numpy", "ndarray"):
        return _convert_array(value)
    if _is_instance(value, "numpy", "generic") or _is_instance(value, "pandas", "Period", "Interval", "Timedelta"):
        return _convert_cell(value)
    if _is_missing(value):
        return None
    if isinstance(value, list | tuple):
        return [convert_value(item, variables) for item in value]
    if isinstance(value, dict):
        keys = [_format_label(key) for key in value]
        items = [convert_value(item, variables) for item in value.values()]
        if len(set(keys)) < len(keys):  # Such as 1 and "1".
            return [[convert_value(key), item] for key, item in zip(value, items, strict=True)]
        return dict(zip(keys, items, strict=True))
    try:
        encode(value)
    except ValueError:
        return repr(value)
    return value


def _is_instance(value: Any, module_name: str, *class_names: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in class_names))


def _is_missing(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)


def _convert_cell(value: Any) -> Any:
    """Convert an element of a pandas or numpy container, in which NaN means a missing value."""
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return float(value) if math.isfinite(value) else str(value)
    if type(value) in (int, bool, str):
        return value
    if _is_missing(value):
        return None
    if isinstance(value, datetime.datetime):
        has_fraction = value.microsecond % 1000 or getattr(value, "nanosecond", 0)
        return value.isoformat(timespec="auto" if has_fraction else "milliseconds")
    if _is_instance(value, "pandas", "Timedelta"):
        return value.isoformat()
    if _is_instance(value, "pandas", "Period", "Interval"):
        return str(value)
    if _is_instance(value, "numpy", "datetime64", "timedelta64", "longdouble", "clongdouble"):
        return None if value != value else str(value)
    if _is_instance(value, "numpy", "void") and value.dtype.names:
        return {name: _convert_cell(value[name]) for name in value.dtype.names}
    if _is_instance(value, "numpy", "generic"):
        return _convert_cell(value.item())
    return convert_value(value)


def _convert_array(array: Any) -> Any:
    numpy = sys.modules["numpy"]
    if array.dtype.kind in "biu":
        return array.tolist()
    if _is_instance(array, "numpy.ma", "MaskedArray"):
        return _convert_array(numpy.where(numpy.ma.getmaskarray(array), None, array.data))
    array = numpy.asarray(array)  # A row of a matrix would again have two dimensions.
    return [_convert_cell(item) for item in array] if array.ndim else _convert_cell(array[()])


def _convert_series(series: Any) -> Any:
    labels = [_format_label(label) for label in series.index]
    if len(set(labels)) < len(labels):
        return _convert_frame(series.to_frame("value" if series.name is None else series.name), keeps_labels=True)
    return dict(zip(labels, map(_convert_cell, series), strict=True))


def _convert_frame(frame: Any, keeps_labels: bool) -> list[dict[str, Any]]:
    names = _make_unique(map(_format_column, frame.columns))
    columns = [[_convert_cell(item) for item in column] for _, column in frame.items()]
    for level in reversed(range(frame.index.nlevels if keeps_labels else 0)):
        name = frame.index.names[level]
        if name is None:
            name = "index" if frame.index.nlevels == 1 else f"level_{level}"
        name = _format_column(name)
        while name in names:
            name += "_label"
        names.insert(0, name)
        columns.insert(0, [_convert_cell(label) for label in frame.index.get_level_values(level)])
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _has_row_numbers(frame: Any, variables: Sequence[Any]) -> bool:
    """Return whether the index only numbers the rows of `frame`, or of a variable that they were selected from."""
    if _has_default_index(frame):
        return True
    if frame.index.names != [None] or frame.index.dtype.kind != "i" or frame.index.min() < 0:
        return False
    for source in variables:
        if not _is_instance(source, "pandas", "DataFrame") or len(source) <= frame.index.max():
            continue
        shared_names = [name for name in frame.columns if name in source.columns]
        if shared_names and _has_default_index(source):
            selected = source[shared_names[0]].loc[frame.index]
            if selected.equals(frame[shared_names[0]]):
                return True
    return False


def _has_default_index(frame: Any) -> bool:
    index = frame.index
    if index.empty:
        return True
    return (
        index.names == [None] and index.dtype.kind == "i" and index.equals(sys.modules["pandas"].RangeIndex(len(index)))
    )


def _format_label(label: Any) -> str:
    if isinstance(label, tuple):
        return str(tuple(map(_convert_cell, label)))
    converted = _convert_cell(label)
    if converted is None or isinstance(converted, bool):
        return encode(converted).decode()
    return str(converted)


def _format_column(name: Any) -> str:
    parts = name if isinstance(name, tuple) else [name]
    return "_".join(text for part in parts if (text := _format_label(part)))


def _make_unique(names: Iterable[str]) -> list[str]:
    """Number repeated names as `pandas.read_csv` does: a, a.1, a.2."""
    unique: dict[str, None] = {}
    for name in names:
        candidate = name
        count = 0
        while candidate in unique:
            count += 1
            candidate = f"{name}.{count}"
        unique[candidate] = None
    return list(unique)
