"""Read a skill's schema.json: an object with `input`, `output` and `errors`, or else just the input schema."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from skillq import json_decoding
from skillq.catalog.diagnostics import SkillLoadError
from skillq.errors import format_suggestion
from skillq.loaders.documents import build_json_object, check_document_size, find_json_line
from skillq.loaders.schema_guards import check_authored_schema
from skillq.loaders.spelling import find_similar_name
from skillq.schema.compiler import InvalidSchemaError

FILE_NAME = "schema.json"

_SECTION_NAMES = ("input", "output", "errors")
# At the top level, these apply to both `input` and `output`.
_SHARED_KEYWORDS = ("$schema", "$defs", "definitions")


def read_schemas(directory: Path, files: Mapping[str, bytes]) -> dict[str, Any]:
    """Return the validated sections of the schema.json in `files`, if any. `directory` is for diagnostics.

    Raises SkillLoadError.
    """
    if FILE_NAME not in files:
        for name, content in files.items():
            if b'"writeOnly"' in content and find_similar_name(name, [FILE_NAME, f"{FILE_NAME}.txt"]):
                message = f"is not read, so its writeOnly has no effect. Name it {FILE_NAME}."
                raise SkillLoadError(directory / name, message)
        return {}
    path = directory / FILE_NAME
    document = _parse_document(path, files[FILE_NAME])

    sections = {key: value for key, value in document.items() if key in _SECTION_NAMES}
    for key in document.keys() - {*_SECTION_NAMES, *_SHARED_KEYWORDS, "title", "description"}:
        # A file with a misspelt section name would otherwise pass as an input schema that checks nothing.
        hint = format_suggestion(key.lower().removesuffix("schema"), _SECTION_NAMES)
        if hint or sections:
            raise SkillLoadError(path, f'"{key}" is not input, output or errors.{hint}')
    sections = sections or {"input": document}

    shared = {key: document[key] for key in _SHARED_KEYWORDS if key in document}
    for name, section in sections.items():
        try:
            if name == "errors":
                msgspec.convert(section, dict[str, str])
            else:
                sections[name] = shared | msgspec.convert(section, dict[str, Any])
                check_authored_schema(sections[name])
        except ValueError as error:
            error_path = error.path if isinstance(error, InvalidSchemaError) else ()
            line = find_json_line(files[FILE_NAME], [name, *error_path])
            raise SkillLoadError(path, f"bad {name} schema: {error}.", line) from None
    if sections.get("input", {}).get("type", "object") not in ("object", ["object"]):
        raise SkillLoadError(path, "the input must be an object, because it becomes keyword arguments.")
    return sections


def _parse_document(path: Path, content: bytes) -> dict[str, Any]:
    check_document_size(path, content)
    try:
        json_decoding.check_depth(content)
        document = json.loads(content, parse_constant=_reject_constant, object_pairs_hook=build_json_object)
        msgspec.json.encode(document)  # `json` accepts lone surrogates, which a manifest cannot store.
    except json.JSONDecodeError as error:
        raise SkillLoadError(path, f"bad JSON: {error.msg}, at column {error.colno}.", error.lineno) from None
    except ValueError as error:
        raise SkillLoadError(path, f"bad JSON: {error}.") from None
    if not isinstance(document, dict):
        raise SkillLoadError(path, 'must be an object, such as {"input": {…}, "output": {…}}.')
    return document


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
