"""Import the operator's modules, and build a manifest for each of their `@skill` functions."""

import contextlib
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
import typing
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pydantic
import pydantic_core

from skillq.catalog.diagnostics import Diagnostic
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.loaders.declaration import build_declaration
from skillq.loaders.skill_collection import SkillCollection
from skillq.loaders.skill_directory import LoadedSkill
from skillq.runtime import decorators
from skillq.runtime.input_encoding import MARKER_PREFIX, build_value, has_text_union
from skillq.schema.compiler import compile_schema


@dataclass
class LoadedFunction:
    call: Callable[..., Any]
    read_arguments: Callable[[bytes], dict[str, Any]]
    """Converts a job's input JSON to the types of the signature. Raises pydantic.ValidationError."""
    convert_result: Callable[[Any], Any]
    """Prepares a return value for JSON encoding."""


def load_functions(
    modules: list[str], project_directory: Path, collection: SkillCollection
) -> dict[str, LoadedFunction]:
    """Import `modules` from `project_directory`, add their skills and errors to `collection`, and return the functions.

    The result is keyed by digest. A Django project is set up first.
    """
    sys.path.insert(0, str(project_directory))
    if (state_path := os.environ.get(decorators.DJANGO_STATE_VARIABLE)) and importlib.util.find_spec("django"):
        importlib.import_module("skillq.runtime.django_isolation").isolate_django(Path(state_path))
    if settings_module := _find_django_settings(project_directory):
        try:
            importlib.import_module("skillq.runtime.django_hooks").setup_django(settings_module)
        except Exception as error:
            collection.errors.append(_describe_import_error(settings_module, error))
            return {}
    for module in modules:
        first_index = len(decorators.declared_skills)
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            # The functions of a partly imported module may depend on names that it never defined.
            decorators.declared_skills[first_index:] = [
                declared for declared in decorators.declared_skills[first_index:] if declared[0].__module__ != module
            ]
            collection.errors.append(_describe_import_error(module, error))

    functions_by_digest = {}
    for function, options in decorators.declared_skills:
        code = inspect.unwrap(function).__code__
        try:
            manifest, loaded_function = _load_function(function, options)
        except (ValueError, TypeError, NameError, pydantic.PydanticUserError, SkillqError) as error:
            message = error.message if isinstance(error, SkillqError) else str(error).partition("\n")[0]
            collection.errors.append(Diagnostic(code.co_filename, message, code.co_firstlineno))
        else:
            collection.skills.append(LoadedSkill(manifest=manifest, path=f"{code.co_filename}:{code.co_firstlineno}"))
            functions_by_digest[manifest.digest] = loaded_function
    return functions_by_digest


def _find_django_settings(project_directory: Path) -> str | None:
    """Return DJANGO_SETTINGS_MODULE, or else the settings module that the project's manage.py names."""
    if settings_module := os.environ.get("DJANGO_SETTINGS_MODULE"):
        return settings_module
    manage_path = project_directory / "manage.py"
    if not manage_path.is_file():
        return None
    match = re.search(r"""DJANGO_SETTINGS_MODULE["'], *["']([\w.]+)""", manage_path.read_text("utf-8"))
    return match[1] if match else None


def _describe_import_error(module: str, error: BaseException) -> Diagnostic:
    """Return a diagnostic at the innermost frame of `error` that is outside the import system."""
    message = f"cannot be imported: {type(error).__name__}: {error}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in frame.filename]
    if not frames:
        return Diagnostic(module, message)
    return Diagnostic(frames[-1].filename, f"{module} {message}", frames[-1].lineno)


def _load_function(function: Callable[..., Any], options: dict[str, Any]) -> tuple[Manifest, LoadedFunction]:
    """Build the manifest of `function` from its signature, its docstring and the `options` of its `@skill`."""
    fields = {"name": function.__name__, "description": inspect.getdoc(function) or "", **options}
    if "timeout_s" in fields:
        fields["limits"] = {"timeout_s": fields.pop("timeout_s")}
    declaration = build_declaration(fields)

    hints = typing.get_type_hints(function, include_extras=True)
    return_type = hints.pop("return", Any)
    input_adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(_build_argument_collector(function, hints))
    output_adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(return_type)
    schemas = {"input": input_adapter.json_schema(), "output": output_adapter.json_schema(mode="serialization")}
    for schema in schemas.values():
        compile_schema(schema)
    # The body is not part of a function's identity: any worker with the same interface may run it.
    interface = [declaration.name, declaration.version, declaration.domain, _strip_annotations(schemas)]
    digest = hashlib.sha256(msgspec.json.encode(interface, order="sorted")).hexdigest()[:32]

    # Only a result whose schema marks its secrets may hold them: that marking is what masks them in every view.
    declares_secrets = b'"writeOnly":true' in msgspec.json.encode(schemas["output"])
    convert_result = functools.partial(_dump_with_secrets, output_adapter) if declares_secrets else lambda value: value
    loaded_function = LoadedFunction(
        call=function, read_arguments=functools.partial(_read_arguments, input_adapter), convert_result=convert_result
    )
    return Manifest.from_declaration(declaration, digest, kind="function", **schemas), loaded_function


def _read_arguments(adapter: pydantic.TypeAdapter[Any], text: bytes) -> Any:
    if MARKER_PREFIX in text or has_text_union(adapter):
        return build_value(adapter, msgspec.json.decode(text), _get_class_validators(adapter))
    return adapter.validate_json(text)


@functools.cache
def _get_class_validators(adapter: pydantic.TypeAdapter[Any]) -> dict[str, pydantic.TypeAdapter[Any]]:
    """Map the name of each model, dataclass and enum in the signature to its validator."""
    validators: dict[str, pydantic.TypeAdapter[Any]] = {}
    schemas: list[Any] = [adapter.core_schema]
    while schemas:
        schema = schemas.pop()
        if isinstance(schema, list | tuple):
            schemas += schema
        elif isinstance(schema, dict):
            schemas += schema.values()
            if schema.get("type") in ("model", "dataclass", "enum") and "cls" in schema:
                with contextlib.suppress(pydantic.PydanticUserError):  # It needs the config of the enclosing model.
                    validators[schema["cls"].__name__] = pydantic.TypeAdapter(schema["cls"])
    return validators


def _dump_with_secrets(adapter: pydantic.TypeAdapter[Any], value: Any) -> Any:
    json_value = adapter.dump_python(value, mode="json", by_alias=True, warnings=False)
    return _reveal_secrets(json_value, adapter.dump_python(value, by_alias=True, warnings=False))


def _reveal_secrets(json_value: Any, python_value: Any) -> Any:
    """Return `json_value`, in which pydantic wrote each secret as asterisks, with the secrets of `python_value`."""
    if isinstance(python_value, pydantic.Secret | pydantic.SecretStr | pydantic.SecretBytes):
        return pydantic_core.to_jsonable_python(python_value.get_secret_value())
    if isinstance(json_value, dict) and isinstance(python_value, dict) and len(json_value) == len(python_value):
        return dict(zip(json_value, map(_reveal_secrets, json_value.values(), python_value.values()), strict=True))
    if isinstance(json_value, list) and isinstance(python_value, Collection) and len(json_value) == len(python_value):
        return list(map(_reveal_secrets, json_value, python_value))
    return json_value


def _strip_annotations(schema: Any, is_name_map: bool = False) -> Any:
    """Return `schema` without texts and defaults, which can differ between two processes with the same code.

    With `is_name_map`, the keys of `schema` are names of fields or definitions, and are all kept.
    """
    if isinstance(schema, list):
        return [_strip_annotations(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _strip_annotations(value, key in ("properties", "$defs") and not is_name_map)
        for key, value in schema.items()
        if is_name_map or key not in ("title", "description", "examples", "default")
    }


def _build_argument_collector(function: Callable[..., Any], hints: dict[str, Any]) -> Any:
    """Return a function that has the parameters of `function` and only returns its arguments.

    Validating a call to it separates an invalid argument from a validation error in the body of `function`.
    """
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("a skill must return its result, and cannot yield it.")
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise TypeError(f"{parameter.name}: a skill's input arrives as keyword arguments.")
        is_var_keyword = parameter.kind == parameter.VAR_KEYWORD
        parameters.append(parameter if is_var_keyword else parameter.replace(kind=parameter.KEYWORD_ONLY))

    def collect_arguments(**arguments: Any) -> dict[str, Any]:
        return arguments

    collect_arguments.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]  # inspect reads it
    collect_arguments.__annotations__ = hints
    return collect_arguments
