"""Generates the Python API reference from the signatures and docstrings of skillq's public names."""

import ast
import inspect
import re
from collections.abc import Iterator
from typing import Any

from rendering import (
    escape_html,
    get_own_docstring,
    join_blocks,
    list_attributes,
    list_project_classes,
    parse_definition,
    render_code,
    render_table,
)

import skillq
import skillq.django
import skillq.results
import skillq.tables
import skillq.testing
from skillq.gateway.submit_options import BatchOptions, JobOptions

_INTRODUCTION = """\
The names on this page are the public Python API. [Jobs](../jobs.md) and [Skills](../skills.md) show how to use them.
Other modules are internal, and can change in any release."""
_SYNC_TWINS = {skillq.AsyncClient: skillq.Client, skillq.AsyncJob: skillq.Job}
_CONSTRUCTED_BY_USERS = {skillq.Client, skillq.AsyncClient, skillq.SkillError, skillq.SkillqError}
_INTERNAL_METHODS = {"run_operation", "from_exception"}
_SIGNATURE_WIDTH = 100


def render_page() -> str:
    exported = {f"skillq.{name}": getattr(skillq, name) for name in skillq.__all__}
    returned_types = {
        name: member
        for name, member in inspect.getmembers(skillq.results, inspect.isclass)
        if member.__module__ == skillq.results.__name__ and name not in skillq.__all__
    }
    job_context_class = inspect.get_annotations(skillq.current_job, eval_str=True)["return"]
    sections = {
        "The skillq package": exported,
        "Job options": {"BatchOptions": BatchOptions, "JobOptions": JobOptions},
        "Returned types": {job_context_class.__name__: job_context_class, **returned_types},
        "Django and pytest": {
            "skillq.django.submit_on_commit": skillq.django.submit_on_commit,
            "skillq_client (pytest fixture)": inspect.unwrap(skillq.testing.skillq_client),
        },
        "Tables": {f"skillq.tables.{name}": getattr(skillq.tables, name) for name in skillq.tables.__all__},
    }
    blocks = ["# Python API", _INTRODUCTION]
    for title, members in sections.items():
        blocks.append(f"## {title}")
        for name, member in members.items():
            blocks += [f"### {name}", *_render_member(member)]
    return join_blocks(blocks)


def _render_member(member: Any) -> Iterator[str]:
    if inspect.isclass(member):
        yield from _render_class(member)
    elif inspect.isfunction(member):
        yield _render_signature(member)
        yield escape_html(get_own_docstring(member))
    else:
        yield f"```py\n{member!r}\n```"


def _render_class(cls: type) -> Iterator[str]:
    """Yield the docstring, constructor, attributes and public methods of `cls`."""
    yield escape_html(get_own_docstring(cls))
    members = {name: member for base in list_project_classes(cls) for name, member in vars(base).items()}
    if cls in _CONSTRUCTED_BY_USERS:
        yield from _render_member(members["__init__"])

    rows = [
        [render_code(attribute.name), render_code(attribute.annotation), attribute.docstring]
        for attribute in list_attributes(cls)
    ]
    method_blocks = []
    for name, member in members.items():
        if name.startswith("_") or name in _INTERNAL_METHODS:
            continue
        if isinstance(member, property):
            return_type = ast.unparse(parse_definition(member.fget).returns)
            rows.append([render_code(name), render_code(return_type), get_own_docstring(member.fget)])
        elif inspect.isfunction(member):
            # An async method without a docstring behaves like the sync method of the same name.
            docstring = get_own_docstring(member) or get_own_docstring(getattr(_SYNC_TWINS.get(cls), name, member))
            method_blocks += [f"#### {cls.__name__}.{name}", _render_signature(member), escape_html(docstring)]
    yield render_table(["Attribute", "Type", "Description"], rows)
    yield from method_blocks


def _render_signature(function: Any) -> str:
    """Return a code block with the signature of `function` as its source spells it, without `self`."""
    definition = parse_definition(function)
    arguments = definition.args
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    keyword = "async def" if isinstance(definition, ast.AsyncFunctionDef) else "def"
    prefix = f"{keyword} {definition.name}("
    suffix = f") -> {ast.unparse(definition.returns)}"
    parameters = [  # ast.unparse omits the spaces around the "=" of an annotated parameter.
        re.sub(r"^(\w+: [^=]+)=", r"\1 = ", parameter) for parameter in _split_parameters(ast.unparse(arguments))
    ]
    signature = prefix + ", ".join(parameters) + suffix
    if len(signature) > _SIGNATURE_WIDTH:
        signature = "\n".join([prefix, *(f"    {parameter}," for parameter in parameters), suffix])
    return f"```py\n{signature}\n```"


def _split_parameters(source: str) -> list[str]:
    """Split the parameter list `source` at each comma that is outside brackets."""
    parameters: list[str] = []
    depth = 0
    for part in source.split(", "):
        if depth:
            parameters[-1] += f", {part}"
        else:
            parameters.append(part)
        depth += sum(map(part.count, "([{")) - sum(map(part.count, ")]}"))
    return parameters
