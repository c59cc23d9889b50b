"""Describe how a value violates a JSON Schema, in messages that a person or a model can act on."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jsonschema_rs

from skillq.errors import SkillqError, format_suggestion
from skillq.schema.introspection import SchemaNode, get_type_name

ValuePath = Sequence[str | int]

MAX_VIOLATIONS = 50

REQUIRED = "required"
UNKNOWN_FIELD = "unknown_field"
INEXACT_NUMBER = "inexact_number"
UNSUPPORTED_VALUE = "unsupported_value"

_MAX_SUGGESTIONS = 5
_BOUND_DESCRIPTIONS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
}


class Violation(NamedTuple):
    path: ValuePath
    kind: str
    """The JSON Schema keyword that failed, such as `type`, or one of the constants above. Code branches on this."""
    message: str


def describe_unknown_field(path: ValuePath, name: str, node: SchemaNode, violation_count: int) -> Violation:
    """Report the field `name` of the object at `path`, whose schema `node` does not declare it.

    Finding a similar name is slow, so it is skipped once `violation_count` shows that several have been reported.
    """
    suggestion = _suggest_field(name[:200], node) if violation_count < _MAX_SUGGESTIONS else ""
    return Violation((*path, name), UNKNOWN_FIELD, f"unknown field.{suggestion}")


def describe_error(error: jsonschema_rs.ValidationError, mask_values: bool) -> Iterator[Violation]:
    """Yield the violations that the validator's `error` stands for. With `mask_values`, no value is quoted."""
    details: Any = error.kind
    keyword = details.name
    path = error.instance_path
    if keyword in ("anyOf", "oneOf") and getattr(details, "context", None):
        # `context` has the errors of each alternative. Only alternatives of the value's type say anything useful.
        candidates = [errors for errors in details.context if errors and not _has_type_error(errors, path)]
        if len(candidates) == 1:
            for inner_error in candidates[0]:
                yield from describe_error(inner_error, mask_values)
            return
        if all(details.context):
            reasons = [next(describe_error(errors[0], mask_values)) for errors in candidates or details.context]
            texts = (f"{format_path(reason.path[len(path) :])} {reason.message}".strip(" .") for reason in reasons[:5])
            yield Violation(path, keyword, f"fits none of the allowed forms ({'; or '.join(texts)}).")
            return

    if keyword == "required":
        yield Violation((*path, details.property), REQUIRED, "is required.")
    elif keyword == "additionalProperties":
        yield from (Violation((*path, name), UNKNOWN_FIELD, "unknown field.") for name in details.unexpected)
    elif expected := _describe_expected_value(details):
        actual = f"this {get_type_name(error.instance)}" if mask_values else _summarize_value(error.instance)
        yield Violation(path, keyword, f"expected {expected}, got {actual}.")
    else:
        message = f"does not meet its `{keyword}`" if mask_values else error.message
        if len(message) > 300:
            message = f"{message[:100]}…{message[-200:]}"
        yield Violation(path, keyword, f"{message}.")


def build_error(code: str, opening: str, violations: Sequence[Violation]) -> SkillqError:
    """Return an error whose message is `opening` and the first `violations`, which `details.problems` also lists."""
    # The gateway's own pass and the validator can both report an unknown field. The first has the suggestion.
    distinct: dict[tuple[str, str], str] = {}
    for violation in violations:
        distinct.setdefault((format_path(violation.path), violation.kind), violation.message)
    problems = [{"path": path, "message": message, "kind": kind} for (path, kind), message in distinct.items()]
    del problems[MAX_VIOLATIONS:]
    summary = format_problems(problems)
    if len(distinct) > len(problems):
        summary += " There are more."
    return SkillqError(code, f"{opening}: {summary}", details={"problems": problems})


def format_problems(problems: Iterable[dict[str, str]]) -> str:
    """Return the entries of an error's `details.problems` as one line of text."""
    return " ".join(f"{problem['path']}: {problem['message']}".removeprefix(": ") for problem in problems)


def list_missing_paths(violations: Iterable[Violation]) -> list[str]:
    """Return the formatted path of each required field that `violations` reports as absent."""
    return [format_path(violation.path) for violation in violations if violation.kind == REQUIRED]


def format_path(path: ValuePath) -> str:
    """Return `path` in the form `rows[0].id`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in path).removeprefix(".")


@functools.lru_cache(maxsize=256)
def _suggest_field(name: str, node: SchemaNode) -> str:
    field_list = ", ".join(list(node.fields)[:30]) or "no fields"
    return format_suggestion(name, node.fields) or f" Expected {field_list}."


def _describe_expected_value(details: Any) -> str | None:
    """Return what the keyword of the error kind `details` requires, or None if it has no description here."""
    if details.name == "type":
        return " or ".join(details.types)
    if details.name == "enum":
        return f"one of {json.dumps(details.options[:30], ensure_ascii=False)[1:-1]}"
    if details.name == "format":
        return f"the format {details.format}"
    if details.name in _BOUND_DESCRIPTIONS:
        return _BOUND_DESCRIPTIONS[details.name].format(details.limit)
    return None


def _has_type_error(errors: list[Any], path: ValuePath) -> bool:
    return any(error.kind.name == "type" and error.instance_path == path for error in errors)


def _summarize_value(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"an {get_type_name(value)} of {len(value)}"
    text = json.dumps(value[:60] if isinstance(value, str) else value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:60] + "…"
