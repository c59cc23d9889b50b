"""Load one skill from its directory.

The kind of the skill follows from its files: `typed` if run.py defines `run`, `script` if there are other programs,
and otherwise `instructions`. A typed skill was written for skillq, so its declaration is validated strictly.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skillq.catalog.bundle import Bundle, read_files
from skillq.catalog.diagnostics import Diagnostic, SkillLoadError
from skillq.catalog.manifest import MAX_NAME_LENGTH, NAME_PATTERN, Manifest, SkillDeclaration, SkillKind, qualify_name
from skillq.catalog.path_encoding import decode_path
from skillq.errors import SkillqError
from skillq.loaders import capability_scan, front_matter, python_analysis, requirements, schema_file
from skillq.loaders.declaration import FieldError, build_declaration, check_guard_values
from skillq.loaders.documents import check_document_size
from skillq.loaders.yaml_parser import YamlError

_FIXED_INPUT_SCHEMAS = {
    "instructions": {"type": "object", "properties": {}},
    "script": {
        "type": "object",
        "properties": {
            "script": {"type": "string", "description": "Its path in the skill"},
            "args": {"type": "array", "items": {"type": "string", "pattern": "^[^\\x00]*$"}, "description": "Its argv"},
            "stdin": {"type": "string", "description": "Text for its standard input"},
            "stdin_base64": {
                "type": "string",
                "pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}(==|[A-Za-z0-9+/]=))?$",
                "description": "Or bytes",
            },
        },
        "required": ["script"],
    },
}
_READS_ARGV = re.compile(rb"sys\.argv|argparse|click|typer")


@dataclass
class LoadedSkill:
    """A skill that has been loaded and is not yet published."""

    manifest: Manifest
    path: str
    """Where it was loaded from, for diagnostics."""
    bundle: Bundle | None = None
    """None for a function, whose code the workers import themselves."""
    warnings: list[Diagnostic] = field(default_factory=list)


def find_document_name(names: Iterable[str]) -> str | None:
    """Return the one of `names` that is SKILL.md in any letter case."""
    return min((name for name in names if name.lower() == "skill.md"), default=None)


def load_directory(directory: Path, root: Path, namespace: str | None = None) -> LoadedSkill:
    """Load the skill in `directory`. Its symbolic links must stay within `root`. Raises SkillLoadError."""
    warnings: list[Diagnostic] = []
    has_run_file = (directory / "run.py").is_file()
    try:
        # The samples of a typed skill are not in its bundle, so that adding one does not change its version.
        bundle = Bundle(files=read_files(directory, root, warnings.append, omit="samples" if has_run_file else ""))
    except OSError as error:
        raise SkillLoadError(error.filename or directory, f"cannot be read: {error.strerror}.") from None
    programs = [
        name
        for name, content in bundle.files.items()
        if "node_modules/" not in name and capability_scan.detect_language(name, content)
    ]
    schemas = schema_file.read_schemas(directory, bundle.files) if has_run_file else {}
    signature_schema = _analyze_python_files(directory, bundle, programs, warnings)

    kind: SkillKind
    if signature_schema is not None:
        kind = "typed"
        schemas = {"input": signature_schema} | schemas
    else:
        kind = "script" if programs else "instructions"
        schemas = {"input": _FIXED_INPUT_SCHEMAS[kind]}
        if has_run_file:  # It is only a script, so `samples` is an ordinary directory. Warnings were given above.
            bundle.files = read_files(directory, root, lambda warning: None)
        elif b'"input"' in bundle.files.get(schema_file.FILE_NAME, b""):
            path = directory / schema_file.FILE_NAME
            warnings.append(Diagnostic(str(path), "ignored, because there is no run.py beside it.", 1))

    is_strict = kind == "typed"
    declaration = _read_declaration(directory, bundle, is_strict, warnings)
    declaration.name = qualify_name(declaration.name, namespace)
    dependencies = requirements.collect_dependencies(
        directory, bundle, declaration.dependencies, is_strict, warnings.append
    )
    try:
        manifest = Manifest.from_declaration(
            declaration,
            bundle.compute_digest(declaration.name),
            kind=kind,
            scripts=programs if kind == "script" else [],
            dependencies=dependencies.shared,
            script_dependencies=dependencies.by_script,
            appears_to=capability_scan.detect_capabilities(bundle, programs),
            **schemas,
        )
    except SkillqError as error:
        raise SkillLoadError(directory / "SKILL.md", error.message) from None
    return LoadedSkill(manifest=manifest, path=str(directory), bundle=bundle, warnings=warnings)


def _read_declaration(directory: Path, bundle: Bundle, strict: bool, warnings: list[Diagnostic]) -> SkillDeclaration:
    """Parse the SKILL.md of `bundle`, set `bundle.instructions`, and return the declaration in its front matter."""
    document_name = find_document_name(bundle.files)
    if document_name is None:
        raise SkillLoadError(directory, "has no SKILL.md of its own. Add one, with a name and a description.")
    path = directory / document_name
    check_document_size(path, bundle.files[document_name])
    try:
        document = front_matter.parse_document(bundle.files[document_name])
    except UnicodeDecodeError:
        raise SkillLoadError(path, "is not UTF-8. Save it as UTF-8.") from None
    except front_matter.StrayFieldError as error:
        raise SkillLoadError(path, f"{error}.", error.line) from None
    except YamlError as error:
        raise SkillLoadError(path, f"bad YAML: {error}.", error.line) from None
    bundle.instructions = document.body

    def add_warning(error: FieldError) -> None:
        warnings.append(Diagnostic(str(path), str(error), document.lines.get(error.field)))

    fields = document.fields
    if not fields:
        # A line above the front matter would otherwise silently disable `confirm` and the limits.
        message = "has no front matter. It must begin with a --- line, then name and description."
        if strict:
            raise SkillLoadError(path, message, 1)
        warnings.append(Diagnostic(str(path), message, 1))
    directory_name = directory.resolve().name
    name = fields["name"] = str(fields.get("name") or decode_path(directory_name)).strip()
    if not strict and not re.fullmatch(NAME_PATTERN, name):
        fields["name"] = _make_slug(name) or _make_slug(directory_name) or name
        add_warning(FieldError("name", f'"{name}" is published as "{fields["name"]}".'))
    try:
        check_guard_values(fields)
        return build_declaration(fields, strict, add_warning)
    except FieldError as error:
        raise SkillLoadError(path, str(error), document.lines.get(error.field)) from None


def _make_slug(text: str) -> str:
    """Return a valid skill name that resembles `text`, or an empty string if it has no ASCII letter or digit."""
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-._")[:MAX_NAME_LENGTH]


def _analyze_python_files(
    directory: Path, bundle: Bundle, programs: list[str], warnings: list[Diagnostic]
) -> dict[str, Any] | None:
    """Fill `bundle.imports`. Return the input schema of the function `run` in run.py, or None if there is none."""
    has_schema_file = schema_file.FILE_NAME in bundle.files
    schema = None
    for name in programs:
        source = bundle.files[name]
        if capability_scan.detect_language(name, source) != "python":
            continue
        try:
            module = python_analysis.parse_source(source)
        except SyntaxError as error:
            if name == "run.py":
                raise SkillLoadError(directory / name, f"{error.msg}.", error.lineno) from None
            warnings.append(Diagnostic(str(directory / name), f"{error.msg}.", error.lineno))
            continue
        bundle.imports[name] = python_analysis.list_imports(module)
        if name != "run.py":
            continue
        may_be_script = not has_schema_file and b"__main__" in source
        if may_be_script and _READS_ARGV.search(source):
            continue  # It is a command-line script that happens to have this name.
        if python_analysis.binds_run(module):
            function = python_analysis.find_run_function(module)
            schema = python_analysis.infer_input_schema(function, module) if function else {"type": "object"}
        elif not may_be_script:
            raise SkillLoadError(directory / name, "defines no function called run.")
    return schema
