"""Encode a user's value as JSON, or raise ValueError with the reason why JSON cannot represent it exactly.

Published bundles import `encode` from this module, so neither may be renamed.
"""

import functools
import json
import re
import sys
from collections.abc import Callable
from typing import Any

# Only a key that `json` converts from a number, a boolean or None can duplicate a string key.
_CONVERTED_KEY = re.compile(rb'"(?:-?[0-9][0-9.e+-]*|true|false|null)":')
_LOSSY_SCHEMA = r"'type': '(?:any|union|datetime|timedelta)'|'allow'|[sS]ecret"


class EncodingDepthError(ValueError):
    """The value is nested so deeply that encoding it exceeds the recursion limit."""


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Return whether `value` is an instance of one of the classes `names` of `module`, without importing `module`.

    A value cannot be of a type whose module has not been imported.
    """
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], name) for name in names))


def is_secret(value: Any) -> bool:
    return is_instance(value, "pydantic.types", "Secret", "SecretStr", "SecretBytes")


def has_nanoseconds(value: Any) -> bool:
    """Return whether `value` is a pandas Timestamp or Timedelta that is not a whole number of microseconds."""
    if is_instance(value, "pandas", "Timestamp"):
        return bool(value.nanosecond)
    return is_instance(value, "pandas", "Timedelta") and bool(value.nanoseconds)


def convert_value(value: Any) -> Any:
    """Convert the outermost level of a `value` that `json` does not support.

    Raises TypeError for an unsupported type, and ValueError if the conversion would lose information.
    """
    if is_instance(value, "decimal", "Decimal"):
        if not value.is_finite():
            raise ValueError(f"{value} is not a JSON number")
        return format(value, "f") if abs(value.adjusted()) < 100 else str(value)
    if is_instance(value, "datetime", "date", "time"):
        text = value.isoformat()
        return None if text == "NaT" else text
    if is_instance(value, "uuid", "UUID") or is_instance(value, "pathlib", "PurePath"):
        return str(value)
    if is_instance(value, "enum", "Enum"):
        return value.value
    if is_instance(value, "pydantic.main", "BaseModel"):
        json_value = value.model_dump(mode="json", by_alias=True)
        if _may_lose_information(value.__class__):
            _check_dump(json_value, value.model_dump(by_alias=True))
        return json_value
    if is_instance(value, "numpy", "generic", "ndarray"):
        return _convert_numpy_value(value)
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in sys.modules["dataclasses"].fields(value)}
    raise TypeError(f"a value of type {type(value).__name__} is not JSON")


@functools.lru_cache(maxsize=1024)
def _may_lose_information(model_class: Any) -> bool:
    """Return whether `model_class` has a field in which `_check_dump` could find a loss."""
    return re.search(_LOSSY_SCHEMA, repr(model_class.__pydantic_core_schema__)) is not None


def _check_dump(json_value: Any, python_value: Any) -> None:
    """Raise ValueError if `json_value`, a model's dump in JSON mode, has lost part of its dump in Python mode.

    pydantic's JSON mode writes secrets as asterisks and drops nanoseconds. In untyped values, it also merges keys such
    as 1 and "1", and writes infinity as null.
    """
    if isinstance(json_value, dict) and isinstance(python_value, dict):
        if len(json_value) < len(python_value) and not all(isinstance(key, str) for key in python_value):
            raise ValueError("two keys of one dict become the same key in JSON")
        json_value = list(json_value.values())
        python_value = list(python_value.values())
    if isinstance(json_value, list) and isinstance(python_value, list | tuple | set | frozenset):
        for json_item, python_item in zip(json_value, python_value, strict=False):
            _check_dump(json_item, python_item)
    elif json_value is None and isinstance(python_value, float) and abs(python_value) == float("inf"):
        raise ValueError("infinity is not JSON")
    elif json_value == "**********" and is_secret(python_value):
        raise ValueError(
            f"a {type(python_value).__name__} is not JSON unless a function's return annotation declares it"
        )
    elif has_nanoseconds(python_value):
        raise ValueError(f"the nanoseconds of {python_value} are not JSON in a pydantic model")


def _convert_numpy_value(value: Any) -> Any:
    """Convert a numpy scalar or array. `tolist` alone would turn times of nanosecond precision into bare integers."""
    numpy = sys.modules["numpy"]
    dtype = value.dtype
    if dtype.kind == "M":
        return numpy.where(numpy.isnat(value), None, numpy.datetime_as_string(value)).tolist()
    is_duration = dtype.kind == "m"
    is_long_double = dtype.char in "gG"
    has_time_field = dtype.names and re.search(r"[Mm]8\[", str(dtype.descr))
    if is_duration or is_long_double or has_time_field:
        raise ValueError(f"a numpy value of type {dtype} is not JSON")
    return value.tolist()


serialize_json = json.JSONEncoder(
    allow_nan=False, ensure_ascii=False, separators=(",", ":"), default=convert_value
).encode


def encode(value: Any, serialize: Callable[[Any], str] = serialize_json) -> bytes:
    """Return `value` as UTF-8 JSON without a line break. Raises ValueError, whose message gives the reason."""
    try:
        encoded = serialize(value).encode()
        if _CONVERTED_KEY.search(encoded):
            json.loads(encoded, object_pairs_hook=build_object)
        return encoded
    except RecursionError:
        raise EncodingDepthError("it is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError("it holds text that is not valid Unicode") from None
    except (TypeError, ValueError) as error:
        reason = "NaN and infinity are not JSON" if "Out of range float" in str(error) else str(error)
        raise ValueError(reason) from None


def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dict. Raises ValueError if a key occurs twice."""
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        duplicate_key = next(key for index, key in enumerate(keys) if key == keys[index + 1])
        raise ValueError(f'two keys of one dict both become the key "{duplicate_key[:100]}" in JSON')
    return members
