"""Encode a caller's input as JSON from which pydantic builds the same values again.

The caller does not know the receiver's signature, so what JSON cannot express goes into markers: keys that begin with
`$skillq:`. In the gateway, schema/input_markers.py resolves them against the skill's schema. In a function's process,
`build_value` applies those that remain.
"""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from skillq.runtime import type_tags
from skillq.runtime.encoding import (
    build_object,
    convert_value,
    encode,
    has_nanoseconds,
    is_instance,
    is_secret,
    serialize_json,
)
from skillq.runtime.type_tags import TypeTag

MARKER_PREFIX = b'"$skillq:'
UNSET = "$skillq:unset"
"""In a model's object: the keys of the fields that are not in its `model_fields_set`."""
UNSTABLE = "$skillq:unstable"
"""In a model's object: the keys of the fields whose value changes if it is validated again."""
PRIVATE = "$skillq:private"
"""In a model's object: the names of the private attributes whose values validation does not reproduce."""
CLASS = "$skillq:class"
"""In the object of a model or a dataclass: the name of its class, which selects the member of a union."""
TYPES = "$skillq:types"
"""In any object: the Python types of its keys, values and list items, as the tags of type_tags.py."""
BYTES = "$skillq:bytes"
"""The only key of an object that stands for bytes, with their Latin-1 text."""
SET = "$skillq:set"
"""The only key of an object that stands for a set, with its items."""
NUMBER = "$skillq:number"
"""The only key of an object that stands for a JSON number that a float would round, with its literal."""

_OBJECT_MARKERS = (UNSET, UNSTABLE, PRIVATE, CLASS, TYPES)
_JSON_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
# The core schema types that pydantic never builds from a string when `str` is an alternative.
_UNCONVERTED_SCHEMA_TYPES = frozenset(
    {"str", "literal", "int", "float", "bool", "none", "list", "tuple", "set", "dict", "typed-dict", "model"}
)
_CUSTOM_VALIDATION = re.compile(r"'type': '(?:function-|json')|val_json_bytes|'(?:post_init|custom_init)': (?!False)")


def encode_input(value: Any) -> bytes:
    """Return `value` as UTF-8 JSON with markers and without a line break. Raises ValueError."""
    return encode(value, _serialize_input)


def build_value(validator: Any, data: Any, validators_by_class: Mapping[str, Any]) -> Any:
    """Apply the markers in the decoded JSON `data`, and validate it with the pydantic `validator`.

    `validators_by_class` maps the name of each model, dataclass and enum in the signature to its validator. Raises
    what `validator` raises, or INVALID_INPUT.
    """
    builder = _ValueBuilder(validators_by_class, restores_types=True)
    builder.needs_python_mode = has_text_union(validator)
    return builder.validate_data(validator, data)


@functools.cache
def has_text_union(validator: Any) -> bool:
    """Return whether the TypeAdapter `validator` has a union of `str` and a type that JSON writes as text.

    For `date | str`, pydantic's JSON mode turns "2020-01-01" into a date. Its Python mode keeps the string.
    """
    schemas = [validator.core_schema]
    while schemas:
        schema = schemas.pop()
        if isinstance(schema, list | tuple):
            schemas += schema
        elif isinstance(schema, dict):
            schemas += schema.values()
            if schema.get("type") == "union" and "choices" in schema:
                choices = [choice[0] if isinstance(choice, tuple) else choice for choice in schema["choices"]]
                choice_types = {choice["type"] for choice in choices}
                if "str" in choice_types and choice_types - _UNCONVERTED_SCHEMA_TYPES:
                    return True
    return False


class _ValueBuilder:
    """Builds one value from decoded JSON that has markers."""

    def __init__(self, validators_by_class: Mapping[str, Any], restores_types: bool) -> None:
        """`restores_types` is false in the caller, where the gateway has not yet selected the tags that apply."""
        self._validators_by_class = validators_by_class
        self._restores_types = restores_types
        self.needs_python_mode = False

    def validate_data(self, validator: Any, data: Any) -> Any:
        unmarked = self.apply_markers(data)
        if self.needs_python_mode:  # JSON mode accepts neither instances nor bytes that are not UTF-8.
            value = validator.validate_python(unmarked, strict=False)
        else:
            value = validator.validate_json(json.dumps(unmarked))
        for model, model_data in _pair_models(value, data):
            unset_keys = model_data.get(UNSET, ())
            model.model_fields_set.difference_update(
                name for name, key in _get_input_keys(model.__class__).items() if key in unset_keys
            )
        return value

    def apply_markers(self, data: Any) -> Any:
        """Return a copy of `data` without markers, with Python values where a marker describes one."""
        if isinstance(data, list):
            return [self.apply_markers(item) for item in data]
        if not isinstance(data, dict):
            return data
        if BYTES in data:
            self.needs_python_mode = True
            return data[BYTES].encode("latin-1")
        if validator := self._validators_by_class.get(data.get(CLASS, "")):
            self.needs_python_mode = True
            return build_value(validator, data | {CLASS: ""}, self._validators_by_class)
        members = {key: self.apply_markers(item) for key, item in data.items() if key not in _OBJECT_MARKERS}
        if self._restores_types and TYPES in data:
            self.needs_python_mode = True
            return type_tags.restore_types(members, data[TYPES], self._validators_by_class)
        return members


def _serialize_input(value: Any) -> str:
    return serialize_json(value if _is_plain_json(value) else _convert_to_json(value))


def _is_plain_json(value: Any) -> bool:
    """Return whether `value` consists only of JSON's own types, and so needs no marker."""
    if type(value) is dict:
        for key, item in value.items():
            if type(key) is not str or (type(item) not in _JSON_SCALAR_TYPES and not _is_plain_json(item)):
                return False
        return True
    if type(value) is list:
        return _JSON_SCALAR_TYPES.issuperset(map(type, value)) or all(map(_is_plain_json, value))
    return type(value) in _JSON_SCALAR_TYPES


def _convert_to_json(value: Any, is_typed: bool = False, should_verify: bool = True) -> Any:
    """Convert `value` to JSON types with markers.

    `is_typed` is true inside a model or dataclass, whose schema says what is a set or bytes. With `should_verify`,
    each instance that has custom validation is rebuilt from its JSON and compared.
    """
    if type(value) in _JSON_SCALAR_TYPES:
        return value
    if isinstance(value, dict):
        keys = [_convert_key(key) for key in value]
        items = [_convert_to_json(item, is_typed, should_verify) for item in value.values()]
        data = build_object(list(zip(keys, items, strict=True)))
        _add_tags(data, _iter_key_tags(zip(keys, value, strict=True)))
        _add_tags(data, _iter_member_tags(zip(keys, value.values(), strict=True)))
        return data
    if _is_sequence(value):
        return [_convert_to_json(item, is_typed, should_verify) for item in value]
    if isinstance(value, set | frozenset):
        items = [_convert_to_json(item, is_typed, should_verify) for item in _sort_set(value)]
        return items if is_typed else {SET: items}
    if isinstance(value, bytes | bytearray):
        return value.decode() if is_typed and value.isascii() else {BYTES: value.decode("latin-1")}
    if isinstance(value, str | int | float):  # A subclass, which `json` writes as its base type.
        return json.loads(serialize_json(value))
    if is_instance(value, "msgspec", "Raw"):  # From `json_decoding.decode_exact`.
        return {NUMBER: bytes(value).decode()}
    if _is_model(value):
        return _convert_model(value, should_verify)
    if _is_dataclass(value):
        return _convert_dataclass(value, should_verify)
    if is_secret(value):
        return _convert_to_json(value.get_secret_value(), is_typed=True, should_verify=should_verify)
    if is_instance(value, "datetime", "timedelta") and has_nanoseconds(value):
        raise ValueError(f"the duration {value} has nanoseconds, and only microseconds can be sent")
    try:
        return _convert_to_json(convert_value(value), is_typed, should_verify)
    except TypeError as error:
        try:
            from pydantic_core import to_jsonable_python  # For durations, URLs and IP addresses.

            return to_jsonable_python(value)
        except (ImportError, ValueError):
            raise error from None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or is_instance(value, "collections", "deque")


def _is_model(value: Any) -> bool:
    return is_instance(value, "pydantic.main", "BaseModel")


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _sort_set(items: Iterable[Any]) -> list[Any]:
    """Order `items` by their JSON form, so that equal sets give equal JSON for an idempotency key."""
    return sorted(items, key=lambda item: repr(_convert_to_json(item, is_typed=True, should_verify=False)))


def _convert_key(key: Any) -> str:
    converted = _convert_to_json(key, is_typed=True)
    if isinstance(converted, dict | list):
        raise TypeError(f"a key of type {type(key).__name__} is not JSON")
    return converted if isinstance(converted, str) else json.dumps(converted, allow_nan=False)


def _add_tags(data: dict[str, Any], tags: Iterable[TypeTag]) -> None:
    if tag_texts := [tag.to_text() for tag in tags]:
        data[TYPES] = [*data.get(TYPES, ()), *tag_texts]


def _iter_key_tags(keys: Iterable[tuple[str, Any]]) -> Iterator[TypeTag]:
    """Yield a tag for each pair of a JSON key and an original key that is not a string."""
    for json_key, key in keys:
        if not isinstance(key, str):
            description = None if isinstance(key, int | float) else type_tags.describe_type(key)
            yield TypeTag(type_tags.KEY, description[0] if description else "json", (json_key,))


def _iter_member_tags(members: Iterable[tuple[Any, Any]], path: tuple[str | int, ...] = ()) -> Iterator[TypeTag]:
    """Yield the tags of `members`, which are pairs of a key or index and a value. A nested object has its own tags."""
    for key, value in members:
        while _is_model(value) and value.__pydantic_root_model__:
            value = value.root
        if type(value) in _JSON_SCALAR_TYPES or _is_model(value) or _is_dataclass(value):
            continue
        has_bytes_marker = isinstance(value, bytes) and not value.isascii()
        if not has_bytes_marker and (description := type_tags.describe_type(value)):
            yield TypeTag(*description, (*path, key))
        if _is_sequence(value):
            yield from _iter_member_tags(enumerate(value), (*path, key))
        elif isinstance(value, set | frozenset):
            yield from _iter_member_tags(enumerate(_sort_set(value)), (*path, key))


def _convert_model(model: Any, should_verify: bool) -> Any:
    """Convert the values that the fields of `model` hold, under their validation aliases.

    A serializer may lose information, so it is used only for a field that cannot be read back without it.
    """
    if model.__pydantic_root_model__:
        return _convert_to_json(model.root, is_typed=True, should_verify=should_verify)
    keys = {name: key for name, key in _get_input_keys(model.__class__).items() if name in vars(model)}
    data = _convert_to_json(model.model_extra or {}, is_typed=True, should_verify=should_verify)
    converted_fields = {}
    for name, key in keys.items():
        try:
            data[key] = _convert_to_json(vars(model)[name], is_typed=True, should_verify=should_verify)
            converted_fields[name] = data[key]
        except TypeError:
            if type(model).model_fields[name].exclude:
                raise
            data[key] = _serialize_field(model, name)
    if should_verify and _has_custom_validation(model.__class__):
        data = _make_round_trip(model, keys, data)
    # A tag describes the field's own value, so a field that is sent in its serialized form has none.
    tagged_members = [
        (keys[name], vars(model)[name])
        for name, converted in converted_fields.items()
        if data[keys[name]] == converted and not _is_declared_decimal(model, name)
    ]
    _add_tags(data, _iter_member_tags(tagged_members))
    data[CLASS] = type(model).__name__
    if unset_keys := [key for name, key in keys.items() if name not in model.model_fields_set]:
        data[UNSET] = unset_keys
    return data


def _is_declared_decimal(model: Any, name: str) -> bool:
    """Return whether the field `name` can only be a Decimal or None. The gateway cannot tell that from its schema."""
    annotation = type(model).model_fields[name].annotation
    declared_types = [member for member in get_args(annotation) or [annotation] if member is not type(None)]
    return is_instance(vars(model)[name], "decimal", "Decimal") and declared_types == [type(vars(model)[name])]


def _make_round_trip(model: Any, keys: dict[str, str], data: dict[str, Any]) -> dict[str, Any]:
    """Return `data`, with serialized values in place of those from which validation does not rebuild `model`.

    `keys` maps field names to keys of `data`. What still differs afterwards is listed under UNSTABLE or PRIVATE.
    """
    candidate = data
    serialized_names: set[str] = set()
    while True:
        changed_names, copy = _find_changed_fields(model, keys, candidate)
        if not changed_names:
            private_names = _find_changed_private_attributes(model, copy)
            return candidate | {PRIVATE: private_names} if private_names else candidate
        if changed_names <= serialized_names:
            if copy is None:
                return data  # The worker reports an invalid value, with pydantic's own message.
            return data | {UNSTABLE: sorted(keys[name] for name in changed_names)}
        serialized_names |= changed_names
        candidate = dict(data)
        for name in serialized_names:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # The field has no serialized form.
                candidate[keys[name]] = _serialize_field(model, name)


def _serialize_field(model: Any, name: str) -> Any:
    return model.model_dump(mode="json", round_trip=True, include={name}, by_alias=False, warnings=False)[name]


def _find_changed_fields(model: Any, keys: dict[str, str], data: dict[str, Any]) -> tuple[set[str], Any]:
    """Validate `data` as the worker will.

    Return the names of the fields that are invalid or differ from those of `model`, and the rebuilt model, which is
    None if `data` is invalid.
    """
    data = json.loads(json.dumps(data))
    for instance, instance_data in _pair_models(model, data):
        # The gateway drops unset defaults, which need not be valid. It keeps a Literal, which may be a discriminator.
        for name, key in _get_input_keys(instance.__class__).items():
            field = type(instance).model_fields[name]
            is_default = name not in instance.model_fields_set and vars(instance).get(name) is field.default
            if is_default and get_origin(field.annotation) is not Literal:
                instance_data.pop(key, None)
    try:
        copy = _ValueBuilder({}, restores_types=False).validate_data(model.__pydantic_validator__, data)
    except Exception as error:  # A validator can raise anything.
        errors = error.errors() if isinstance(error, sys.modules["pydantic_core"].ValidationError) else []
        invalid_keys = {details["loc"][0] for details in errors if details["loc"]}
        return {name for name, key in keys.items() if key in invalid_keys or not invalid_keys}, None
    return {name for name in keys if not _is_same(vars(model)[name], vars(copy).get(name))}, copy


def _find_changed_private_attributes(model: Any, copy: Any) -> list[str]:
    """Return the names of the private attributes of `model` that have another value, or none, in `copy`."""
    rebuilt = getattr(copy, "__pydantic_private__", None) or {}
    return [
        name
        for name, value in (model.__pydantic_private__ or {}).items()
        if name not in rebuilt or not _is_same(value, rebuilt[name])
    ]


def _convert_dataclass(instance: Any, should_verify: bool) -> dict[str, Any]:
    fields = sys.modules["dataclasses"].fields(instance)
    keys = _get_input_keys(instance.__class__)
    members = {keys[field.name]: getattr(instance, field.name) for field in fields}
    data: dict[str, Any] = _convert_to_json(members, is_typed=True, should_verify=should_verify)
    data[CLASS] = type(instance).__name__
    has_logic = hasattr(instance, "__post_init__") or hasattr(instance, "__pydantic_validator__")
    if should_verify and (has_logic or not all(field.init for field in fields)):
        from copy import deepcopy

        try:
            copy = sys.modules["dataclasses"].replace(deepcopy(instance))
        except Exception:  # It needs an InitVar or is invalid, which the gateway or the worker reports.
            return data
        names = [field.name for field in fields]
        if changed_keys := [keys[name] for name in names if not _is_same(getattr(instance, name), getattr(copy, name))]:
            data[UNSTABLE] = changed_keys
    return data


def _is_same(first: Any, second: Any) -> bool:
    """Compare as JSON, because a value that is rebuilt without its tags holds a list in place of a tuple."""
    builder = _ValueBuilder({}, restores_types=False)
    try:
        first_data = builder.apply_markers(_convert_to_json(first, is_typed=True, should_verify=False))
        second_data = builder.apply_markers(_convert_to_json(second, is_typed=True, should_verify=False))
    except (TypeError, ValueError):
        return bool(first == second)
    return bool(first_data == second_data)


@functools.lru_cache(maxsize=1024)
def _has_custom_validation(model_class: Any) -> bool:
    """Return whether validation of `model_class` runs code. That includes the initialization of private attributes."""
    return _CUSTOM_VALIDATION.search(repr(model_class.__pydantic_core_schema__)) is not None


@functools.lru_cache(maxsize=1024)
def _get_input_keys(cls: Any) -> dict[str, str]:
    """Map each field name of the model or dataclass `cls` to the key that validation reads."""
    fields = getattr(cls, "__pydantic_fields__", None) or getattr(cls, "model_fields", {})
    keys = {name: name for name in getattr(cls, "__dataclass_fields__", fields)}
    if getattr(cls, "model_config", {}).get("validate_by_alias", True):
        keys |= {name: next(_iter_aliases(field), name) for name, field in fields.items()}
    return keys


def _iter_aliases(field: Any) -> Iterator[str]:
    """Yield the validation aliases of the pydantic `field` that are single keys, not nested paths."""
    alias = field.validation_alias or field.alias
    for choice in getattr(alias, "choices", [alias] if alias else []):
        path = getattr(choice, "path", [choice])
        if len(path) == 1:
            yield path[0]


def _pair_models(value: Any, data: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each model inside `value` with the object of `data` that stands for it."""
    is_model = _is_model(value)
    if is_model and value.__pydantic_root_model__:
        yield from _pair_models(value.root, data)
    elif isinstance(data, dict) and (is_model or _is_dataclass(value)):
        for name, key in _get_input_keys(value.__class__).items():
            yield from _pair_models(getattr(value, name, None), data.get(key))
        if is_model:
            yield value, data
    elif isinstance(data, dict) and isinstance(value, dict):
        items = [item for key, item in data.items() if key not in _OBJECT_MARKERS]
        for index, (key, item) in enumerate(value.items()):
            # Validation keeps the order of keys that it converts, and may reorder or add string keys.
            yield from _pair_models(item, data.get(key, items[index] if len(items) == len(value) else None))
    elif isinstance(data, list) and _is_sequence(value):
        for item, item_data in zip(value, data, strict=False):
            yield from _pair_models(item, item_data)
