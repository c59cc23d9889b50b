"""Validate the fields that an author wrote in SKILL.md, a workflow file or `@skill`, as a `SkillDeclaration`.

A guard is a field whose loss lets a job do more than its author allowed, such as `confirm`. An invalid guard is
always an error, even where other invalid fields only cause a warning.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from skillq.catalog.manifest import SkillDeclaration, parse_rate
from skillq.errors import format_suggestion
from skillq.loaders import stray_fields
from skillq.loaders.stray_fields import FLAGS, GUARDS, LIMIT_NAMES, SKILL_GUARDS

BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}

_FIELD_TYPES = {field.name: field.type for field in msgspec.structs.fields(SkillDeclaration)}
_TEXT_FIELDS = ("name", "description", "version", "domain", "icon", "rate")
_COMMA_SEPARATED_FIELDS = ("tags", "aliases", "network", "secrets", "calls")
_LIST_FIELDS = (*_COMMA_SEPARATED_FIELDS, "examples", "not_for", "dependencies")
_OTHER_TOOLS_FIELDS = ("license", "compatibility", "metadata", "allowed_tools", "author", "homepage", "category")


class FieldError(ValueError):
    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field
        self.reason = reason


def _raise_error(error: FieldError) -> None:
    raise error


def build_declaration(
    fields: dict[str, Any], strict: bool = True, warn: Callable[[FieldError], None] = _raise_error
) -> SkillDeclaration:
    """Convert `fields` to a declaration. Raises FieldError. By default, warnings are raised too.

    Without `strict`, which is for skills written for other tools, unknown fields are ignored, and an invalid field
    other than `name` or a guard is passed to `warn`.
    """
    accepted: dict[str, Any] = {}
    for name, value in fields.items():
        if name != "limits":
            for path, nested_guard in stray_fields.find_nested_fields(value, (name,), SKILL_GUARDS):
                raise FieldError(name, f'"{path[-1]}": {stray_fields.describe_stray_field(nested_guard)}.')
        if value is None and name not in FLAGS:
            continue
        if name not in _FIELD_TYPES:
            if strict and name not in _OTHER_TOOLS_FIELDS:
                _report_unknown_field(name, warn)
            if similar_guard := stray_fields.find_field_in_entry(name, value, SKILL_GUARDS):
                raise FieldError(name, f"{stray_fields.describe_stray_field(similar_guard)}.")
            continue
        try:
            accepted[name] = msgspec.convert(_normalize_value(name, value), _FIELD_TYPES[name], strict=False)
            if name == "rate":
                parse_rate(accepted[name])
            if name == "calls" and any(re.search(r"[][{}:]", reference) for reference in accepted[name]):
                raise ValueError("expected a list of skill names, such as [data.clean, message.send]")
        except ValueError as error:
            field_error = FieldError(name, _describe_error(error))
            if strict or name in ("name", *GUARDS):
                raise field_error from None
            warn(field_error)
    return SkillDeclaration(**accepted)


def check_guard_values(fields: dict[str, Any]) -> None:
    """Raise FieldError for a guard that a document names without a value, as `concurrency:` does."""
    limits = fields["limits"] if isinstance(fields.get("limits"), dict) else {}
    for name in GUARDS:
        if name in fields and fields[name] is None:
            raise FieldError(name, "has no value. Give it one, or remove the line.")
    for name, value in limits.items():
        if value is None:
            raise FieldError("limits", f'"{name}" has no value. Write it as in `timeout_s: 60`, or remove it.')


def _report_unknown_field(name: str, warn: Callable[[FieldError], None]) -> None:
    """Raise FieldError if `name` is a misplaced limit or resembles a field. Otherwise only warn."""
    if name in LIMIT_NAMES or name == "timeout":
        limit_name = "timeout_s" if name == "timeout" else name
        raise FieldError(name, f"write it as `limits: {{{limit_name}: …}}`.")
    if hint := format_suggestion(name, _FIELD_TYPES):
        raise FieldError(name, f"no such field.{hint}")
    warn(FieldError(name, "no such field, so it has no effect."))


def _normalize_value(name: str, value: Any) -> Any:
    """Accept the informal spellings of the field `name`: a number for text, `yes` for true, a string for a list."""
    if name in _TEXT_FIELDS and type(value) in (int, float, str):
        text = str(value).strip()
        return text.lower() if name == "domain" else text
    if name in FLAGS and isinstance(value, str):
        return BOOLEAN_WORDS.get(value.lower(), value)
    if name in _COMMA_SEPARATED_FIELDS and isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    if name in _LIST_FIELDS and isinstance(value, str):
        return [value]
    if name in _LIST_FIELDS and isinstance(value, list | tuple):
        return [str(item) if type(item) in (int, float) else item for item in value]
    return value


def _describe_error(error: ValueError) -> str:
    """Reword a conversion error for the author. msgspec's errors have no structure other than their text."""
    message = str(error).replace("`$.", "`")
    if "matching regex" in message:
        return "use letters, digits and . _ - only, and begin with a letter or digit."
    if unknown_field := re.search(r"unknown field `(.*?)`", message):
        return f'no limit is called "{unknown_field[1]}".{format_suggestion(unknown_field[1], LIMIT_NAMES)}'
    return f"{message[0].lower()}{message[1:]}."
