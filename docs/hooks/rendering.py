"""Helpers that the reference pages share: reading class attributes from source code, and writing Markdown."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Attribute:
    """An annotated attribute of a class or its instances. `annotation` is source code."""

    name: str
    annotation: str
    docstring: str


def parse_definition(definition: Any) -> Any:
    """Return the syntax tree of the class or function `definition`."""
    return ast.parse(textwrap.dedent(inspect.getsource(definition))).body[0]


def list_project_classes(cls: type) -> list[type]:
    """Return those of `cls` and its base classes that skillq defines, base classes first."""
    return [base for base in reversed(cls.__mro__) if base.__module__.startswith("skillq")]


def list_attributes(cls: type) -> list[Attribute]:
    """Return the public annotated attributes of `cls`, including inherited ones, in the order of their definition.

    Python discards the docstring that follows an attribute, so this reads the source code.
    """
    attributes = {}
    for base in list_project_classes(cls):
        for statement, next_statement in itertools.pairwise([*_list_statements(base), None]):
            if not isinstance(statement, ast.AnnAssign):
                continue
            has_docstring = isinstance(next_statement, ast.Expr) and isinstance(next_statement.value, ast.Constant)
            name = ast.unparse(statement.target).removeprefix("self.")
            attributes[name] = Attribute(
                name=name,
                annotation=ast.unparse(statement.annotation).strip("'"),
                docstring=next_statement.value.value if has_docstring else "",
            )
    return [attribute for attribute in attributes.values() if not attribute.name.startswith("_")]


def get_own_docstring(definition: Any) -> str:
    """Return the docstring in the source of `definition`, and never an inherited or synthesized one."""
    return ast.get_docstring(parse_definition(definition)) or ""


def escape_html(markdown: str) -> str:
    """Escape each `<` outside the code spans of `markdown`, so that text such as `<name>` is not read as a tag."""
    return re.sub(r"(`+[^`]*`+)|<", lambda match: match[1] or "&lt;", markdown)


def render_code(text: str) -> str:
    """Return `text` as a code span, or an empty string if `text` is empty."""
    return f"`{text}`" if text else ""


def render_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, or an empty string if there are no `rows`."""
    lines = ["| " + " | ".join(_escape_cell(cell) for cell in row) + " |" for row in rows]
    if not lines:
        return ""
    return "\n".join(["| " + " | ".join(headings) + " |", "|" + "---|" * len(headings), *lines])


def join_blocks(blocks: Iterable[str]) -> str:
    """Join the non-empty Markdown `blocks` with blank lines."""
    return "\n\n".join(block for block in blocks if block)


def _list_statements(cls: type) -> list[ast.stmt]:
    """Return the statements in the body of `cls`, with `__init__` replaced by the statements in its body."""
    statements = []
    for statement in parse_definition(cls).body:
        is_constructor = isinstance(statement, ast.FunctionDef) and statement.name == "__init__"
        statements += statement.body if is_constructor else [statement]
    return statements


def _escape_cell(markdown: str) -> str:
    single_line = " ".join(escape_html(markdown).split())
    return re.sub(r"(`+[^`]*`+)|\|", lambda match: match[1] or r"\|", single_line)
