"""Load a workflow from YAML, and check each field. `skillq.workflows.validation` checks that the steps fit together."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from skillq.catalog.bundle import Bundle
from skillq.catalog.diagnostics import SkillLoadError
from skillq.catalog.manifest import Manifest, qualify_name
from skillq.catalog.workflow_definition import END, OnFailure, Step, WorkflowDefinition
from skillq.errors import format_suggestion
from skillq.limits import MAX_DOCUMENT_MB, MAX_STEPS, MB
from skillq.loaders import stray_fields, yaml_parser
from skillq.loaders.declaration import BOOLEAN_WORDS, FieldError, build_declaration
from skillq.loaders.documents import check_document_size
from skillq.loaders.schema_guards import check_authored_schema, iterate_entries
from skillq.loaders.skill_directory import LoadedSkill
from skillq.loaders.yaml_parser import KeyPath, normalize_key
from skillq.schema.compiler import InvalidSchemaError, convert_numeric_strings

FILE_NAME = "workflow.yaml"
"""The name of the workflow's text in its bundle."""

_WORKFLOW_KEY = re.compile(r"""(?im)(?:^|[{,])[ \t]*["']?workflow["']?[ \t]*[:\uff1a]""")
_CODE_FENCE = re.compile(r"\A(\s*)```\w*(.*)^```\s*\Z", re.DOTALL | re.MULTILINE)
_STEP_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")

_DECLARATION_FIELDS = ("version", "description", "domain", "tags", "aliases", "icon", "examples", "not_for", "confirm")
_TOP_LEVEL_FIELDS = ("workflow", *_DECLARATION_FIELDS, "timeout_s", "input", "output", "steps")
_STEP_FIELDS = tuple(name for name in Step.__struct_encode_fields__ if name != "lines")
_COMMON_STEP_FIELDS = ("id", "description", "if", "on_failure")
_FIELDS_BY_STEP_KIND = {
    "skill": ("next", "params", "files", "for_each", "max_parallel", "collect_failures", "retries", "timeout_s"),
    "approve": ("next", "timeout_s"),
    "parallel": ("next", "collect_failures"),
    "steps": ("next",),
    "if": ("then", "else", "next"),
}
_PREREQUISITE_FIELDS = {"max_parallel": "for_each", "max_retries": "fallback_to"}
_TEXT_FIELDS = ("id", "description", "if", "then", "else", "next", "skill", "approve", "use", "fallback_to")
_GUARDS = ("confirm", "approve", "if", "timeout_s", "max_parallel", "writeOnly")
_NON_EMPTY_FIELDS = (*_GUARDS, "skill", "for_each", "fallback_to", "use")
_DATA_FIELDS = ("params", "files", "for_each")
# The names that other workflow languages use, for suggestions.
_SYNONYMS = {"with": "params", "input": "params", "uses": "skill", "condition": "if", "when": "if", "name": "id"}

_Struct = TypeVar("_Struct", Step, OnFailure)


def is_yaml(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def load_file(path: Path, namespace: str | None = None) -> LoadedSkill | None:
    """Load the workflow in the YAML file `path`. Return None if it has no `workflow` key. Raises SkillLoadError."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_DOCUMENT_MB * MB + 1)
    except OSError as error:
        raise SkillLoadError(path, f"cannot be read: {error.strerror}.") from None
    # Another tool's file is not parsed, so it may be of any size and need not be valid YAML.
    if not _WORKFLOW_KEY.search(_decode_text(content, str(path), is_complete=len(content) <= MAX_DOCUMENT_MB * MB)):
        return None
    return load_text(content, str(path), namespace)


def load_text(content: bytes, path: str, namespace: str | None = None) -> LoadedSkill | None:
    """Load the YAML `content`, or return None if it is not a workflow. Raises SkillLoadError, which names `path`."""
    check_document_size(path, content)
    # A model often puts a code fence around YAML. Its lines are left empty, so that line numbers do not change.
    text = _CODE_FENCE.sub(r"\1\2", _decode_text(content, path))
    try:
        document, lines = yaml_parser.parse_yaml(text)
    except yaml_parser.YamlError as error:
        line = "".join(text.splitlines()[error.line - 1 : error.line])
        hint = " Put quotation marks around a value with ${{ }}." if "${{" in line else ""
        raise SkillLoadError(path, f"bad YAML: {error}.{hint}", error.line) from None
    fields = {normalize_key(key): value for key, value in document.items()} if isinstance(document, dict) else {}
    if "workflow" not in fields or (isinstance(fields["workflow"], dict) and "steps" not in fields):
        return None  # Other tools have a section named `workflow`.
    bundle = Bundle(files={FILE_NAME: text.replace("\r\n", "\n").encode()})
    manifest = _WorkflowReader(path, lines).read_manifest(document, bundle, namespace)
    _check_stray_guards(text, lines, path)
    bundle.instructions = manifest.description
    return LoadedSkill(manifest=manifest, path=path, bundle=bundle)


def _decode_text(content: bytes, path: str, is_complete: bool = True) -> str:
    """Decode `content` as UTF-8. Unless `is_complete`, it may end within a character. Raises SkillLoadError."""
    try:
        return codecs.getincrementaldecoder("utf-8-sig")().decode(content, final=is_complete)
    except UnicodeDecodeError:
        raise SkillLoadError(path, "is not UTF-8. Save it as UTF-8.") from None


def _check_stray_guards(text: str, lines: yaml_parser.LineNumbers, path: str) -> None:
    """Reject a guard that became part of a text field. `params` and other data may hold any text."""
    key_lines = {number for key_path, number in lines.items() if key_path and isinstance(key_path[-1], str)}
    for number, line, next_line, key_path in yaml_parser.iterate_lines(text, lines):
        is_data = any(key in _DATA_FIELDS for key in _normalize_path(key_path)) or stray_fields.is_example_input(
            key_path
        )
        if key_path == ("description",) and number in key_lines:
            name = stray_fields.find_flag_after_text(line)
        elif number in key_lines or is_data:
            continue
        else:
            names = ("confirm",) if key_path[:1] == ("output",) else _GUARDS
            name = stray_fields.find_field_in_line(line, next_line, names)
        if name:
            raise SkillLoadError(path, f"{stray_fields.describe_stray_field(name, in_limits=False)}.", number)


def _normalize_path(key_path: Iterable[str | int]) -> KeyPath:
    return tuple(normalize_key(key) if isinstance(key, str) else key for key in key_path)


class _WorkflowReader:
    """Converts one parsed document. Each `key_path` locates a value in it, to give an error its line."""

    def __init__(self, path: str, lines: yaml_parser.LineNumbers) -> None:
        self._path = path
        self._lines = {_normalize_path(key_path): number for key_path, number in lines.items()}
        self._lines_by_step_id: dict[str, int] = {}

    def read_manifest(self, document: dict[str, Any], bundle: Bundle, namespace: str | None) -> Manifest:
        fields = self._read_fields(document, _TOP_LEVEL_FIELDS, ())
        declared_fields = {name: fields[name] for name in _DECLARATION_FIELDS if name in fields}
        declared_fields["name"] = fields.get("workflow", "")
        declared_fields["limits"] = {"timeout_s": fields.get("timeout_s")}
        try:
            declaration = build_declaration(declared_fields)
        except FieldError as error:
            name = {"name": "workflow", "limits": "timeout_s"}.get(error.field, error.field)
            raise self._build_error((name,), f"{name}: {error.reason}") from None
        self._check_indented_guards(fields)
        declaration.name = qualify_name(declaration.name, namespace)

        output = fields.get("output")
        definition = WorkflowDefinition(
            steps=self._read_steps(fields.get("steps"), ("steps",)),
            output=output,
            lines=self._collect_field_lines((), {"output": output}),
        )
        declaration.calls = definition.list_skill_references()
        return Manifest.from_declaration(
            declaration,
            bundle.compute_digest(declaration.name),
            kind="workflow",
            flow=definition,
            input=self._read_input_schema(fields.get("input", {})),
            output={"properties": {name: {} for name in output}} if isinstance(output, dict) else {},
        )

    def _check_indented_guards(self, fields: dict[str, Any]) -> None:
        """Reject a `confirm` or `timeout_s` that its indentation made a part of `input` or `output`."""
        input_entries = iterate_entries(fields.get("input"), ("input",))
        entries = [(key_path, value) for key_path, value in input_entries if not isinstance(value, dict)]
        if isinstance(fields.get("output"), dict):
            entries += [(("output", key), value) for key, value in fields["output"].items() if value is True]
        for key_path, value in entries:
            if name := stray_fields.find_field_in_entry(key_path[-1], value, ("confirm", "timeout_s")):
                raise self._build_error(key_path, f"{stray_fields.describe_stray_field(name, in_limits=False)}.")

    def _read_fields(self, mapping: Any, allowed_names: tuple[str, ...], key_path: KeyPath) -> dict[str, Any]:
        """Return the non-null entries of `mapping` under their normalized keys, which must be in `allowed_names`."""
        if not isinstance(mapping, dict):
            raise self._build_error(key_path, f"expected fields such as `{allowed_names[0]}: …` here.")
        fields: dict[str, Any] = {}
        for key, value in mapping.items():
            name = normalize_key(key)
            if name in fields:
                raise self._build_error((*key_path, name), f'"{name}" appears twice.')
            if name not in allowed_names:
                hint = format_suggestion(_SYNONYMS.get(name, name), allowed_names)
                hint = hint or f" The fields are {', '.join(allowed_names)}."
                raise self._build_error((*key_path, name), f'there is no field "{key:.60}" here.{hint}')
            if value in (None, "") and name in _NON_EMPTY_FIELDS:
                raise self._build_error((*key_path, name), f"{name} has no value.")
            if name in _TEXT_FIELDS and type(value) in (int, float, bool):
                value = str(value).lower()
            fields[name] = value
        return {name: value for name, value in fields.items() if value is not None}

    def _read_input_schema(self, schema: Any) -> dict[str, Any]:
        example = "{type: object, properties: {month: {type: string}}}"
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise self._build_error(("input",), f"input must be the JSON Schema of an object, such as {example}.")
        if schema and not schema.keys() & {"type", "properties", "required", "$ref", "allOf", "anyOf", "oneOf"}:
            raise self._build_error(
                ("input",), f"input is a JSON Schema, so its fields go under properties: {example}."
            )
        try:
            convert_numeric_strings(schema)
            check_authored_schema(schema)
        except ValueError as error:
            error_path = error.path if isinstance(error, InvalidSchemaError) else ()
            raise self._build_error(("input", *error_path), f"input: {error}.") from None
        return schema

    def _read_steps(self, items: Any, key_path: KeyPath) -> list[Step]:
        if not isinstance(items, list) or not items:
            raise self._build_error(key_path, f"{key_path[-1]} must be a list of steps, each beginning with `- id: …`.")
        return [self._read_step(item, (*key_path, index)) for index, item in enumerate(items)]

    def _read_step(self, mapping: Any, key_path: KeyPath) -> Step:
        fields = self._read_fields(mapping, _STEP_FIELDS, key_path)
        kind = self._determine_step_kind(fields, key_path)
        self._register_step_id(fields.get("id"), key_path)
        converted: dict[str, Any] = {"lines": self._collect_field_lines(key_path, fields)}
        if kind in ("parallel", "steps"):
            converted[kind] = self._read_steps(fields.pop(kind), (*key_path, kind))
        if "on_failure" in fields:
            converted["on_failure"] = self._read_on_failure(fields.pop("on_failure"), kind, (*key_path, "on_failure"))
        return msgspec.structs.replace(self._convert_fields(fields, Step, key_path), **converted)

    def _read_on_failure(self, value: Any, step_kind: str, key_path: KeyPath) -> OnFailure:
        mapping = {"continue": True} if value == "continue" else value
        fields = self._read_fields(mapping, OnFailure.__struct_encode_fields__, key_path)
        if "use" in fields and step_kind != "skill":
            raise self._build_error(key_path, "on_failure.use replaces the step's skill, and this step has none.")
        if "params" in fields and "use" not in fields:
            raise self._build_error(key_path, "on_failure.params needs on_failure.use, the skill that they are for.")
        return self._convert_fields(fields, OnFailure, key_path)

    def _determine_step_kind(self, fields: dict[str, Any], key_path: KeyPath) -> str:
        """Return the kind of the step that has `fields`, and check that all of them apply to that kind."""
        kinds = [kind for kind in _FIELDS_BY_STEP_KIND if kind in fields and kind != "if"]
        if len(kinds) > 1:
            raise self._build_error(key_path, f"a step cannot have both {kinds[0]} and {kinds[1]}. Make it two steps.")
        kind = kinds[0] if kinds else "if"
        if kind == "if" and not ("if" in fields and fields.keys() & {"then", "else"}):
            raise self._build_error(key_path, "a step needs skill, parallel, steps, approve, or if with then or else.")
        for name in fields.keys() - {kind, *_COMMON_STEP_FIELDS, *_FIELDS_BY_STEP_KIND[kind]}:
            other_kinds = " or ".join(other for other, names in _FIELDS_BY_STEP_KIND.items() if name in names)
            message = f"{name} belongs in a step of its own with {other_kinds}, not {kind}."
            raise self._build_error((*key_path, name), message)
        if "collect_failures" in fields and not fields.keys() & {"for_each", "parallel"}:
            raise self._build_error((*key_path, "collect_failures"), "collect_failures needs for_each or parallel.")
        return kind

    def _register_step_id(self, step_id: Any, key_path: KeyPath) -> None:
        """Check that `step_id` is valid and unique, and that the workflow does not exceed MAX_STEPS."""
        if not isinstance(step_id, str) or not _STEP_ID.fullmatch(step_id) or step_id == END:
            message = f'a step needs an id of letters, digits, _ and -, other than "{END}".'
            raise self._build_error((*key_path, "id"), message)
        if step_id in self._lines_by_step_id:
            message = f'the id "{step_id}" is already used on line {self._lines_by_step_id[step_id]}.'
            raise self._build_error((*key_path, "id"), message)
        if len(self._lines_by_step_id) == MAX_STEPS:
            raise self._build_error(key_path, f"a workflow has at most {MAX_STEPS} steps. Move some into another one.")
        self._lines_by_step_id[step_id] = self._find_line(key_path)

    def _convert_fields(self, fields: dict[str, Any], struct_type: type[_Struct], key_path: KeyPath) -> _Struct:
        for name, prerequisite in _PREREQUISITE_FIELDS.items():
            if name in fields and prerequisite not in fields:
                raise self._build_error((*key_path, name), f"{name} needs {prerequisite}.")
        for name in fields.keys() & {"collect_failures", "continue"}:
            if isinstance(word := fields[name], str):  # It is `yes` or `no`, or one error code.
                fields[name] = BOOLEAN_WORDS.get(word.lower(), [word])
        try:
            return msgspec.convert(fields, struct_type, strict=False)
        except msgspec.ValidationError as error:
            # msgspec gives the field only in its text, as in "Expected `int | null`, got `str` - at `$.retries`".
            reason, _, name = str(error).removesuffix("`").partition(" - at `$.")
            reason = reason[0].lower() + reason[1:].replace(" | null", "")
            raise self._build_error((*key_path, name), f"{name}: {reason}.") from None

    def _collect_field_lines(self, key_path: KeyPath, fields: dict[str, Any]) -> dict[str, int]:
        """Return the line of each of `fields` and of each key directly below one, by dotted path."""
        paths: list[tuple[str, ...]] = [(name,) for name in fields]
        paths += [(name, key) for name, value in fields.items() if isinstance(value, dict) for key in value]
        return {".".join(path): self._find_line((*key_path, *path)) for path in paths}

    def _find_line(self, key_path: KeyPath) -> int:
        """Return the line of `key_path`, or else of its nearest ancestor that is in the document."""
        return self._lines.get(_normalize_path(key_path)) or self._find_line(key_path[:-1])

    def _build_error(self, key_path: KeyPath, message: str) -> SkillLoadError:
        return SkillLoadError(self._path, message, self._find_line(key_path))
