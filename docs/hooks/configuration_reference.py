"""Generates the reference of skillq.toml from the structs in `skillq.config`."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import inspect as types
from rendering import escape_html, get_own_docstring, join_blocks, list_attributes, render_code, render_table

from skillq.config import Config
from skillq.limits import LimitOverrides

_INTRODUCTION = """\
This page lists every key of `skillq.toml`. [Operations](../operations.md#skillqtoml) has an example, and says which
settings apply to [the whole cluster](../operations.md#cluster-policy). `PATTERN` is a glob that matches skill names.
[Sandbox](../sandbox.md#limits) defines each limit."""
_TYPE_NAMES = {
    types.BoolType: "boolean",
    types.IntType: "integer",
    types.FloatType: "number",
    types.StrType: "string",
    types.DictType: "table",
}
_BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


def render_page() -> str:
    return join_blocks(["# skillq.toml", _INTRODUCTION, *_render_section(types.type_info(Config), table_name="")])


def _render_section(struct: types.StructType, table_name: str, description: str = "") -> Iterator[str]:
    """Yield the blocks that describe the TOML table `table_name`, and then those of its nested tables."""
    docstrings = {attribute.name: attribute.docstring for attribute in list_attributes(struct.cls)}
    defaults = _get_default_ceiling() if table_name == "ceiling" else msgspec.to_builtins(struct.cls())
    rows = []
    nested_blocks: list[str] = []
    for field in struct.fields:
        nested_name = f"{table_name}.{field.encode_name}".removeprefix(".")
        match field.type:
            case types.StructType():
                nested_blocks += _render_section(field.type, nested_name, docstrings[field.name])
            case types.DictType(value_type=types.StructType() as value_type):
                nested_blocks += _render_section(value_type, f'{nested_name}."PATTERN"', docstrings[field.name])
            case _:
                default = _render_default(defaults.get(field.encode_name))
                rows.append([f"`{field.encode_name}`", _describe_type(field.type), default, docstrings[field.name]])
    if table_name:
        yield f"## `[{table_name}]`"
        yield escape_html(description or get_own_docstring(struct.cls))
    else:
        yield "## Top-level keys"
    yield render_table(["Key", "Type", "Default", "Description"], rows)
    yield from nested_blocks


def _get_default_ceiling() -> dict[str, float]:
    """Return the limits that the default configuration gives to a skill that requests more than any ceiling."""
    requested = LimitOverrides(**dict.fromkeys(LimitOverrides.__struct_fields__, sys.maxsize))
    return vars(Config().get_limits("example", requested))


def _render_default(value: Any) -> str:
    return "not set" if value is None else render_code(json.dumps(value))


def _describe_type(field_type: types.Type) -> str:
    """Return the TOML type of `field_type` with its bounds, such as "number (≥ 1, ≤ 3,600)"."""
    match field_type:
        case types.UnionType(types=members):
            return " or ".join(_describe_type(member) for member in members if not isinstance(member, types.NoneType))
        case types.CollectionType(item_type=item_type):
            return f"array of {_describe_type(item_type)}"
    name = _TYPE_NAMES[type(field_type)]
    bounds = [
        f"{symbol} {bound:,}"
        for constraint, symbol in _BOUND_SYMBOLS.items()
        if (bound := getattr(field_type, constraint, None)) is not None
    ]
    return f"{name} ({', '.join(bounds)})" if bounds else name
