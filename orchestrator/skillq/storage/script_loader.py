"""Assembles each Lua script from lua/scripts/NAME.lua and the library definitions that it needs.

A script or a library names its libraries in a line `-- uses: NAME ...`. Every script also uses the library `prelude`,
and a header with PREFIX, DATABASE and the constants of keys.py and script_constants.py.

Redis executes the whole source in every call, and creates each function and each captured variable anew. For all
libraries, that takes longer than most scripts' own work. So the loader leaves out the definitions that a script does
not reach, and substitutes the values of constants in library code. That relies on these rules for libraries:

1. A top-level statement starts in column 0. Its other lines are indented, except for a closing `end` or `}`.
2. A statement that starts with `local` or `function` is a definition, and must not write to Redis. It is included if
   included code mentions a name that it defines. Every other statement is always included.
3. `local UPPER_CASE = ...` with only numbers, strings, operators and earlier constants is a constant.
4. Strings and comments do not use long brackets.

A violation cannot drop code silently: it is a syntax error or an undefined global, which Redis and
scripts/lint_lua.py both reject. The script's own code is never changed.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from skillq.storage import keys, script_constants

LUA_DIRECTORY = Path(__file__).parent / "lua"

_STRING = r"""'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*\""""
_STRING_OR_COMMENT = re.compile(rf"({_STRING})| ?--.*")
_STRING_OR_FIELD = rf"{_STRING}|\.\.|[.:]\w+"
# In these two, group 1 is a variable. The other alternatives consume text that only looks like one.
_VARIABLE = re.compile(rf"{_STRING_OR_FIELD}|\b([A-Za-z_]\w*)")
_UPPER_CASE_VARIABLE = re.compile(rf"{_STRING_OR_FIELD}|\b([A-Z][A-Z0-9_]*)\b")
_STATEMENT_START = re.compile(r"\n(?=\w)(?!end\b)")
_DEFINED_NAMES = re.compile(r"(?:local function|function|local) (\w+(?:, \w+)*)")
_CONSTANT = re.compile(rf"local ([A-Z][A-Z0-9_]*) = ((?:{_STRING}|[A-Z0-9_. *+/^-])+)")
_USES_LINE = re.compile(r"^-- uses:(.*)", re.MULTILINE)


class _Statement(NamedTuple):
    code: str
    """Without comments."""
    defined_names: list[str]


def list_script_names() -> list[str]:
    return sorted(path.stem for path in (LUA_DIRECTORY / "scripts").glob("*.lua"))


@cache
def assemble_script(name: str, prefix: str, database: int) -> tuple[str, str]:
    """Return the SHA-1 and the source of the script `name`, for the key `prefix` and the Redis `database` number."""
    body = _read_source("scripts", name)
    statements = _parse_statements(_build_header(prefix, database))
    for library in dict.fromkeys(["prelude", *_list_libraries(body)]):
        statements += _parse_library(library)
    constants, statements = _extract_constants(statements)

    body_code = _strip_comments(body)
    body_names = _list_variables(body_code)
    reachable = _select_reachable(statements, {*body_names, "flush_deferred_writes"})
    inherited_names = (body_names & constants.keys()) - set(re.findall(r"\blocal (\w+)", body_code))
    source = "\n".join(
        [
            # Scripts enforce their own memory limits, so that commits succeed when Redis is over maxmemory.
            "#!lua flags=allow-oom",
            _substitute_constants("\n".join(statement.code for statement in reachable), constants),
            "return flush_deferred_writes((function()",
            *(f"local {constant} = {constants[constant]}" for constant in sorted(inherited_names)),
            body,
            "end)())",
        ]
    )
    return hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source


def _build_header(prefix: str, database: int) -> str:
    values: dict[str, object] = {"PREFIX": prefix, "DATABASE": database}
    values |= {name: value for name, value in vars(keys).items() if name.isupper()}
    values |= {name: getattr(script_constants, name) for name in script_constants.__all__}
    return "\n".join(f"local {name} = {_format_lua_value(value)}" for name, value in values.items())


def _format_lua_value(value: object) -> str:
    """Return the Lua literal for `value`, which is a number, a string, bytes, or a tuple of those."""
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_format_lua_value, value)) + "}"
    if isinstance(value, str | bytes):
        content = value.encode() if isinstance(value, str) else value
        escaped = re.sub(rb"[^ -~]|['\\]", lambda match: b"\\%03d" % match[0][0], content)
        return f"'{escaped.decode()}'"
    return repr(value)


def _list_libraries(source: str) -> list[str]:
    """Return the libraries that `source` uses, directly or indirectly, each after those that it uses itself."""
    uses_line = _USES_LINE.search(source)
    libraries = []
    for library in uses_line[1].split() if uses_line else ():
        libraries += [*_list_libraries(_read_source("lib", library)), library]
    return libraries


@cache
def _read_source(directory_name: str, name: str) -> str:
    return (LUA_DIRECTORY / directory_name / f"{name}.lua").read_text("utf-8")


@cache
def _parse_library(name: str) -> list[_Statement]:
    return _parse_statements(_strip_comments(_read_source("lib", name)))


def _parse_statements(code: str) -> list[_Statement]:
    statements = []
    for statement_code in _STATEMENT_START.split(code):
        if definition := _DEFINED_NAMES.match(statement_code):
            statements.append(_Statement(statement_code.rstrip(), definition[1].split(", ")))
        elif statement_code.strip():
            statements.append(_Statement(statement_code.rstrip(), []))
    return statements


def _extract_constants(statements: Iterable[_Statement]) -> tuple[dict[str, str], list[_Statement]]:
    """Return the Lua expression of each constant among `statements` by name, and the other statements."""
    constants: dict[str, str] = {}
    other_statements = []
    for statement in statements:
        constant = _CONSTANT.fullmatch(statement.code)
        if constant and _list_variables(constant[2]) <= constants.keys():
            constants[constant[1]] = f"({_substitute_constants(constant[2], constants)})"
        else:
            other_statements.append(statement)
    return constants, other_statements


def _select_reachable(statements: list[_Statement], root_names: Iterable[str]) -> list[_Statement]:
    """Return, in order, the `statements` that define nothing, and the definitions that those and `root_names` reach."""
    unreached: dict[str, list[_Statement]] = defaultdict(list)
    for statement in statements:
        for name in statement.defined_names:
            unreached[name].append(statement)
    queue = [statement for statement in statements if not statement.defined_names]
    for name in root_names:
        queue += unreached.pop(name, ())
    for statement in queue:  # The loop appends to the queue.
        for name in _list_variables(statement.code) & unreached.keys():
            queue += unreached.pop(name)
    reachable_code = {statement.code for statement in queue}
    return [statement for statement in statements if statement.code in reachable_code]


def _strip_comments(source: str) -> str:
    return _STRING_OR_COMMENT.sub(r"\1", source)


def _list_variables(code: str) -> set[str]:
    """Return the names in `code`, which has no comments, outside its strings and except for field accesses."""
    return set(_VARIABLE.findall(code)) - {""}


def _substitute_constants(code: str, constants: Mapping[str, str]) -> str:
    return _UPPER_CASE_VARIABLE.sub(lambda match: constants.get(match[1], match[0]), code)
