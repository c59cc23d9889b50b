"""Lint a skill directory. An error would make the skill fail; a warning, make a model choose or call it badly."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from skillq.authoring import samples
from skillq.catalog.diagnostics import Diagnostic, SkillLoadError
from skillq.catalog.manifest import Example, fold_name
from skillq.errors import SkillqError
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.loaders import front_matter, python_analysis, schema_file
from skillq.loaders.documents import find_json_line
from skillq.loaders.skill_directory import LoadedSkill, find_document_name
from skillq.schema.compiler import compile_schema
from skillq.schema.introspection import SchemaIndex
from skillq.schema.violations import format_problems

Level = Literal["error", "warning"]
LintResults = Iterator[tuple[Level, Diagnostic]]

_MAX_DESCRIPTION_LINES = 40
_LINE_WIDTH = 120
_MIN_SAMPLES = 5
_USE_WHEN = re.compile(r"\buse[ds]?\b[^.]{0,30}\b(when(ever)?|if|before|after)\b|当.{0,60}时|用于", re.IGNORECASE)
_VAGUE_WORDS = {
    *("do", "it", "my", "new", "test", "main", "misc", "stuff", "thing", "things", "helper", "helpers", "util"),
    *("utils", "tool", "tools", "skill", "handle", "handler", "process", "processor", "manager", "general", "task"),
}
_CONSTRAINT_KEYWORDS = {
    *("enum", "const", "format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "items", "properties", "additionalProperties"),
    *("$ref", "anyOf", "oneOf", "allOf"),
}
_STOP_WORDS = {"a", "an", "the", "its", "any", "some", "and", "or", "of", "to", "that", "it", "optional", "optionally"}
# "Takes a file" and "Takes nothing" describe no input field.
_NON_FIELD_WORDS = {"file", "files", "nothing", "no"}


def lint_skill(skill: LoadedSkill) -> LintResults:
    """Yield the loader's warnings for `skill`, which must have a SKILL.md, and then the results of each check."""
    yield from (("warning", warning) for warning in skill.warnings)
    yield from _SkillLinter(skill).run_checks()


class _SkillLinter:
    def __init__(self, skill: LoadedSkill) -> None:
        assert skill.bundle is not None
        self._manifest = skill.manifest
        self._files = skill.bundle.files
        self._directory = Path(skill.path)
        self._document_name = find_document_name(self._files) or ""
        self._field_lines = front_matter.parse_document(self._files[self._document_name]).lines
        self._input_node = SchemaIndex(self._manifest.input).root

    def run_checks(self) -> LintResults:
        yield from self._check_name_and_description()
        if self._manifest.kind != "typed":
            return
        yield from self._check_signature()
        if schema_file.FILE_NAME in self._files:
            yield from self._check_schema_fields(self._manifest.input, [])
        yield from self._check_described_fields()
        yield from self._check_examples()
        yield from self._check_samples()

    def _check_name_and_description(self) -> LintResults:
        name = self._manifest.name
        words = fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", ".", name)).split(".")
        specific_words = [word for word in words if word not in _VAGUE_WORDS and not word.isdigit()]
        if len(specific_words) < 2:
            message = f'"{name}" is vague. Name the action and its object, as in data.clean.'
            yield "warning", self._locate_in_document("name", message)

        description = self._manifest.description
        line_count = sum(1 + len(line) // _LINE_WIDTH for line in description.splitlines())
        if line_count > _MAX_DESCRIPTION_LINES:
            advice = f"Keep it to {_MAX_DESCRIPTION_LINES}, and move the rest below."
            yield (
                "warning",
                self._locate_in_document("description", f"the description has {line_count} lines. {advice}"),
            )
        if not _USE_WHEN.search(description):
            yield "warning", self._locate_in_document("description", 'the description does not say "Use when …".')
        if re.search(r"<[a-z][^<>]* [^<>]*>", description):
            yield "warning", self._locate_in_document("description", "the description still has a <part to fill in>.")

    def _check_signature(self) -> LintResults:
        """Compare the parameters of `run` with the fields of the input schema."""
        module = python_analysis.parse_source(self._files["run.py"])
        function = python_analysis.find_run_function(module)
        if function is None:
            return

        def locate_in_code(message: str) -> Diagnostic:
            return Diagnostic(str(self._directory / "run.py"), message, function.lineno)

        if function.args.posonlyargs:
            yield "error", locate_in_code("the input arrives as keyword arguments, so remove the `/`.")
        if schema_file.FILE_NAME not in self._files:
            yield "warning", locate_in_code("there is no schema.json to describe the input's fields.")
            return
        signature_schema = python_analysis.infer_input_schema(function, module)
        for name in signature_schema["required"]:
            if name not in self._input_node.fields:
                yield "error", locate_in_code(f'run needs "{name}", which the schema does not have.')
            elif name not in self._input_node.required and name not in self._input_node.defaults:
                message = f'run needs "{name}", but the schema neither requires it nor gives it a default.'
                yield "error", locate_in_code(message)
        parameters = signature_schema["properties"]
        for name, field in self._input_node.fields.items():
            annotated_types = set(parameters.get(name, {}).get("type", ())) - {"null"}
            accepted_types = annotated_types | {"integer"} if "number" in annotated_types else annotated_types
            if name not in parameters and not function.args.kwarg:
                yield "error", locate_in_code(f'the schema has "{name}", which run does not take.')
            elif annotated_types and field.types and not field.types & accepted_types:
                annotated = " or ".join(sorted(annotated_types))
                declared = " or ".join(sorted(field.types))
                yield "error", locate_in_code(f'run takes "{name}" as {annotated}, but the schema gives {declared}.')

    def _check_schema_fields(self, schema: Any, path: list[str]) -> LintResults:
        """Check that each field under `schema`, at `path`, has a description, a constraint and a valid default."""
        if not isinstance(schema, dict):
            return
        yield from self._check_schema_fields(schema.get("items"), path)
        if not path:
            for name, definition in schema.get("$defs", {}).items():
                yield from self._check_schema_fields(definition, [name])
        definitions = {
            key: self._manifest.input[key] for key in ("$defs", "definitions") if key in self._manifest.input
        }
        for name, field_schema in schema.get("properties", {}).items():
            field = field_schema if isinstance(field_schema, dict) else {}
            field_path = [*path, name]
            label = ".".join(field_path)
            if not field.get("description") and "$ref" not in field:
                yield "warning", self._locate_in_schema(field_path, f'"{label}" has no description.')
            if not field.keys() & _CONSTRAINT_KEYWORDS and field.get("type") != "boolean":
                message = f'"{label}" has no constraint, such as a range, a length or a list of values.'
                yield "warning", self._locate_in_schema(field_path, message)
            # A field with a reference may not compile apart from its schema.
            can_check_default = field.get("default") is not None and "#" not in str(field)
            if can_check_default and not compile_schema(definitions | field).is_valid(field["default"]):
                yield "error", self._locate_in_schema(field_path, f'the default of "{label}" breaks its own schema.')
            yield from self._check_schema_fields(field, field_path)

    def _check_described_fields(self) -> LintResults:
        """Warn of inputs that the description mentions and the schema lacks.

        A mention is a name in backticks or with an underscore, or an item of a sentence that begins with "Takes".
        """
        manifest = self._manifest
        input_text = str([manifest.input, manifest.name]).lower()
        other_text = str([manifest.output, manifest.errors, manifest.secrets]).lower()
        matches = re.findall(r"`([a-z]\w*)`|(?<![\w./])([a-z]+(?:_[a-z]+)+)(?![\w.]\w)", manifest.description)
        names = [quoted or underscored for quoted, underscored in matches]
        missing = [name for name in names if name not in input_text and name not in other_text]
        for sentence in re.findall(r"(?:^|[.\n] *)(?:Takes|Accepts|Inputs?:) ([^.\n<]+)", manifest.description):
            for item in re.split(r",|;| and | or ", sentence):
                words = set(re.findall(r"[a-z]+", item.lower())) - _STOP_WORDS
                is_in_schema = any(word.removesuffix("s") in input_text for word in words)
                if words and not words & _NON_FIELD_WORDS and not is_in_schema:
                    missing.append(item.strip(" `"))
        for name in dict.fromkeys(missing):
            message = f'the description promises "{name}", which the input schema lacks.'
            yield "warning", self._locate_in_document("description", message)

    def _check_examples(self) -> LintResults:
        for number, example in enumerate(self._manifest.examples, 1):
            if not isinstance(example, Example) or example.input is None:
                continue
            if reason := self._describe_invalid_input(example.input):
                yield "error", self._locate_in_document("examples", f"example {number} breaks the schema. {reason}")

    def _check_samples(self) -> LintResults:
        """Check that there are enough samples, and that their inputs and outputs fit the schemas."""
        paths = samples.list_sample_paths(self._directory)
        if len(paths) < _MIN_SAMPLES:
            message = f"samples/ has {len(paths)} of the {_MIN_SAMPLES} samples that a skill should have."
            yield "warning", self._locate_in_document("name", message)
        for path in paths:
            try:
                content = samples.read_sample(path).content
            except SkillLoadError as error:
                yield "error", error.diagnostic
                continue
            reason = None
            if content.get("error") != "INVALID_INPUT":
                reason = self._describe_invalid_input(content.get("input") or {})
            if not reason and "output" in content:
                reason = self._describe_invalid_output(content["output"])
            if reason:
                yield "error", Diagnostic(str(path), f"the sample breaks the schema. {reason}", 1)

    def _describe_invalid_input(self, value: Any) -> str | None:
        """Return why the gateway would reject the input `value`, or None if it would accept it."""
        try:
            SkillValidator(self._manifest).validate_input(to_json(value, "input"))
        except SkillqError as error:
            return _describe_validation_error(error)
        return None

    def _describe_invalid_output(self, value: Any) -> str | None:
        try:
            SkillValidator(self._manifest).validate_output(value)
        except SkillqError as error:
            return f"Its output: {_describe_validation_error(error)}"
        return None

    def _locate_in_document(self, field_name: str, message: str) -> Diagnostic:
        """Return `message` at the line of the front matter field `field_name`."""
        return Diagnostic(str(self._directory / self._document_name), message, self._field_lines.get(field_name, 1))

    def _locate_in_schema(self, path: list[str], message: str) -> Diagnostic:
        """Return `message` at the line of `path` in schema.json."""
        line = find_json_line(self._files[schema_file.FILE_NAME], path)
        return Diagnostic(str(self._directory / schema_file.FILE_NAME), message, line)


def _describe_validation_error(error: SkillqError) -> str:
    return format_problems(error.details["problems"]) if "problems" in error.details else error.message
