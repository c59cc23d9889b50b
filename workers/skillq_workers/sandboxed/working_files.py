"""Select which of a skill's own files a script finds in its working directory.

Scripts open `assets/x` and start `scripts/y.py` by relative path, but they also list `.` and expect only their input
files. A call that cannot list the directory gets the whole skill. Any other call gets the files that its code,
arguments or stdin name.
"""

import ast
import posixpath
import re
from collections.abc import Iterable, Iterator

import msgspec

from skillq.catalog.bundle import Bundle
from skillq.loaders import capability_scan
from skillq_sandbox.models import ExecutionRequest
from skillq_workers.sandboxed import import_analysis, line_endings

_MAX_SCANNED_STDIN = 64 * 1024
_PATH_TOKEN = re.compile(r"[\w./@+${}-]+")
_LISTS_DIRECTORY = re.compile(
    rb"""listdir|scandir|walk\(|glob|iterdir|copytree|make_archive|tarfile|http\.server|cwd|curdir|["']\./?["']"""
    rb"|subprocess|os\.(?:system|popen|exec|spawn)"
)
# Calls and keyword arguments whose strings are messages or patterns, and not paths.
_TEXT_FUNCTIONS = frozenset(
    {"print", "exit", "error", "warning", "info", "debug", "write", "startswith", "endswith", "glob", "rglob", "get"}
)
_TEXT_KEYWORDS = frozenset({"help", "description", "epilog", "usage", "prog", "metavar"})
_MESSAGE_LINE = re.compile(r"(?m)^\s*(?:#|//|/?\*|(?:echo|printf|console\.\w+)\b[^$`|>;&\n]*(?:>&2)?;?$).*")


class _ScriptInput(msgspec.Struct):
    args: list[str] = []
    stdin: str = ""


class _Request(msgspec.Struct):
    input: _ScriptInput


class WorkingFileSelector:
    def __init__(self, bundle: Bundle, entry: str) -> None:
        self._names = frozenset(bundle.files)
        self._directories = {name[: match.start()] for name in self._names for match in re.finditer("/", name)}
        sources = import_analysis.trace_imports(bundle, entry).sources
        is_python = capability_scan.detect_language(entry, bundle.files[entry]) == "python"
        self._may_list = not is_python or any(_LISTS_DIRECTORY.search(bundle.files[name]) for name in sources)
        self._named_by_code = self._find_named_files(bundle, sources)

    def select_files(self, call: ExecutionRequest) -> Iterable[str]:
        """Return the names of the skill's files to copy into the working directory of `call`."""
        script_input = msgspec.json.decode(call.payload, type=_Request).input
        values = [argument.rpartition("=")[2] for argument in script_input.args]
        if not self._may_list and not {".", "./"} & set(values):
            return self._names
        texts = [*script_input.args, *values, script_input.stdin[:_MAX_SCANNED_STDIN]]
        # Where the caller supplies a directory, paths in it refer to the caller's files.
        input_roots = {name.partition("/")[0] for name in call.files}
        paths = {path for path in self._find_paths(texts) if path in self._names or path not in input_roots}
        return self._named_by_code | self._expand_directories(paths)

    def _find_named_files(self, bundle: Bundle, sources: list[str]) -> set[str]:
        """Return the files that `sources` name, and those that the programs among these files need in turn."""
        paths = self._find_paths(text for name in sources for text in _extract_strings(name, bundle.files[name]))
        pending = [path for path in paths if path in self._names]
        shell_scripts = line_endings.find_shell_scripts(bundle.files) if pending else set()
        while pending:
            name = pending.pop()
            if name not in shell_scripts and not capability_scan.detect_language(name, bundle.files[name]):
                continue
            # This program runs from its copy, so whatever it locates relative to itself must be copied too.
            needed = set(import_analysis.trace_imports(bundle, name).sources)
            words = _PATH_TOKEN.findall(bundle.files[name].decode(errors="replace"))
            relative_paths = [re.sub(r"^(?:[./]*/|\$\{?\w+\}?/)+", "", word) for word in words]
            needed |= self._find_paths(relative_paths)
            needed |= self._find_paths(posixpath.join(posixpath.dirname(name), path) for path in relative_paths if path)
            pending += (needed - paths) & self._names
            paths |= needed
        return self._expand_directories(paths)

    def _find_paths(self, texts: Iterable[str]) -> set[str]:
        """Return the skill's files and directories that `texts` name, as a whole or in a path-like word."""
        paths = set()
        for text in texts:
            words = [word for word in _PATH_TOKEN.findall(text) if "/" in word or "." in word]
            modules = [module.replace(".", "/") for module in re.findall(r"(?:^|-m )(\w+(?:\.\w+)+)", text)]
            for candidate in (text, *words, *(f"{module}.py" for module in modules)):
                path = posixpath.normpath(re.sub(r"^\$\{?PWD\}?/", "", candidate[:4096]))
                while path.strip("/") and path not in self._names and path not in self._directories:
                    path = posixpath.dirname(path)
                if path.strip("/"):
                    paths.add(path)
        return paths

    def _expand_directories(self, paths: set[str]) -> set[str]:
        prefixes = tuple(f"{path}/" for path in paths - self._names)
        return (paths & self._names) | {name for name in self._names if name.startswith(prefixes)}


def _extract_strings(name: str, source: bytes) -> Iterator[str]:
    """Yield the strings of a program that may be paths relative to the working directory."""
    if capability_scan.detect_language(name, source) != "python":
        text = _MESSAGE_LINE.sub("", source.decode(errors="replace"))
        text = re.sub(r"(?m)(?:require\(|from\s+|import\s*\(?)['\"]\.[^'\"]*['\"]", "", text)
        yield from _PATH_TOKEN.findall(text)
        return
    try:
        pending: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError, RecursionError):  # The call reports the error.
        return
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        pending += _get_path_operands(node)


def _get_path_operands(node: ast.AST) -> list[ast.AST]:
    """Return the children of `node`, without the strings that cannot be the start of a relative path."""
    children = list(ast.iter_child_nodes(node))
    text_operands: list[ast.AST] = []
    match node:
        case ast.Expr() | ast.Compare() | ast.Set() | ast.Subscript():
            text_operands = children
        case ast.keyword(arg=keyword) if keyword in _TEXT_KEYWORDS:
            text_operands = children
        case ast.Dict(keys=keys):
            text_operands = [key for key in keys if key]
        case ast.BinOp(op=ast.Div(), left=base, right=suffix) if not _is_working_directory(base):
            text_operands = [suffix]
        case ast.Call(func=ast.Attribute(attr="join"), args=[base, *suffixes]) if not _is_working_directory(base):
            text_operands = list(suffixes)
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=arguments) if name in _TEXT_FUNCTIONS:
            text_operands = list(arguments[:1])
    excluded = {id(operand) for operand in text_operands if _is_literal(operand)}
    return [child for child in children if id(child) not in excluded]


def _is_literal(node: ast.AST) -> bool:
    """Return whether `node` only builds text, so that nothing in it can open a file."""
    return not any(isinstance(descendant, ast.Call) for descendant in ast.walk(node))


def _is_working_directory(node: ast.expr) -> bool:
    return re.search(r"(?i)cwd|curdir|Path\(\)|'\./?'", ast.unparse(node)) is not None
