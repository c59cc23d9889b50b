"""Validates inputs and outputs against the schemas of one skill version, and encodes values as bounded JSON."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import jsonschema_rs
import msgspec

from skillq import json_decoding
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.gateway import script_requests
from skillq.limits import MAX_INPUT_MB, MB
from skillq.runtime.encoding import EncodingDepthError, encode
from skillq.runtime.input_encoding import MARKER_PREFIX, encode_input
from skillq.schema import first_problem
from skillq.schema.coercion import coerce_value
from skillq.schema.compiler import compile_schema
from skillq.schema.exact_numbers import NumberLiterals, accepts_decimal, describe_inexact_number, holds_decimal
from skillq.schema.input_markers import MarkerResolver, find_union_members
from skillq.schema.introspection import SchemaIndex, SchemaNode
from skillq.schema.python_formats import relax_formats
from skillq.schema.violations import (
    MAX_VIOLATIONS,
    ValuePath,
    Violation,
    build_error,
    describe_error,
    describe_unknown_field,
)

_MAX_FULLY_CHECKED_VALUES = 10_000


def to_json(value: Any, value_name: str, max_bytes: int = MAX_INPUT_MB * MB) -> bytes:
    """Encode `value`. Raise INVALID_INPUT if it is not JSON, and TOO_LARGE if it is too deep or exceeds `max_bytes`.

    `value_name` names it in the message. The name "input" also selects the encoding that preserves Python types.
    """
    try:
        encoded = _encode_input(value) if value_name == "input" else encode(value)
        if len(encoded) > max_bytes:
            limit = f"{max_bytes // MB} MB" if max_bytes >= MB else f"{max_bytes // 1024} KB"
            raise SkillqError("TOO_LARGE", f"The {value_name} is larger than {limit}. Send large data as a file.")
        json_decoding.check_depth(encoded)
    except ValueError as error:
        is_too_deep = isinstance(error, json_decoding.NestingTooDeepError | EncodingDepthError)
        code = "TOO_LARGE" if is_too_deep else "INVALID_INPUT"
        raise SkillqError(code, f"The {value_name} cannot be sent: {error}.") from None
    return encoded


class SkillValidator:
    """The compiled input and output schemas of `manifest`."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self.has_secrets = manifest.has_write_only_fields
        self._input_schema = self._adapt_schema({"type": "object"} | manifest.input)
        self._input_validator = compile_schema(self._input_schema)
        self.input_node = SchemaIndex({"type": "object"} | manifest.input).root
        # A function applies its own defaults, which need not be JSON.
        self._fills_defaults = manifest.kind != "function"

    @cached_property
    def output_node(self) -> SchemaNode:
        return SchemaIndex(self.manifest.output).root

    @cached_property
    def unwraps_status_envelope(self) -> bool:
        """Whether a `status` field in the skill's return value reports success or failure, and is not data."""
        return self.manifest.kind != "script" and "status" not in self.output_node.fields

    def validate_input(self, input_json: bytes) -> bytes:
        """Return `input_json` as the skill gets it, coerced and with defaults. Raise INVALID_INPUT with all violations.

        If nothing changes, return the same object.
        """
        if MARKER_PREFIX not in input_json:
            return self._validate_unmarked(input_json)
        # The markers of runtime/input_encoding.py are not part of the schema, so they are set aside for validation.
        resolver = MarkerResolver(self.manifest.kind == "function", self._union_members)
        try:
            unmarked = resolver.remove_markers(json_decoding.decode_exact(input_json), self.input_node)
        except ValueError as error:
            raise _make_decode_error(error) from None
        self._raise_input_violations(resolver.violations)
        validated_json = self._validate_unmarked(msgspec.json.encode(unmarked))
        return msgspec.json.encode(resolver.restore_markers(json_decoding.decode_exact(validated_json)))

    def find_violations(self, input_json: bytes) -> list[Violation]:
        """Return the violations that remain in `input_json` after coercion."""
        _, _, violations = self._inspect_input(input_json)
        return violations

    def validate_output(self, value: Any) -> None:
        """Raise INVALID_OUTPUT if the decoded `value` violates the output schema."""
        if not self.manifest.output or self._output_validator.is_valid(value):
            return
        violations = _find_violations(
            self._output_validator, self._output_schema, value, msgspec.json.encode(value), self.has_secrets
        )
        raise build_error("INVALID_OUTPUT", f"{self.manifest.name} returned what its output schema forbids", violations)

    @cached_property
    def _output_schema(self) -> dict[str, Any]:
        return self._adapt_schema(self.manifest.output)

    @cached_property
    def _output_validator(self) -> jsonschema_rs.Validator:
        return compile_schema(self._output_schema)

    @cached_property
    def _union_members(self) -> set[str]:
        return find_union_members(self.manifest.input)

    def _adapt_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        return relax_formats(schema) if self.manifest.kind == "function" else schema

    def _raise_input_violations(self, violations: list[Violation]) -> None:
        if violations:
            raise build_error("INVALID_INPUT", f"Invalid input for {self.manifest.name}", violations)

    def _validate_unmarked(self, input_json: bytes) -> bytes:
        value, visitor, violations = self._inspect_input(input_json)
        self._raise_input_violations(violations)
        has_changed = visitor.has_changed
        if self.manifest.kind == "script":
            value["script"] = script_requests.resolve_script_path(self.manifest, value["script"])
            has_changed = True
        # Optional defaults are filled in after validation, so that a default which violates its own schema does not
        # reject the caller's input.
        if self._fills_defaults and visitor.missing_defaults:
            for container, name, default in visitor.missing_defaults:
                container[name] = default
            has_changed = True
        return msgspec.json.encode(value) if has_changed else input_json

    def _inspect_input(self, input_json: bytes) -> tuple[Any, "_InputVisitor", list[Violation]]:
        """Return the decoded input, its visitor and its violations. Only an invalid input is coerced."""
        try:
            value = msgspec.json.decode(input_json)
            visitor = _InputVisitor(value, self.input_node, input_json)
            if not visitor.violations and self._input_validator.is_valid(value):
                return value, visitor, []
            value = coerce_value(msgspec.json.decode(input_json), self.input_node)
            coerced_json = msgspec.json.encode(value)
            json_decoding.check_depth(coerced_json)
            visitor = _InputVisitor(value, self.input_node, input_json)
            visitor.has_changed = True
            schema_violations = _find_violations(
                self._input_validator, self._input_schema, value, coerced_json, self.has_secrets
            )
        except (ValueError, RecursionError) as error:
            raise _make_decode_error(error) from None
        return value, visitor, visitor.violations + schema_violations


class _InputVisitor:
    """One pass over a decoded input for what the JSON Schema validator does not do.

    It reports unknown fields and rounded numbers, and lists missing optional defaults. It also changes the input in
    place: it fills in the defaults of required fields, and converts a float such as 5.0 where an integer is expected.
    """

    def __init__(self, value: Any, node: SchemaNode, input_json: bytes) -> None:
        self._input_json = input_json
        self.violations: list[Violation] = []
        self.missing_defaults: list[tuple[dict[str, Any], str, Any]] = []
        """The object, the name and the default of each absent optional field."""
        self.has_changed = False
        if type(value) is dict:
            self._visit_container(value, node, ())

    @cached_property
    def _number_literals(self) -> NumberLiterals:
        return NumberLiterals(self._input_json)

    def _visit_container(self, container: Any, node: SchemaNode, path: ValuePath) -> None:
        is_object = type(container) is dict
        members = self._iter_fields(container, node, path) if is_object else self._iter_items(container, node)
        for key, member, member_node in members:
            member_type = type(member)
            if member_type is dict or member_type is list:
                if not member_node.is_flat or holds_decimal(member_node):
                    self._visit_container(member, member_node, (*path, key))
            elif member_type is not float:
                continue
            elif member_node.is_integer and member.is_integer():
                integer = self._number_literals.get_integer(member, (*path, key))
                if integer is None:
                    self._report_inexact_number((*path, key))
                else:
                    container[key] = integer
                    self.has_changed = True
            elif accepts_decimal(member_node) and not self._number_literals.is_exact(member, (*path, key)):
                self._report_inexact_number((*path, key))

    def _report_inexact_number(self, path: ValuePath) -> None:
        if len(self.violations) <= MAX_VIOLATIONS:
            self.violations.append(describe_inexact_number(path))

    def _iter_items(self, items: list[Any], node: SchemaNode) -> Iterator[tuple[Any, Any, SchemaNode]]:
        """Yield (index, item, schema node) for `items`, or nothing if the schema gives no reason to visit them."""
        item_node = node.items
        if item_node.is_flat and not (item_node.is_integer or node.prefix_items or holds_decimal(item_node)):
            return iter(())
        return zip(itertools.count(), items, itertools.chain(node.prefix_items, itertools.repeat(item_node)))

    def _iter_fields(
        self, fields: dict[str, Any], node: SchemaNode, path: ValuePath
    ) -> Iterator[tuple[Any, Any, SchemaNode]]:
        """Yield (name, value, schema node) for the allowed `fields`, and then handle the absent ones with defaults."""
        field_nodes = node.fields
        for name, value in fields.items():
            if name in field_nodes:
                yield name, value, field_nodes[name]
            elif not node.is_closed:
                yield name, value, node.additional_fields
            elif len(self.violations) <= MAX_VIOLATIONS:
                self.violations.append(describe_unknown_field(path, name, node, len(self.violations)))
        for name, default in node.defaults.items():
            if name in fields:
                continue
            if name in node.required:
                fields[name] = default
                self.has_changed = True
            else:
                self.missing_defaults.append((fields, name, default))


def _encode_input(value: Any) -> bytes:
    return bytes(value) if isinstance(value, msgspec.Raw) else encode_input(value)


def _make_decode_error(error: Exception) -> SkillqError:
    return SkillqError("INVALID_INPUT", f"The input cannot be read: {error}.")


def _find_violations(
    validator: jsonschema_rs.Validator, schema: dict[str, Any], value: Any, value_json: bytes, mask_values: bool
) -> list[Violation]:
    """Return the violations of `schema` in `value`, or only the first one if `value` is large."""
    if validator.is_valid(value):
        return []
    if len(value_json) > first_problem.MAX_FULLY_REPORTED_BYTES:
        # The cost grows with the number of values much more than with the length of their strings.
        estimated_value_count = value_json.count(b",") + len(value_json) // 1024
        if estimated_value_count > _MAX_FULLY_CHECKED_VALUES:
            return first_problem.find_first_violation(schema, value, mask_values)
    violations = (
        violation for error in validator.iter_errors(value) for violation in describe_error(error, mask_values)
    )
    return list(itertools.islice(violations, 2 * MAX_VIOLATIONS))
