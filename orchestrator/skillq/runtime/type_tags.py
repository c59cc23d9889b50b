"""Record the Python type of a value that JSON changes, and restore that type in a function's process.

JSON turns `Decimal("1.5")` into text and a tuple into a list. The object that holds such a value lists one tag for it:

    {"amount": "1.5", "pairs": [[1, 2]], "$skillq:types": ["Decimal /amount", "tuple /pairs/0"]}

A tag is a type name, an optional `:argument`, and a JSON Pointer that consists of one key and any list indexes. The
values stay at their own paths, so validation and masking need no knowledge of tags.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from skillq.errors import SkillqError
from skillq.runtime.encoding import has_nanoseconds, is_instance

KEY = "key"
"""The tag describes the key itself. Its argument is the key's type name, or `json` for a number, a boolean or None."""
ENUM = "enum"
"""A member of the enum class that the argument names."""
MIXIN_ENUM = "mixin_enum"
"""Like ENUM, for a member that is also a str or a number, and therefore equals its value."""
ZONED_DATETIME = "zoned_datetime"
"""A datetime in the IANA time zone that the argument names."""
INEXACT = "inexact"
"""A time value that no `datetime` type can be rebuilt from. The argument is `nanoseconds` or `time_zone`."""
OTHER = "other"
"""An instance of the class that the argument names, which cannot be rebuilt without a declared type."""

_CONSTRUCTORS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "bytes": str.encode,
    "json": json.loads,
    "Decimal": lambda text: import_module("decimal").Decimal(text),
    "UUID": lambda text: import_module("uuid").UUID(text),
    "Path": lambda text: import_module("pathlib").Path(text),
    "datetime": lambda text: import_module("datetime").datetime.fromisoformat(text),
    "date": lambda text: import_module("datetime").date.fromisoformat(text),
    "time": lambda text: import_module("datetime").time.fromisoformat(text),
    "timedelta": lambda text: (
        import_module("pydantic_core").SchemaValidator({"type": "timedelta"}).validate_python(text)
    ),
    "SecretStr": lambda text: import_module("pydantic").SecretStr(text),
}
RESTORABLE_TYPES = frozenset(_CONSTRUCTORS)
# A subclass precedes its base class.
_CLASS_NAMES_BY_MODULE = {
    "builtins": ("tuple", "set", "frozenset", "bytes"),
    "decimal": ("Decimal",),
    "datetime": ("datetime", "date", "time", "timedelta"),
    "uuid": ("UUID",),
    "pathlib": ("Path",),
    "pydantic.types": ("SecretStr",),
}


class TypeTag(NamedTuple):
    type_name: str
    argument: str
    path: tuple[str | int, ...]
    """Relative to the object that lists the tag: one key, then list indexes."""

    def to_text(self) -> str:
        pointer = "".join("/" + str(segment).replace("~", "~0").replace("/", "~1") for segment in self.path)
        return f"{self.type_name}:{self.argument} {pointer}" if self.argument else f"{self.type_name} {pointer}"

    @classmethod
    def from_text(cls, text: str) -> "TypeTag":
        """Raises ValueError if `text` is not a tag."""
        description, pointer = text.split(" /", 1)
        type_name, _, argument = description.partition(":")
        key, *indexes = pointer.split("/")
        return cls(type_name, argument, (key.replace("~1", "/").replace("~0", "~"), *map(int, indexes)))


def describe_type(value: Any) -> tuple[str, str] | None:
    """Return the type name and the argument of the tag for `value`, or None if its JSON form is equivalent."""
    if is_instance(value, "enum", "Enum"):
        return MIXIN_ENUM if isinstance(value, str | int | float) else ENUM, type(value).__name__
    if value is None or isinstance(value, str | int | float | list | dict):
        return None
    if has_nanoseconds(value):
        return INEXACT, "nanoseconds"
    if is_instance(value, "datetime", "datetime", "time") and not _has_fixed_offset(value.tzinfo):
        zone_name = getattr(value.tzinfo, "key", None)
        if zone_name and is_instance(value, "datetime", "datetime"):
            return ZONED_DATETIME, zone_name
        return INEXACT, "time_zone"
    for module, class_names in _CLASS_NAMES_BY_MODULE.items():
        for class_name in class_names:
            if is_instance(value, module, class_name):
                return class_name, ""
    if is_instance(value, "numpy", "number", "bool_") or is_instance(value, "msgspec", "Raw"):
        return None
    return OTHER, type(value).__name__


def _has_fixed_offset(zone: Any) -> bool:
    """A pytz zone counts as fixed, because arithmetic on a datetime does not change its offset."""
    return zone is None or zone.utcoffset(None) is not None or is_instance(zone, "pytz", "BaseTzInfo")


def restore_types(members: dict[Any, Any], tag_texts: Iterable[str], validators_by_class: Mapping[str, Any]) -> Any:
    """Return the JSON object `members` with the types of `tag_texts` restored. Raises INVALID_INPUT.

    `validators_by_class` has a pydantic validator for each enum class in the function's signature.
    """
    restored_keys = {}
    # Items come before their container, which may become immutable.
    for tag in sorted(map(TypeTag.from_text, tag_texts), key=lambda tag: -len(tag.path)):
        try:
            if tag.type_name == KEY:
                restored_keys[tag.path[0]] = _CONSTRUCTORS[tag.argument](tag.path[0])
                hash(restored_keys[tag.path[0]])
                continue
            container = members
            for segment in tag.path[:-1]:
                container = container[segment]
            container[tag.path[-1]] = _restore_value(container[tag.path[-1]], tag, validators_by_class)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, OSError) as error:
            # The error's own message could quote a secret value.
            message = f'Invalid input: the type "{tag.to_text()[:200]}" cannot be restored ({type(error).__name__}).'
            raise SkillqError("INVALID_INPUT", message) from None
    return {restored_keys.get(key, key): item for key, item in members.items()}


def _restore_value(json_value: Any, tag: TypeTag, validators_by_class: Mapping[str, Any]) -> Any:
    if tag.type_name in (ENUM, MIXIN_ENUM):
        return validators_by_class[tag.argument].validate_python(json_value, strict=False)
    if tag.type_name != ZONED_DATETIME:
        return _CONSTRUCTORS[tag.type_name](json_value)
    fixed = _CONSTRUCTORS["datetime"](json_value)
    zone = import_module("zoneinfo").ZoneInfo(tag.argument)
    for fold in (0, 1):  # The offset tells apart the two occurrences of a local time when clocks go back.
        zoned = fixed.replace(tzinfo=zone, fold=fold)
        if zoned.utcoffset() == fixed.utcoffset():
            return zoned
    raise ValueError(f"the time zone data of this host gives {tag.argument} another offset")
