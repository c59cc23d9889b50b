"""CEL's operators and built-in functions, and the budget that bounds their cost.

As in JSON, `int`, `uint` and `double` are one kind, `number`. An overload is selected by the kinds of the arguments.
"""

import itertools
import math
import operator
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any

from skillq.expressions import strings
from skillq.expressions.errors import CostLimitError, ExpressionError
from skillq.expressions.times import SECOND, Duration, Timestamp

MAX_COST = 5_000_000
CHARACTERS_PER_COST_UNIT = 8


class TypeName(str):
    """The value of `type(x)`. It can be used wherever a string can."""

    __slots__ = ()


_MIN_INT, _MAX_INT, _MAX_UINT = -(2**63), 2**63 - 1, 2**64 - 1
_KINDS = {bool: "bool", int: "number", float: "number", str: "string", list: "list", dict: "map"}
_KINDS |= {Timestamp: "timestamp", Duration: "duration", TypeName: "string"}
_BOOLEANS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True)
_BOOLEANS |= dict.fromkeys(("0", "f", "F", "false", "False", "FALSE"), False)
TYPE_IDENTIFIERS: dict[tuple[Any, ...], TypeName] = {
    **{(name,): TypeName(name) for name in ("bool", "string", "list", "map", "type")},
    **{(name,): TypeName("number") for name in ("int", "uint", "double")},
    ("null_type",): TypeName("null"),
    ("google", "protobuf", "Timestamp"): TypeName("timestamp"),
    ("google", "protobuf", "Duration"): TypeName("duration"),
}


class CostBudget:
    """Counts the values that one evaluation reads or creates, so that no expression can stall a worker."""

    __slots__ = ("_remaining",)

    def __init__(self) -> None:
        self._remaining = MAX_COST

    def add_cost(self, cost: int) -> None:
        self._remaining -= cost
        if self._remaining < 0:
            raise CostLimitError(f"it takes more than {MAX_COST:,} operations. Move this work into a skill")

    def add_scan_cost(self, value: Any) -> None:
        """Add the cost of one pass over `value`, without descending into its items."""
        if type(value) is str:
            self.add_cost(len(value) // CHARACTERS_PER_COST_UNIT)
        elif type(value) is list:
            self.add_cost(len(value))


def get_kind(value: Any) -> str:
    """Return the name under which overloads and messages refer to the type of `value`."""
    return _KINDS.get(type(value), "null")


def require_boolean(value: Any) -> bool:
    if type(value) is not bool:
        raise ExpressionError(f"expected true or false, got a {get_kind(value)}")
    return value


def has_key(container: Any, key: Any) -> bool:
    if type(container) is list:
        return type(key) is int and 0 <= key < len(container)
    return type(container) is dict and isinstance(key, str) and key in container


def select_item(container: Any, key: Any, label: str) -> Any:
    """Return `container[key]`. Raises ExpressionError, whose message refers to `container` as `label`."""
    if type(container) is dict and isinstance(key, str):
        if key in container:
            return container[key]
        if label == "steps":
            raise ExpressionError(f'the step "{key}" has not run')
        key_list = ", ".join(name[:40] for name in itertools.islice(container, 12)) + (
            ", …" if len(container) > 12 else ""
        )
        raise ExpressionError(f'{label} has no "{key:.100}". It has {key_list or "no fields"}')
    if type(container) is list and get_kind(key) == "number" and key % 1 == 0:
        if 0 <= key < len(container):
            return container[int(key)]
        raise ExpressionError(f"{label} has {len(container):,} items, and none at {key}")
    raise ExpressionError(
        f"{label} is {'null' if container is None else f'a {get_kind(container)}'}, and has no {key!r:.100}"
    )


def are_equal(left: Any, right: Any, budget: CostBudget) -> bool:
    """Compare two values deeply. Values of different kinds are unequal, so `true` is not `1`."""
    budget.add_cost(1 + (len(left) // 256 if type(left) is str else 0))
    if type(left) is not type(right):
        kind = get_kind(left)
        return kind == get_kind(right) and bool(
            _to_double(left) == _to_double(right) if kind == "number" else left == right
        )
    if type(left) is list:
        return len(left) == len(right) and all(
            are_equal(left_item, right_item, budget) for left_item, right_item in zip(left, right, strict=True)
        )
    if type(left) is dict:
        return len(left) == len(right) and all(
            key in right and are_equal(item, right[key], budget) for key, item in left.items()
        )
    return bool(left == right)


def to_json_value(value: Any, budget: CostBudget) -> Any:
    """Convert `value` to JSON types, and add its full size to the cost: shared lists are cheap only until then."""
    budget.add_cost(1)
    if type(value) is list:
        return [to_json_value(item, budget) for item in value]
    if type(value) is dict:
        return {to_json_value(key, budget): to_json_value(item, budget) for key, item in value.items()}
    budget.add_scan_cost(value)
    if type(value) is float:
        return _require_finite(value)
    return str(value) if type(value) in (Timestamp, Duration, TypeName) else value


def apply_function(name: str, arguments: list[Any], budget: CostBudget) -> Any:
    """Call the function or operator `name` with `arguments`, adding its cost first. Raises ExpressionError."""
    if name in ("==", "!="):
        return are_equal(arguments[0], arguments[1], budget) == (name == "==")
    if name == "in" and type(arguments[1]) is list:
        return any(are_equal(arguments[0], item, budget) for item in arguments[1])
    function = _resolve_overload(name, *map(type, arguments))
    if name != "size":
        for argument in arguments:
            budget.add_scan_cost(argument)
    if name in _EXTRA_COSTS:
        budget.add_cost(_EXTRA_COSTS[name](*arguments))
    if name == "format":
        arguments[1] = to_json_value(arguments[1], budget)
    try:
        value = function(*arguments)
    except ExpressionError:
        raise
    except ZeroDivisionError:
        raise ExpressionError("it divides by zero") from None
    except (ValueError, LookupError, OverflowError, TypeError, OSError):
        raise ExpressionError(f"{name} cannot use {', '.join(map(_describe_argument, arguments))}") from None
    if type(value) is int and not _MIN_INT <= value <= _MAX_INT:
        # Only an operand that is already an unsigned 64-bit integer can give another one.
        is_unsigned = name in ("uint", "dyn") or any(
            type(operand) is int and operand > _MAX_INT for operand in arguments
        )
        if name == "int" or not is_unsigned or not 0 <= value <= _MAX_UINT:
            raise ExpressionError("a number is too large for a 64-bit integer")
    return _require_finite(value) if type(value) is float else value


@lru_cache(maxsize=1024)
def _resolve_overload(name: str, *types: type) -> Callable[..., Any]:
    kinds = " ".join(_KINDS.get(argument_type, "null") for argument_type in types)
    function = FUNCTIONS[name].get(kinds)
    if function is None:
        hint = ". Convert one with double() or string()" if kinds in ("string number", "number string") else ""
        raise ExpressionError(f"{name} does not take {' and '.join(kinds.split()) or 'nothing'}{hint}")
    if name in ("<", "<=", ">", ">=") and {*types} == {int, float}:
        return lambda left, right: function(_to_double(left), _to_double(right))
    return function


def _describe_argument(value: Any) -> str:
    if type(value) in (list, dict):
        return f"a {get_kind(value)}"
    return f"{value!r:.60}" if type(value) is str else f"{value!s:.60}"


def _require_finite(value: float) -> float:
    if not math.isfinite(value):
        raise ExpressionError("a number is too large")
    return value


def _to_double(number: float) -> float:
    """CEL compares an integer with a double as doubles. JSON can also hold integers beyond a double's range."""
    return float(number) if abs(number) <= _MAX_UINT else number


def _divide_numbers(left: float, right: float) -> float:
    """Divide without truncation. The result is an integer only if two integers divide evenly."""
    return left // right if type(left) is type(right) is int and left % right == 0 else left / right


def _compute_remainder(left: float, right: float) -> float:
    """As in CEL, and unlike in Python, the remainder has the sign of `left`."""
    remainder = abs(left) % abs(right)
    return -remainder if left < 0 else remainder


def _require_ascii_number(value: Any) -> Any:
    """Python's conversions also accept underscores and the digits of other scripts."""
    if isinstance(value, str) and ("_" in value or not value.strip().isascii()):
        raise ValueError
    return value


def _convert_to_int(value: float | str) -> int:
    if type(value) is float and value <= _MIN_INT:
        raise OverflowError
    return int(_require_ascii_number(value))


def _convert_to_uint(value: float | str) -> int:
    if float(value) < 0:
        raise OverflowError
    return int(_require_ascii_number(value))


def _build_calendar_getter(read_field: Callable[[datetime], int]) -> "Overloads":
    """Return the overloads that apply `read_field` to a timestamp, in an optional time zone."""
    return _build_overloads(
        lambda timestamp, zone=None: read_field(timestamp.to_datetime(zone)), "timestamp, timestamp string"
    )


def _build_clock_getter(field: str, unit: str) -> "Overloads":
    """Return the overloads that read `field` of a timestamp, or count the `unit`s of a duration."""
    return _build_calendar_getter(operator.attrgetter(field)) | {
        "duration": lambda duration: duration.count_units(unit)
    }


def _build_overloads(function: Callable[..., Any], kinds: str) -> "Overloads":
    """Map each of the comma-separated signatures in `kinds` to `function`."""
    return dict.fromkeys(kinds.split(", "), function)


Overloads = dict[str, Callable[..., Any]]
"""The implementations of a function, by signature: the kinds of its arguments, separated by spaces."""

_ORDERED_SIGNATURES = "number number, string string, bool bool, timestamp timestamp, duration duration"
_UNARY_SIGNATURES = ", ".join([*_KINDS.values(), "null"])
FUNCTIONS: dict[str, Overloads] = {
    "!": {"bool": operator.not_},
    "negate": {"number": operator.neg, "duration": lambda duration: Duration(-duration.nanoseconds)},
    "+": _build_overloads(operator.add, "number number, string string, list list")
    | _build_overloads(
        lambda left, right: Timestamp(left.nanoseconds + right.nanoseconds), "timestamp duration, duration timestamp"
    )
    | {"duration duration": lambda left, right: Duration(left.nanoseconds + right.nanoseconds)},
    "-": {
        "number number": operator.sub,
        "timestamp duration": lambda left, right: Timestamp(left.nanoseconds - right.nanoseconds),
    }
    | _build_overloads(
        lambda left, right: Duration(left.nanoseconds - right.nanoseconds), "timestamp timestamp, duration duration"
    ),
    "*": {"number number": operator.mul},
    "/": {"number number": _divide_numbers},
    "%": {"number number": _compute_remainder},
    "<": _build_overloads(operator.lt, _ORDERED_SIGNATURES),
    "<=": _build_overloads(operator.le, _ORDERED_SIGNATURES),
    ">": _build_overloads(operator.gt, _ORDERED_SIGNATURES),
    ">=": _build_overloads(operator.ge, _ORDERED_SIGNATURES),
    "==": {},  # `apply_function` handles equality, and `in` with a list.
    "!=": {},
    "in": {"string map": lambda key, container: key in container},
    "size": _build_overloads(len, "string, list, map"),
    "int": _build_overloads(_convert_to_int, "number, string")
    | {"timestamp": lambda timestamp: timestamp.nanoseconds // SECOND},
    "uint": _build_overloads(_convert_to_uint, "number, string"),
    "double": {"number": float, "string": lambda text: float(_require_ascii_number(text))},
    "string": _build_overloads(strings.format_value, "string, number, bool, timestamp, duration"),
    "bool": {"bool": bool, "string": _BOOLEANS.__getitem__},
    "type": _build_overloads(
        lambda value: TypeName("type" if type(value) is TypeName else get_kind(value)), _UNARY_SIGNATURES
    ),
    "dyn": _build_overloads(lambda value: value, _UNARY_SIGNATURES),
    "contains": {"string string": operator.contains},
    "startsWith": {"string string": str.startswith},
    "endsWith": {"string string": str.endswith},
    "matches": {"string string": lambda text, pattern: strings.compile_matcher(pattern)(str(text))},
    "lowerAscii": {"string": lambda text: text.encode().lower().decode()},
    "upperAscii": {"string": lambda text: text.encode().upper().decode()},
    "trim": {"string": strings.trim_whitespace},
    "reverse": _build_overloads(lambda sequence: sequence[::-1], "string, list"),
    "charAt": {"string number": strings.get_character},
    "indexOf": _build_overloads(strings.find_first, "string string, string string number"),
    "lastIndexOf": _build_overloads(strings.find_last, "string string, string string number"),
    "split": _build_overloads(strings.split_text, "string string, string string number"),
    "replace": _build_overloads(strings.replace_text, "string string string, string string string number"),
    "substring": _build_overloads(strings.get_substring, "string number, string number number"),
    "join": _build_overloads(lambda texts, separator="": separator.join(texts), "list, list string"),
    "format": {"string list": strings.format_text},
    "strings.quote": {"string": strings.quote_text},
    "round": _build_overloads(round, "number, number number"),
    "timestamp": {
        "string": Timestamp.from_string,
        "number": Timestamp.from_seconds,
        "timestamp": lambda timestamp: timestamp,
    },
    "duration": {"string": Duration.from_string, "duration": lambda duration: duration},
    "getFullYear": _build_calendar_getter(lambda timestamp: timestamp.year),
    "getMonth": _build_calendar_getter(lambda timestamp: timestamp.month - 1),
    "getDate": _build_calendar_getter(lambda timestamp: timestamp.day),
    "getDayOfMonth": _build_calendar_getter(lambda timestamp: timestamp.day - 1),
    "getDayOfWeek": _build_calendar_getter(lambda timestamp: timestamp.isoweekday() % 7),
    "getDayOfYear": _build_calendar_getter(lambda timestamp: timestamp.timetuple().tm_yday - 1),
    "getHours": _build_clock_getter("hour", "h"),
    "getMinutes": _build_clock_getter("minute", "m"),
    "getSeconds": _build_clock_getter("second", "s"),
    "getMilliseconds": _build_calendar_getter(lambda timestamp: timestamp.microsecond // 1000)
    | {"duration": lambda duration: _compute_remainder(duration.count_units("ms"), 1000)},
}
# The output or the running time of these functions can far exceed the size of their arguments.
_EXTRA_COSTS: dict[str, Callable[..., int]] = {
    "split": lambda text, separator, limit=-1: text.count(separator),
    "replace": lambda text, old, new, limit=-1: text.count(old) * len(new) // CHARACTERS_PER_COST_UNIT,
    "join": lambda texts, separator="": (
        sum(len(text) + len(separator) for text in texts if type(text) is str) // CHARACTERS_PER_COST_UNIT
    ),
    "lastIndexOf": lambda text, substring, start=0: len(text) * len(substring) // 256,
    "format": lambda template, arguments: template.count("%") * strings.MAX_PRECISION // CHARACTERS_PER_COST_UNIT,
    "matches": lambda text, pattern: len(pattern) * (1 + len(text) // 256),
    "round": lambda number, digits=0: int(abs(digits)) ** 2,
}
