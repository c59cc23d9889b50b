"""Read a Python file's imports and the signature of its `run` function from its syntax tree, without running it."""

import ast
import warnings
from collections.abc import Iterator
from typing import Any

from skillq.loaders.annotation_schemas import AnnotationReader

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


def parse_source(source: bytes) -> ast.Module:
    """Parse `source` without printing warnings. Raises SyntaxError, also if it is too complex."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(source)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error) or "too complex to parse") from None


def iterate_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements in `node` at any depth. This is much faster than `ast.walk`, which visits expressions."""
    for block_name in ("body", "handlers", "cases", "orelse", "finalbody"):
        for statement in getattr(node, block_name, ()):
            yield statement
            yield from iterate_statements(statement)


def list_imports(module: ast.Module) -> list[str]:
    """Return the dotted names that `module` imports, with leading dots if relative. `from a import b` gives a, a.b."""
    names: set[str] = set()
    for node in iterate_statements(module):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            prefix = f"{base}." if node.module else base
            names.add(base)
            names.update(prefix + alias.name for alias in node.names)
    return sorted(names)


def find_run_function(module: ast.Module) -> FunctionNode | None:
    """Return the last top-level definition of a function named `run`."""
    functions = [node for node in module.body if isinstance(node, FunctionNode) and node.name == "run"]
    return functions[-1] if functions else None


def binds_run(module: ast.Module) -> bool:
    """Return whether `module` may define `run` anywhere: as a function, by an import or by an assignment."""
    for node in iterate_statements(module):
        if isinstance(node, FunctionNode) and node.name == "run":
            return True
        if isinstance(node, ast.ImportFrom) and {"run", "*"} & {alias.asname or alias.name for alias in node.names}:
            return True
        if isinstance(node, ast.Assign) and "run" in map(ast.unparse, node.targets):
            return True
    return False


def iterate_parameters(function: FunctionNode) -> Iterator[tuple[ast.arg, ast.expr | None]]:
    """Yield each named parameter of `function` with its default, or with None if it has none."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    missing_defaults = [None] * (len(positional) - len(arguments.defaults))
    yield from zip(positional, missing_defaults + arguments.defaults, strict=True)
    yield from zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)


def infer_input_schema(function: FunctionNode, module: ast.Module) -> dict[str, Any]:
    """Return the schema of the parameters of `function`. `module` defines the classes and aliases that they name."""
    reader = AnnotationReader(module)
    properties = {}
    required = []
    for parameter, default in iterate_parameters(function):
        properties[parameter.arg] = reader.build_parameter_schema(parameter.annotation, default)
        if default is None:
            required.append(parameter.arg)
    schema: dict[str, Any] = {"type": "object", "properties": properties, "required": required}
    if function.args.kwarg:
        schema["additionalProperties"] = True
    return schema
